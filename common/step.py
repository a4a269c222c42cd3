"""The training state and the one step that updates it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from common import allocator
from common.arrays import row_keys
from common.choices import choose
from common.data import Batch
from common.errors import require
from common.modules import Params
from common.optimizers import OPTIMIZERS, ema_decay, learning_rate
from common.parallel import LAYOUTS, PmapLayout, bytes_per_device, put, require_fits
from common.pipeline import Context, Pipeline


class State(NamedTuple):
    step: Array
    params: Params
    optimizer: Any
    ema: Params


@dataclasses.dataclass
class Trainer:
    """Making one checks the config and compiles nothing."""

    config: ConfigDict
    pipeline: Pipeline

    def __post_init__(self) -> None:
        config = self.config
        self.layout = choose(LAYOUTS, config.parallel, "parallel")
        self.optimizer = choose(OPTIMIZERS, config.optimizer, "optimizer")
        self.learning_rate = learning_rate(config)
        self.row_multiple = self.layout.mesh.size * config.accumulate * self.pipeline.period
        require(
            config.batch_size % self.row_multiple == 0,
            f"batch_size {config.batch_size} must be a multiple of {self.row_multiple}: {self.layout.mesh.size} devices"
            f" × accumulate {config.accumulate} × the objective's period {self.pipeline.period}."
            " Change --config.batch_size.",
        )
        self._executables: dict[Any, Any] = {}

    @functools.cached_property
    def abstract_state(self) -> State:
        """Shapes, with the shardings that the state has."""
        state = jax.eval_shape(self._start, self.pipeline.blueprint.shapes)
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.layout.shardings(state))

    @property
    def state_bytes_per_device(self) -> int:
        return bytes_per_device(self.abstract_state, self.layout.shardings(self.abstract_state))

    def initial_state(self, inherited: Params | None = None) -> State:
        """Created in its shards, from `inherited` weights where there are some."""

        def start(key: Array, given: Params) -> State:
            return self._start(self.pipeline.blueprint.initialise(key) | given)

        given = put(inherited or {}, self.layout.shardings(inherited or {}))
        key = jax.random.split(jax.random.key(self.config.seed))[0]
        return jax.jit(start, out_shardings=self.layout.shardings(self.abstract_state))(key, given)

    @functools.cached_property
    def jitted(self) -> Any:
        return self.layout.compile(self._step, self.abstract_state)

    def executable(self, state: State, frozen: Any, batch: Batch) -> Any:
        """The compiled step for batches of this shape."""
        shapes = tuple(value.shape for value in batch.values())
        if shapes not in self._executables:
            executable = self.jitted.lower(state, frozen, batch).compile()
            allocator.make_room()
            require_fits(peak_bytes(executable), "The training step")
            self._executables[shapes] = executable
        return self._executables[shapes]

    def step(self, state: State, frozen: Any, batch: Batch) -> tuple[State, dict[str, Array]]:
        executable = self.executable(state, frozen, batch)
        # Only pmap's own wrapper joins the hosts' rows.
        return (self.jitted if isinstance(self.layout, PmapLayout) else executable)(state, frozen, batch)

    def _start(self, params: Params) -> State:
        return State(jnp.zeros((), jnp.int32), params, self.optimizer.init(params), params)

    def _step(self, state: State, frozen: Any, batch: Batch) -> tuple[State, dict[str, Array]]:
        (loss, metrics), grads = self.layout.mean_over_devices(self._gradients(state, frozen, batch))
        norm, rate = optax.tree.norm(grads), self.learning_rate(state.step)

        def update(params: Params, optimizer: Any, ema: Params) -> tuple[Params, Any, Params]:
            scale = jnp.minimum(1, self.config.clip_norm / norm) if self.config.clip_norm else 1
            updates, optimizer = self.optimizer.update(optax.tree.scale(scale, grads), optimizer, params)
            params = optax.tree.add_scale(params, rate, updates)
            return params, optimizer, optax.incremental_update(params, ema, 1 - ema_decay(state.step, self.config.ema))

        # A branch updates the state in place. Selecting between old and new would copy all of it.
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        kept = jax.lax.cond(finite, update, lambda *unchanged: unchanged, *state[1:])
        return State(state.step + 1, *kept), metrics | {"gradient_norm": norm, "learning_rate": rate, "finite": finite}

    def _gradients(self, state: State, frozen: Any, batch: Batch) -> Any:
        accumulate, period = self.config.accumulate, self.pipeline.period
        key = jax.random.fold_in(jax.random.split(jax.random.key(self.config.seed))[1], state.step)
        indices = self.layout.row_indices(len(next(iter(batch.values()))))

        @functools.partial(jax.value_and_grad, has_aux=True)
        def gradients(params: Params, rows: Batch, indices: Array) -> Any:
            context = Context(state.step, self.layout.whole(state.ema), frozen)
            return self.pipeline.loss(self.layout.whole(params), rows, row_keys(key, indices), context)

        if accumulate == 1:
            return gradients(state.params, batch, indices)

        def microbatches(x: Array) -> Array:
            """Whole periods are dealt in turn, so each row keeps its role and its device."""
            return jax.lax.collapse(x.reshape(-1, accumulate, period, *x.shape[1:]).swapaxes(0, 1), 1, 3)

        def add(total: Any, microbatch: Any) -> tuple[Any, None]:
            return optax.tree.add_scale(total, 1 / accumulate, gradients(state.params, *microbatch)), None

        dealt = jax.tree.map(microbatches, (batch, indices))
        zeros = optax.tree.zeros_like(jax.eval_shape(gradients, state.params, *jax.tree.map(lambda x: x[0], dealt)))
        return jax.lax.scan(add, zeros, dealt)[0]


def peak_bytes(executable: Any) -> int:
    """What XLA plans to hold on one device while a compiled function runs."""
    plan = executable.memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes + plan.temp_size_in_bytes
