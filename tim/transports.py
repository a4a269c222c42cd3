"""Transports (Tables 9 and 11): x_t = α x + σ ε, and at r = t the network predicts α̂ x + σ̂ ε.

A transport is those four coefficients on a clock. Everything else follows by differentiation.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from common.arrays import normal_rows, per_row, uniform_rows
from common.errors import require

EARLIEST = 1e-6  # Options 3-6 are singular at t = 0 itself, where nothing ever starts
LARGEST_LEVER = 1e6  # B / ∂B is unbounded as TrigFlow, EDM and Options 1-2 near the full interval


class Coefficients(NamedTuple):
    alpha: Array
    sigma: Array
    alpha_hat: Array
    sigma_hat: Array

    @property
    def determinant(self) -> Array:
        """The paper's C."""
        return self.sigma_hat * self.alpha - self.alpha_hat * self.sigma


@dataclasses.dataclass(frozen=True)
class Clock:
    """A range of time, mapped to the unit time in which grids, weights, intervals and the DDE's ε are given."""

    low: float
    high: float
    draw: Callable[[Array], Array]  # keys [B] → training times [B]
    c_noise: Callable[[Array], Array] = lambda t: t  # the time that the network sees
    warp: Callable[[Any], Array] = jnp.asarray  # unit time is linear in warp(t)
    unwarp: Callable[[Array], Array] = jnp.asarray
    shift: float = 1.0  # Eq. 48

    def unit(self, t: Array) -> Array:
        return (self.warp(t) - self.warp(self.low)) / (self.warp(self.high) - self.warp(self.low))

    def time(self, unit: Array) -> Array:
        t = self.unwarp((1 - unit) * self.warp(self.low) + unit * self.warp(self.high))
        return jnp.where(unit <= 0, self.low, jnp.where(unit >= 1, self.high, t))

    def shifted_time(self, unit: Array) -> Array:
        return self.time(self.shift * unit / (1 + (self.shift - 1) * unit))

    def sample(self, keys: Array) -> Array:
        return self.shifted_time(self.unit(self.draw(keys)).clip(0, 1))


@dataclasses.dataclass(frozen=True)
class Transport:
    formula: Callable[[Array], tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]]  # t → α, σ, α̂, σ̂
    clock: Clock

    def at(self, t: ArrayLike) -> Coefficients:
        t = jnp.asarray(t, float)
        return Coefficients(*(jnp.zeros_like(t) + value for value in self.formula(t)))

    def rates(self, t: Array) -> Coefficients:
        """The coefficients' derivatives in t."""
        return _derivative(self.at, t)

    def noised(self, x: Array, noise: Array, t: Array) -> Array:
        now = self.at(t)
        return mix(now.alpha, x, now.sigma, noise)

    def target(self, x: Array, noise: Array, t: Array) -> Array:
        """What the network predicts at r = t."""
        now = self.at(t)
        return mix(now.alpha_hat, x, now.sigma_hat, noise)

    def ends(self, x_t: Array, f: Array, t: Array) -> tuple[Array, Array]:
        """The x and ε that x_t and an r = t prediction imply."""
        now = self.at(jnp.maximum(t, EARLIEST))
        alpha, sigma, alpha_hat, sigma_hat = (value / now.determinant for value in now)
        return mix(sigma_hat, x_t, -sigma, f), mix(-alpha_hat, x_t, alpha, f)

    def transition(self, t: Array, r: Array) -> tuple[Array, Array]:
        """A and B of the jump x_r = A x_t + B f."""
        now, then = self.at(jnp.where(t < EARLIEST, EARLIEST, t)), self.at(r)
        a = (then.alpha * now.sigma_hat - then.sigma * now.alpha_hat) / now.determinant
        b = (then.sigma * now.alpha - then.alpha * now.sigma) / now.determinant
        return a, b

    def jump(self, x_t: Array, f: Array, t: Array, r: Array) -> Array:
        a, b = self.transition(t, r)
        return mix(a, x_t, b, f)

    def lever(self, t: Array, r: Array) -> Array:
        """B / ∂_t B, which scales the derivative in the target. It is positive for r < t."""
        b, rate = self.transition(t, r)[1], _derivative(lambda t: self.transition(t, r)[1], t)
        return jnp.where(r < t, jnp.minimum(jnp.abs(b / rate), LARGEST_LEVER), 0)

    def with_shift(self, shift: float) -> "Transport":
        return Transport(self.formula, dataclasses.replace(self.clock, shift=shift))


