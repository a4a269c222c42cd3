"""A pipeline's own sampling and decoding, traced with all of its noise as inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import Array

from anystep.onnx import programs
from anystep.onnx.graphs import Builder
from anystep.onnx.lowering import lowered
from common.arrays import Images, Keys, Normal, row_keys
from common.data import Batch
from common.errors import UserError
from common.networks.backend import selection
from common.pipeline import Knobs, Sampling
from common.sampling.model import Model

Shape = tuple[Any, ...]  # of whole numbers and JAX's symbols


def unwritable(error: Exception) -> UserError:
    cause = str(error).strip().partition("\n")[0]
    return UserError(f"This model computes something that ONNX cannot ({cause}). Change that, or export to a folder.")


class Sampler(NamedTuple):
    model: Model
    sampling: Sampling
    knobs: Knobs

    def add_to(self, op: Builder, inputs: dict[str, ir.Value], shapes: dict[str, Shape], sizes: dict) -> ir.Value:
        """The images, unclipped, for `inputs` whose rows have these `shapes`. See `lowered` for `sizes`."""
        names = list(inputs)

        def one(key: Keys, *arrays: Array) -> Images:
            return self._images(key[None], {name: x[None] for name, x in zip(names, arrays, strict=True)})[0]

        # The networks take len(x), which no symbol can be. So they get one row, and `vmap` makes the batch.
        batch, axes = next(iter(sizes)), [int(name == "step_noise") for name in names]
        arrays = [
            jax.ShapeDtypeStruct(
                (*shapes[x][:axis], batch, *shapes[x][axis:]), np.int32 if x == "label" else np.float32
            )
            for x, axis in zip(names, axes, strict=True)
        ]
        try:
            with selection.using("gpu"):  # whose float32 layers are the plain ones
                program = programs.traced(jax.vmap(one, (None, *axes)), jax.eval_shape(jax.random.key, 0), *arrays)
            return lowered(op, program, [None, *inputs.values()], sizes)[0]
        except (NotImplementedError, TypeError, ValueError) as error:  # JAX has run it, so the model itself is sound
            raise unwritable(error) from None

    def step_noise(self, requests: Batch, seed: int, normal: Normal) -> np.ndarray | None:
        """What its steps draw for these requests from `seed`: [steps, B, H, W, C]. It calls no network."""

        def drawn(params: Any, requests: Batch) -> Array | None:
            draws: list[Array] = []
            found = [None]

            def recorded(keys: Keys, shape: tuple[int, ...]) -> Array:
                draws.append(normal(keys, shape))
                return draws[-1]

            def loop(count: Any, advance: Callable, state: Any) -> Any:
                found[0] = jax.lax.map(lambda i: (advance(i, state), draws[-1])[1], jnp.arange(count))
                return state

            keys = row_keys(jax.random.key(seed), jnp.arange(len(requests["noise"])))
            self.sampling.generate(params, {}, requests, keys, self.knobs, loop, recorded)
            return found[0]

        draws = jax.jit(drawn)(self.model.params, requests)
        return None if draws is None else np.asarray(draws)

    def _images(self, keys: Keys, requests: Batch) -> Images:
        step_noise = requests.pop("step_noise")[0] if "step_noise" in requests else None
        current: list[Array | None] = [None]

        def loop(count: Any, advance: Callable, state: Any) -> Any:
            def step(state: Any, given: tuple) -> tuple[Any, None]:
                i, current[0] = given
                return advance(i, state), None

            return jax.lax.scan(step, state, (np.arange(count, dtype=np.int32), step_noise))[0]

        def normal(keys: Keys, shape: tuple[int, ...]) -> Array:
            """A draw outside the steps is `noise`, or counts for nothing."""
            return jnp.zeros((1, *shape)) if current[0] is None else current[0][None]

        x = self.sampling.generate(self.model.params, {}, requests, keys, self.knobs, loop, normal)
        return self.sampling.decode(self.model.samplers.frozen["decoder"], x) if self.sampling.decode else x
