"""From a raw network to f(x_t, t, r, condition): the times that it sees, and what its output means."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from common.arrays import Images, PerRow
from common.choices import Table
from common.errors import require
from tim.derivatives import Transition, WithFeatures
from tim.transports import Transport, mix

PIXEL_LIMIT = 1.05  # a little past ±1, so that a finite output reaches it

Output = Callable[[Transport, Images, Images, PerRow], Images]  # (transport, raw output, x_t, t) → f


def direct() -> Output:
    """The paper's: the network's output is f."""
    return lambda transport, raw, x_t, t: raw


def image(floor: float = 0.05) -> Output:
    """The output is where f would land at r = 0, so the network need not carry the noise through its layers.

    B vanishes with t, so below `floor`, in unit time, the conversion stays that of `floor`.
    """
    require(0 < floor < 1, f"The output's floor must be between 0 and 1, not {floor}.")

    def to_f(transport: Transport, raw: Images, x_t: Images, t: PerRow) -> Images:
        clock = transport.clock.whole
        a, b = transport.transition(jnp.maximum(t, clock.time(jnp.asarray(floor))), jnp.full_like(t, clock.low))
        return mix(transport.at(clock.low).alpha / b, raw, -a / b, x_t)

    return to_f


def bounded(floor: float = 0.05) -> Output:
    """`image`, squashed into the range of pixels, so that black and white need no exact value from the network."""
    to_f = image(floor)
    # Unlike tanh's, this curve's slope never rounds to zero, where training would stop for good.
    return lambda transport, raw, x_t, t: to_f(transport, PIXEL_LIMIT * raw * jax.lax.rsqrt(1 + raw**2), x_t, t)


OUTPUTS = Table[Output]({"direct": direct, "image": image, "bounded": bounded})


def as_transition(network: WithFeatures, transport: Transport, output: Output) -> WithFeatures:
    """f = output(network(x_t, c_noise(t), c_noise(r), condition)). The network's features pass through."""

    def f(x_t: Images, t: PerRow, r: PerRow, condition: object) -> tuple[Images, Array | None]:
        raw, features = network(x_t, transport.clock.c_noise(t), transport.clock.c_noise(r), condition)
        return output(transport, raw, x_t, t), features

    return f


def gains(transport: Transport, output: Output, t: PerRow) -> tuple[PerRow, PerRow]:
    """How far f, and the image that it implies, move with the network's output.

    >>> from tim.transports import TRANSPORTS
    >>> [x.item() for x in gains(TRANSPORTS["ve"](), direct(), jnp.full(1, 50.0))]
    [1.0, 50.0]
    """
    zero = jnp.zeros((len(t), 1))
    change = jax.jvp(lambda raw: output(transport, raw, zero, t), (zero,), (zero + 1,))[1]
    return abs(change[:, 0]), abs(transport.data_and_noise(zero, change, t)[0][:, 0])


def without_features(network: WithFeatures) -> Transition:
    return lambda *inputs: network(*inputs)[0]
