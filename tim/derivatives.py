"""df/dt along one example's path x_t = α_t x + σ_t ε, with r fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.arrays import Images, PerRow, per_row
from common.choices import Table
from common.errors import require
from common.networks.backend.selection import finely
from tim.transports import Transport, mix

Transition = Callable[[Images, PerRow, PerRow, Any], Images]  # f(x_t, t, r, condition)
WithFeatures = Callable[[Images, PerRow, PerRow, Any], tuple[Images, Array | None]]


class Rows(NamedTuple):
    """Training examples, each with its noise and its interval."""

    x: Images
    noise: Images
    t: PerRow
    r: PerRow
    condition: object = None  # any nest of arrays [B, ...]


def forward[Result](network: Callable[..., Result], transport: Transport, rows: Rows) -> Result:
    return network(transport.noised(rows.x, rows.noise, rows.t), rows.t, rows.r, rows.condition)


def finite_difference(network: Transition, transport: Transport, rows: Rows, epsilon: float) -> Images:
    """The DDE (Eq. 10): (f(x_{t+ε}, t + ε, r) − f(x_{t−ε}, t − ε, r)) / 2ε, in one call and inside the time range.

    >>> from tim.transports import TRANSPORTS
    >>> rows = Rows(x=jnp.zeros((1, 2)), noise=jnp.ones((1, 2)), t=jnp.full(1, 0.5), r=jnp.zeros(1))
    >>> print(finite_difference(lambda x, t, r, _: x**2, TRANSPORTS["ot_fm"](), rows, 0.01).round(3))  # d/dt t² at ½
    [[1. 1.]]
    """
    clock = transport.clock
    later, earlier = (clock.time(clock.unit(rows.t) + step) for step in (epsilon, -epsilon))
    # The two sides are neighbours, so they stay on their row's device.
    both = jax.tree.map(lambda value: jnp.repeat(value, 2, axis=0), rows)
    with finely():  # the difference divides their rounding errors by 2ε
        f = forward(network, transport, both._replace(t=jnp.stack([later, earlier], 1).ravel()))
    f = f.reshape(-1, 2, *f.shape[1:])
    return (f[:, 0] - f[:, 1]) / per_row(later - earlier, rows.x)


def push_forward(network: WithFeatures, transport: Transport, rows: Rows) -> tuple[Images, Images, Array | None]:
    """The output, the exact df/dt = ∂_x f · (α′ x + σ′ ε) + ∂_t f, and the network's features, from one pass."""
    rate = transport.rates(rows.t)
    primals = transport.noised(rows.x, rows.noise, rows.t), rows.t
    tangents = mix(rate.alpha, rows.x, rate.sigma, rows.noise), jnp.ones_like(rows.t)
    return jax.jvp(lambda x_t, t: network(x_t, t, rows.r, rows.condition), primals, tangents, has_aux=True)


class Derivative(NamedTuple):
    epsilon: float | None  # None is the JVP


def dde(epsilon: float = 0.005) -> Derivative:
    require(0 < epsilon <= 0.5, f"The DDE's epsilon must be in (0, 0.5], not {epsilon}.")
    return Derivative(epsilon)


DERIVATIVES = Table[Derivative]({"dde": dde, "jvp": lambda: Derivative(None)})
