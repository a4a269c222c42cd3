"""The training state and the one step that updates it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Wrapped

from common.arrays import Keys, Params, Scalar, row_keys
from common.choices import choose
from common.data import Batch
from common.devices.parallel import LAYOUTS, PmapLayout, bytes_per_device, put, require_fits
from common.errors import require
from common.networks.backend import allocator
from common.networks.backend.compiler import updated_if
from common.pipeline import Context, Loaded, Pipeline
from common.training.optimizers import OPTIMIZERS, ema_decay, learning_rate

Metrics = dict[str, Scalar]


class State(NamedTuple):
    step: Scalar
    params: Params  # with the network's other state, which is never updated
    optimizer: optax.OptState
    ema: Params


class Trainer:
    """Making one checks the config and compiles nothing."""

    def __init__(self, pipeline: Pipeline):
        self.pipeline, self.config, config = pipeline, pipeline.run.config, pipeline.run.config
        self.layout = choose(LAYOUTS, config.parallel, "parallel")
        optimizer = choose(OPTIMIZERS, config.optimizer, "optimizer", hidden_matrices=pipeline.hidden_matrices())
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.learning_rate = learning_rate(config)
        self.period = math.lcm(pipeline.period, *(pipeline.estimate_every * x.period for x in pipeline.terms.values()))
        self.row_multiple = self.layout.mesh.size * config.accumulate * self.period
        require(
            config.batch_size % self.row_multiple == 0,
            f"batch_size {config.batch_size} must be a multiple of {self.row_multiple}: {self.layout.mesh.size} devices"
            f" × accumulate {config.accumulate} × the loss's period {self.period}."
            " Change --config.batch_size.",
        )
        self._programs: dict[int, Wrapped] = {}
        self._executables: dict[tuple, Compiled] = {}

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

    def jitted(self, step: int) -> Wrapped:
        """The function that takes a state that is at `step` one further."""
        since = max(milestone for milestone in (0, *self.pipeline.milestones) if milestone <= step)
        if since not in self._programs:
            self._programs[since] = self.layout.compile(functools.partial(self._step, since), self.abstract_state)
        return self._programs[since]

    def executable(self, step: int, state: State, frozen: Loaded, batch: Batch) -> Compiled:
        """The same, compiled for batches of this shape."""
        key = self.jitted(step), *(value.shape for value in batch.values())
        if key not in self._executables:
            executable = self.jitted(step).lower(state, frozen, batch).compile()
            allocator.make_room()
            require_fits(peak_bytes(executable), "The training step")
            self._executables[key] = executable
        return self._executables[key]

    def step(self, step: int, state: State, frozen: Loaded, batch: Batch) -> tuple[State, Metrics]:
        """`step` is `state.step`, which the host would have to wait for."""
        executable = self.executable(step, state, frozen, batch)
        # Only pmap's own wrapper joins the hosts' rows.
        return (self.jitted(step) if isinstance(self.layout, PmapLayout) else executable)(state, frozen, batch)

    def _start(self, params: Params) -> State:
        return State(jnp.zeros((), jnp.int32), params, self.optimizer.init(self._trainable(params)), params)

    def _trainable[Tree](self, by_name: dict[str, Tree]) -> dict[str, Tree]:
        return {name: x for name, x in by_name.items() if name in self.pipeline.blueprint.trainable}

    def _step(self, since: int, state: State, frozen: Loaded, batch: Batch) -> tuple[State, Metrics]:
        config, specs = self.config, self.layout.specs(state.params)
        gradients = self.layout.on_each_device(
            functools.partial(self._gradients, since, specs),
            in_specs=(P(), specs, specs, P(), self.layout.by_row.spec),
            out_specs=(P(), self._trainable(specs), P()),
        )
        (loss, metrics), grads, norm = gradients(state.step, state.params, state.ema, frozen, batch)
        rate = self.learning_rate(state.step)

        def update(kept: tuple[Params, optax.OptState, Params]) -> tuple[Params, optax.OptState, Params]:
            params, optimizer, ema = kept
            clipped = optax.tree.scale(jnp.minimum(1, config.clip_norm / norm) if config.clip_norm else 1, grads)
            updates, optimizer = self.optimizer.update(clipped, optimizer, params, dtype=jnp.dtype(config.precision))
            params = optax.tree.add_scale(params, rate, updates)
            return params, optimizer, optax.incremental_update(params, ema, 1 - ema_decay(state.step, config.ema))

        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        trained = self._trainable(state.params), state.optimizer, self._trainable(state.ema)
        params, optimizer, ema = updated_if(finite, update, trained)
        state = State(state.step + 1, state.params | params, optimizer, state.ema | ema)
        return state, metrics | {"gradient_norm": norm, "learning_rate": rate, "finite": finite}

    def _gradients(
        self, since: int, specs: dict[str, P], step: Array, params: Params, ema: Params, frozen: Loaded, batch: Batch
    ) -> tuple[tuple[Scalar, Metrics], Params, Scalar]:
        """On one device, from its shards and rows: the mean (loss, metrics), its shards of the gradient, their norm."""
        layout, accumulate = self.layout, self.config.accumulate
        key = jax.random.fold_in(jax.random.split(jax.random.key(self.config.seed))[1], step)
        keys = row_keys(key, layout.row_indices(len(next(iter(batch.values())))))
        shards = [self.pipeline.blueprint.as_trained(weights) for weights in (params, ema)]

        def gradients(rows: Batch, keys: Keys) -> tuple[tuple[Scalar, Metrics], Params]:
            weights, average = (layout.gathered(part, specs) for part in shards)

            def loss(trained: Params) -> tuple[Scalar, Metrics]:
                return self.pipeline.loss(weights | trained, rows, keys, Context(step, average, frozen, since))

            return jax.value_and_grad(loss, has_aux=True)(self._trainable(weights))

        if accumulate == 1:
            scalars, grads = gradients(batch, keys)
        else:
            # A microbatch is whole periods, so each row keeps its role.
            microbatches = jax.tree.map(lambda x: x.reshape(accumulate, -1, *x.shape[1:]), (batch, keys))
            scalars, grads = _mean_over_calls(jax.jit(gradients), microbatches)
        grads = layout.mean(grads, self._trainable(specs))
        return layout.mean(scalars, jax.tree.map(lambda _: P(), scalars)), grads, layout.norm(grads, specs)


def _mean_over_calls[Tree](function: Callable[..., Tree], arguments: tuple) -> Tree:
    """Of `function` along the arguments' first axis, summed in float32."""
    count = len(jax.tree.leaves(arguments)[0])
    shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], arguments))

    def add(total: Tree, given: tuple) -> tuple[Tree, None]:
        return jax.tree.map(lambda a, b: a + b.astype(jnp.float32) / count, total, function(*given)), None

    return optax.tree.cast_like(jax.lax.scan(add, optax.tree.zeros_like(shapes, jnp.float32), arguments)[0], shapes)


def peak_bytes(executable: Compiled) -> int:
    """What XLA plans to hold on one device while a compiled function runs."""
    plan: Any = executable.memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes + plan.temp_size_in_bytes
