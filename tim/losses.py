"""TiM's loss (Algorithm 1): the network's output for a jump t → r, against a target made from its own df/dt."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from common.arrays import Images, Keys, PerRow, normal_rows, per_row, row_mean, split_rows
from common.choices import Tables, choose
from common.terms import Loss
from tim.derivatives import (
    DERIVATIVES,
    Derivative,
    Rows,
    Transition,
    WithFeatures,
    finite_difference,
    forward,
    push_forward,
)
from tim.objectives import OBJECTIVES, Objective
from tim.outputs import without_features
from tim.transports import TRANSPORTS, Transport, mix
from tim.weightings import WEIGHTINGS, Weighting

METHOD_TABLES: Tables = {
    "transport": TRANSPORTS,
    "objective": OBJECTIVES,
    "derivative": DERIVATIVES,
    "weighting": WEIGHTINGS,
}


class Method(NamedTuple):
    transport: Transport
    objective: Objective
    derivative: Derivative
    weighting: Weighting

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Method":
        """From the choices in the config's fields of the same names, and its `top_noise`."""
        method = cls(**{field: choose(table, config[field], field) for field, table in METHOD_TABLES.items()})
        top = config.get("top_noise", 0)
        return method if top in (0, "auto") else method._replace(transport=method.transport.below(top))


def transition_target(transport: Transport, rows: Rows, df_dt: Images) -> Images:
    """f̂ = α̂ x + σ̂ ε + (B / ∂_t B) (α̂' x + σ̂' ε − df/dt), from the identity of Eq. 8."""
    rate = transport.rates(rows.t)
    slope = mix(rate.alpha_hat, rows.x, rate.sigma_hat, rows.noise) - df_dt
    return (
        transport.target(rows.x, rows.noise, rows.t)
        + per_row(transport.derivative_weight(rows.t, rows.r), slope) * slope
    )


def composed_target(network: Transition, transport: Transport, objective: Objective, rows: Rows) -> Images:
    """The f whose one jump t → r lands where the two jumps t → s → r do (Eq. 45-46)."""
    clock, t, r = transport.clock, rows.t, rows.r
    s = (t + r) / 2 if objective.halve else jnp.maximum(clock.time(clock.unit(t) - objective.hop), r)
    x_t = transport.noised(rows.x, rows.noise, t)
    # A short hop is a step of the ODE: with no teacher, the model's own r = t prediction gives it.
    first = network(x_t, t, s if objective.halve else t, rows.condition)
    x_s = transport.jump(x_t, first, t, s)
    x_r = transport.jump(x_s, network(x_s, s, r, rows.condition), s, r)
    a, b = (per_row(value, x_t) for value in transport.transition(t, r))
    return jnp.where(jnp.abs(b) > 1e-4, (x_r - a * x_t) / b, first)  # 0 / 0 as r nears t


def cosine_distance(a: Array, b: Array) -> PerRow:
    """1 − cos over the last axis, averaged for each row. One channel has only a sign, so there it spans the row."""
    if a.shape[-1] == 1 or a.ndim < 3:
        a, b = a.reshape(len(a), 1, -1), b.reshape(len(b), 1, -1)
    # The offset bounds the gradient where the output is zero, as it is at initialisation.
    a, b = (value * jax.lax.rsqrt((value**2).sum(-1, keepdims=True) + 1e-8) for value in (a, b))
    return 1 - row_mean((a * b).sum(-1))


def draw_rows(objective: Objective, transport: Transport, x: Images, condition: object, keys: Keys) -> Rows:
    """Each row's noise and times follow from its key [B]."""
    time_keys, noise_keys = split_rows(keys, 2)
    noise = normal_rows(noise_keys, x.shape[1:])
    noise = noise - transport.leak * x if transport.clock.part_of else noise
    return Rows(x, noise, *objective.draw_times(transport.clock, time_keys), condition)


def transition_loss(
    method: Method, network: Callable, x: Images, condition: object, keys: Keys, **options: Any
) -> Loss:
    """mean of w(t, r) · L / stop_gradient(L + c)ᵖ, where L = mean (f − f̂)² + 1 − cos(f, f̂) for each image of `x`.

    Each image's noise and times follow from its key. The options are those of `loss_on_rows`.

    >>> from configs import base
    >>> x, keys = jnp.zeros((4, 8, 8, 1)), jax.random.split(jax.random.key(0), 4)
    >>> transition_loss(Method.of(base.tim()), lambda x, t, r, condition: x / 2, x, None, keys).value.shape
    ()
    """
    return loss_on_rows(method, network, draw_rows(method.objective, method.transport, x, condition, keys), **options)


