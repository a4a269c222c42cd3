"""A pipeline's sampling, compiled for the devices. The host starts each network call, so Ctrl-C can stop it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from common.arrays import Images, Params, normal_rows, row_keys
from common.data import Batch
from common.devices.parallel import Layout, put
from common.networks.backend import allocator, compiler
from common.pipeline import Knobs, Loaded, Pipeline, Sampling, load_all


class Sampler:
    """Rows are split over the devices, and every host gets all the images."""

    def __init__(self, sampling: Sampling, layout: Layout):
        self._sampling, self._layout, rows = sampling, layout, layout.by_row.spec
        leg = layout.on_each_device(self._leg, (P(), P(), rows, rows, P(), P(), rows), (rows, rows))
        self.leg = compiler.jit(leg, out_shardings=(layout.replicated, layout.by_row))
        if sampling.decode:
            decode = layout.on_each_device(sampling.decode, (P(), rows), rows)
            self._decode = compiler.jit(decode, out_shardings=layout.replicated)

    def state_shapes(self, count: int) -> object:
        return jax.tree.map(lambda x: x.update(shape=(count, *x.shape)), self._sampling.state)

    def __call__(
        self,
        params: Params,
        frozen: Loaded,
        rows: Batch,
        indices: Array,
        seed: ArrayLike,
        knobs: Knobs,
        at_once: int = 1,
    ) -> Array:
        """Images, or latents if `frozen` has no decoder. The devices may still be making the last call.

        The host starts `at_once` calls at a time.
        """
        undecoded = {name: part for name, part in frozen.items() if name != "decoder"}
        unused = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.state_shapes(len(indices)))
        state, earlier = put(unused, self._layout.by_row), None
        shares = np.linspace(0, 1, -(-knobs.steps // at_once) + 1).clip(max=knobs.end).tolist()
        for begin, end in zip(shares[:-1], shares[1:], strict=True):
            x, state = self.leg(params, undecoded, rows, indices, seed, knobs._replace(begin=begin, end=end), state)
            jax.block_until_ready(earlier)  # one call stays queued, so that the devices never idle
            earlier = x
            if end == shares[-1]:
                break
        return self._decode(frozen["decoder"], x) if "decoder" in frozen else x

    def _leg[Tree](
        self, params: Params, frozen: Loaded, rows: Batch, indices: Array, seed: ArrayLike, knobs: Knobs, state: Tree
    ) -> tuple[Images, Tree]:
        """The steps from `knobs.begin` to `knobs.end`: what they give, and the state to go on from."""

        def loop(count: Array | int, advance: Callable, first: Any) -> Any:
            nonlocal state
            begin, end = (jnp.round(share * count).astype(int) for share in (knobs.begin, knobs.end))
            state = jax.tree.map(lambda a, b: jnp.where(begin == 0, a, b), first, state)
            state = jax.lax.fori_loop(begin, end, advance, state)
            return state

        keys = row_keys(jax.random.key(seed), indices)
        x = self._sampling.generate(params, frozen, rows, keys, knobs, loop, normal_rows)
        return x, state


class Samplers:
    """A pipeline's samplers on a mesh, each compiled when it is first asked for. Any weights may go through them."""

    def __init__(self, pipeline: Pipeline, layout: Layout):
        self.pipeline, self.layout = pipeline, Layout(layout.mesh)
        self.compiled = functools.cache(self._compile)

    @functools.cached_property
    def frozen(self) -> Loaded:
        return put(load_all(self.pipeline.frozen_for_sampling()), self.layout.replicated)

    def _compile(self, sampler: str | None, size: tuple[int, int] | None) -> Sampler:
        allocator.make_room()
        return Sampler(self.pipeline.chosen_sampling(sampler, size), self.layout)
