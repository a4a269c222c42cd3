"""df/dt along one example's path x_t = α_t x + σ_t ε, with r fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from common.arrays import per_row
from common.errors import require
from common.networks.backend.selection import finely
from tim.transports import Transport, mix

Network = Callable[[Array, Array, Array, Any], Array]  # f(x_t, t, r, condition), with t and r [B]


class Rows(NamedTuple):
    """Training examples, each with its noise and its interval."""

    x: Array
    noise: Array
    t: Array
    r: Array
    condition: Any = None


def forward(network: Callable[..., Any], transport: Transport, rows: Rows) -> Any:
    return network(transport.noised(rows.x, rows.noise, rows.t), rows.t, rows.r, rows.condition)


def finite_difference(network: Network, transport: Transport, rows: Rows, epsilon: float) -> Array:
    """The DDE (Eq. 10). Both sides share one call, and stay inside the time range."""
    clock = transport.clock
    later, earlier = (clock.time(clock.unit(rows.t) + step) for step in (epsilon, -epsilon))
    # The two sides are neighbours, so they stay on their row's device.
    both = jax.tree.map(lambda value: jnp.repeat(value, 2, axis=0), rows)
    with finely():  # the difference divides their rounding errors by 2ε
        f = forward(network, transport, both._replace(t=jnp.stack([later, earlier], 1).ravel()))
    f = f.reshape(-1, 2, *f.shape[1:])
    return (f[:, 0] - f[:, 1]) / per_row(later - earlier, rows.x)


def push_forward(network: Callable[..., tuple[Array, Any]], transport: Transport, rows: Rows) -> tuple[Array, ...]:
    """The output, the exact df/dt and the network's extras, from one pass."""
    rate = transport.rates(rows.t)
    primals = transport.noised(rows.x, rows.noise, rows.t), rows.t
    tangents = mix(rate.alpha, rows.x, rate.sigma, rows.noise), jnp.ones_like(rows.t)
    return jax.jvp(lambda x_t, t: network(x_t, t, rows.r, rows.condition), primals, tangents, has_aux=True)


class Derivative(NamedTuple):
    epsilon: float | None  # None is the JVP


def dde(epsilon: float = 0.005) -> Derivative:
    require(0 < epsilon <= 0.5, f"The DDE's epsilon must be in (0, 0.5], not {epsilon}.")
    return Derivative(epsilon)


DERIVATIVES: dict[str, Callable[..., Derivative]] = {"dde": dde, "jvp": lambda: Derivative(None)}