def loss_on_rows(
    method: Method,
    network: Callable,
    rows: Rows,
    *,
    has_extras: bool = False,
    guidance: Callable[[Rows], Images] | None = None,
    progress: ArrayLike = 0.0,
) -> Loss:
    """`network` is a `Transition`, or with `has_extras` returns (output, extras). `guidance` joins the target (Eq. 49).

    `progress` is the share of the run that is done.
    Rows must follow the objective's pattern, because only its r < t rows get a derivative.
    """
    transport, objective = method.transport, method.objective
    with_extras = network if has_extras else lambda *inputs: (network(*inputs), None)
    f, extras, target, df_dt = _predict(method, with_extras, rows)
    if guidance is not None:
        target += guidance(rows)
    target = jax.lax.stop_gradient(target)

    error, cosine = row_mean((f - target) ** 2), cosine_distance(f, target)
    robustness = objective.robustness(progress)
    distance = error + robustness * objective.cosine_weight * cosine
    adaptive = (jax.lax.stop_gradient(distance) + objective.adaptive_offset) ** -(robustness * objective.adaptive_power)
    times = transport.clock.unit(rows.t), transport.clock.unit(rows.r)
    weight = method.weighting(*times)

    metrics = {"loss": error.mean(), "cosine": cosine.mean()}
    for name, part in zip(("loss_r_eq_t", "loss_r_lt_t"), _split(objective, error), strict=True):
        if len(part):
            metrics[name] = part.mean()
    if df_dt is not None:
        metrics["derivative_norm"] = jnp.sqrt(row_mean(df_dt**2)).mean()
    estimate = transport.data_and_noise(transport.noised(rows.x, rows.noise, rows.t), f, rows.t)[0]
    return Loss((weight * adaptive * distance).mean(), metrics, extras, estimate, rows.x, *times)


def _predict(method: Method, network: WithFeatures, rows: Rows) -> tuple[Images, Array | None, Images, Images | None]:
    """Every row's output, extras and target, and df/dt for the r < t rows."""
    transport, objective, epsilon = method.transport, method.objective, method.derivative.epsilon
    still, moving = _split(objective, rows)
    join = partial(_join, objective)
    still_target = transport.target(still.x, still.noise, still.t) if len(still.x) else None
    if not len(moving.x):
        return *forward(network, transport, rows), join(still_target, None), None

    output = without_features(network)
    if objective.hop or objective.halve:
        target = composed_target(output, transport, objective, moving)
        return *forward(network, transport, rows), join(still_target, target), None
    along = _on_model_flow(output, transport, moving) if objective.model_tangent else moving
    if epsilon is not None:
        prediction, df_dt = forward(network, transport, rows), finite_difference(output, transport, along, epsilon)
    else:  # the JVP's primal is the r < t rows' training pass
        f, df_dt, extras = push_forward(network, transport, along)
        prediction = join(forward(network, transport, still) if len(still.x) else None, (f, extras))
    df_dt = jax.lax.stop_gradient(df_dt)
    return *prediction, join(still_target, transition_target(transport, moving, df_dt)), df_dt


def _on_model_flow(network: Transition, transport: Transport, rows: Rows) -> Rows:
    """The same x_t, on the path between the x and ε that the model expects there."""
    x_t = transport.noised(rows.x, rows.noise, rows.t)
    x, noise = transport.data_and_noise(
        x_t, jax.lax.stop_gradient(network(x_t, rows.t, rows.t, rows.condition)), rows.t
    )
    return rows._replace(x=x, noise=noise)


def _split[Tree](objective: Objective, tree: Tree) -> tuple[Tree, Tree]:
    """The r = t rows and the r < t rows. Both are slices within each period, so no row leaves its device."""
    count, period = objective.pattern.as_integer_ratio()

    def take(part: slice, x: Array) -> Array:
        return jax.lax.collapse(x.reshape(-1, period, *x.shape[1:])[:, part], 0, 2)

    return jax.tree.map(partial(take, slice(count)), tree), jax.tree.map(partial(take, slice(count, period)), tree)


def _join(objective: Objective, still: Any, moving: Any) -> Any:
    """Undoes `_split`. A part with no rows is None."""
    if still is None or moving is None:
        return still if moving is None else moving
    count, period = objective.pattern.as_integer_ratio()

    def interleave(a: Array, b: Array) -> Array:
        parts = a.reshape(-1, count, *a.shape[1:]), b.reshape(-1, period - count, *b.shape[1:])
        return jax.lax.collapse(jnp.concatenate(parts, 1), 0, 2)

    return jax.tree.map(interleave, still, moving)