def mix(a: ArrayLike, x: Array, b: ArrayLike, y: Array) -> Array:
    """a x + b y, with a and b given for each row."""
    return per_row(a, x) * x + per_row(b, y) * y


def _derivative(function: Callable[[Array], Any], t: Array) -> Any:
    t = jnp.maximum(jnp.asarray(t, float), EARLIEST)
    return jax.jvp(function, (t,), (jnp.ones_like(t),))[1]


def _log_normal(keys: Array, mean: float, std: float) -> Array:
    return jnp.exp(mean + std * normal_rows(keys))


def on_unit_clock(formula: Callable[[Array], Any], mean: float = -0.4, std: float = 1.0) -> Transport:
    """Times in [0, 1] with t / (1 − t) log-normal, as OT-FM draws them."""
    return Transport(formula, Clock(0, 1, lambda keys: jax.nn.sigmoid(mean + std * normal_rows(keys))))


def trigflow(mean: float = -1.0, std: float = 1.6, sigma_data: float = 0.5) -> Transport:
    clock = Clock(0, jnp.pi / 2, lambda keys: jnp.arctan(_log_normal(keys, mean, std) / sigma_data))
    return Transport(lambda t: (jnp.cos(t), jnp.sin(t), -jnp.sin(t), jnp.cos(t)), clock)


def edm(mean: float = -1.2, std: float = 1.2, sigma_data: float = 0.5) -> Transport:
    def formula(t: Array) -> tuple[Array, Array, Array, Array]:  # Eq. 32; Table 11's α lacks the root
        alpha = jax.lax.rsqrt(t**2 + sigma_data**2)
        return alpha, t * alpha, t * alpha / sigma_data, -sigma_data * alpha

    draw = partial(_log_normal, mean=mean, std=std)
    return Transport(formula, Clock(0.01, 80, draw, lambda t: jnp.log(t) / 4, lambda t: t ** (1 / 7), lambda w: w**7))


def vp(beta_d: float = 19.9, beta_min: float = 0.1, time_scale: float = 999.0) -> Transport:
    def formula(t: Array) -> tuple[Array, Array, float, float]:
        log_growth = beta_d * t**2 / 2 + beta_min * t  # ln(β² + 1)
        return jnp.exp(-log_growth / 2), jnp.sqrt(-jnp.expm1(-log_growth)), 0, 1

    return Transport(formula, Clock(1e-5, 1, uniform_rows, lambda t: time_scale * t))


def ve(sigma_min: float = 0.02, sigma_max: float = 100.0) -> Transport:
    require(0 < sigma_min < sigma_max, "ve needs 0 < sigma_min < sigma_max.")

    def draw(keys: Array) -> Array:
        return sigma_min * (sigma_max / sigma_min) ** uniform_rows(keys)

    clock = Clock(sigma_min, sigma_max, draw, lambda t: jnp.log(t / 2), jnp.log, jnp.exp)
    return Transport(lambda t: (1, t, 0, -1), clock)


def _cos(t: Array) -> Array:
    return jnp.cos(jnp.pi / 2 * t)


def _sin(t: Array) -> Array:
    return jnp.sin(jnp.pi / 2 * t)


TRANSPORTS: dict[str, Callable[..., Transport]] = {
    "ot_fm": partial(on_unit_clock, lambda t: (1 - t, t, -1, 1)),
    "trigflow": trigflow,
    "edm": edm,
    "vp": vp,
    "ve": ve,
    "tim": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -1, 1)),
    "option_1": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -jnp.pi / 2 * _sin(t), jnp.pi / 2 * _cos(t))),
    "option_2": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -_sin(t), _cos(t))),
    "option_3": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -1, 1)),
    "option_4": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -2 * t, 2 * t)),
    "option_5": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -t, t)),
    "option_6": partial(on_unit_clock, lambda t: (1 - jnp.sqrt(t), jnp.sqrt(t), -1, 1)),
}
