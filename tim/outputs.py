"""From a raw network to f(x_t, t, r, condition): the times that it sees, and what its output means."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from common.errors import require
from tim.transports import Transport, mix

PIXEL_LIMIT = 1.05  # a little past ±1, so that a finite output reaches it

Output = Callable[[Transport, Array, Array, Array], Array]  # (transport, raw output, x_t, t) → f


def direct() -> Output:
    """The paper's: the network's output is f."""
    return lambda transport, raw, x_t, t: raw


def image(floor: float = 0.05) -> Output:
    """The output is where f would land at r = 0 (pMF), so the network need not carry the noise through its layers.

    B vanishes with t, so below `floor`, in unit time, the conversion stays that of `floor`.
    """
    require(0 < floor < 1, f"The output's floor must be between 0 and 1, not {floor}.")

    def to_f(transport: Transport, raw: Array, x_t: Array, t: Array) -> Array:
        clock = transport.clock
        a, b = transport.transition(jnp.maximum(t, clock.time(jnp.asarray(floor))), jnp.full_like(t, clock.low))
        return mix(transport.at(clock.low).alpha / b, raw, -a / b, x_t)

    return to_f


def bounded(floor: float = 0.05) -> Output:
    """`image`, squashed into the range of pixels, so that black and white need no exact value from the network."""
    to_f = image(floor)
    # Unlike tanh's, this curve's slope never rounds to zero, where training would stop for good.
    return lambda transport, raw, x_t, t: to_f(transport, PIXEL_LIMIT * raw * jax.lax.rsqrt(1 + raw**2), x_t, t)


OUTPUTS: dict[str, Callable[..., Output]] = {"direct": direct, "image": image, "bounded": bounded}
LATENT_OUTPUTS = OUTPUTS | {"bounded": image}  # latents have no range


def as_transition(network: Callable[..., Any], transport: Transport, output: Output) -> Callable[..., Any]:
    """`network` takes its times as c_noise. If it returns (output, extras), so does the result."""

    def f(x_t: Array, t: Array, r: Array, condition: Any) -> Any:
        raw = network(x_t, transport.clock.c_noise(t), transport.clock.c_noise(r), condition)
        return (output(transport, raw[0], x_t, t), raw[1]) if isinstance(raw, tuple) else output(transport, raw, x_t, t)

    return f
