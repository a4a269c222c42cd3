"""Transports (Tables 9 and 11): x_t = α x + σ ε, and at r = t the network predicts α̂ x + σ̂ ε.

A transport is those four coefficients on a clock. Everything else follows by differentiation.
"""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from common.arrays import Images, Keys, PerRow, normal_rows, per_row, uniform_rows
from common.choices import Table
from common.errors import require, unknown
from tim.clocks import Clock
from tim.interpolation import curve_through
from tim.schedules import signal_levels

EARLIEST = 1e-6  # Options 3-6 are singular at t = 0 itself, where nothing ever starts
LARGEST_DERIVATIVE_WEIGHT = 1e6  # B / ∂B is unbounded as TrigFlow, EDM and Options 1-2 near the full interval
NOISE_FLOOR = 0.02  # is added to σ / α on the grids of `below`, so that no call is spent on invisible noise

Formula = Callable[[Array], tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]]  # t → α, σ, α̂, σ̂


class Coefficients(NamedTuple):
    """α, σ, α̂ and σ̂, each with the shape of t."""

    alpha: Array
    sigma: Array
    alpha_hat: Array
    sigma_hat: Array

    @property
    def determinant(self) -> Array:
        """C = σ̂ α − α̂ σ."""
        return self.sigma_hat * self.alpha - self.alpha_hat * self.sigma


@dataclasses.dataclass(frozen=True)
class Transport:
    """A way from data x to noise ε. Times are [B], or scalars that serve every row.

    With the exact prediction, one jump lands on the example's own path:

    >>> transport = on_unit_clock(lambda t: (1 - t, t, -1, 1))  # OT-FM
    >>> x, noise, t = jnp.full((1, 1), 2.0), jnp.full((1, 1), -2.0), jnp.array([0.75])
    >>> x_t, f = transport.noised(x, noise, t), transport.target(x, noise, t)
    >>> x_t.item(), f.item(), transport.jump(x_t, f, t, jnp.zeros(1)).item()
    (-1.0, -4.0, 2.0)
    """

    formula: Formula
    clock: Clock

    def at(self, t: ArrayLike) -> Coefficients:
        """The coefficients at t, of any shape."""
        t = jnp.asarray(t, float)
        return Coefficients(*(jnp.zeros_like(t) + value for value in self.formula(t)))

    def rates(self, t: Array) -> Coefficients:
        """The coefficients' derivatives in t."""
        return _derivative(self.at, t)

    def noised(self, x: Images, noise: Images, t: PerRow) -> Images:
        """x_t = α x + σ ε."""
        now = self.at(t)
        return mix(now.alpha, x, now.sigma, noise)

    def target(self, x: Images, noise: Images, t: PerRow) -> Images:
        """α̂ x + σ̂ ε, which the network predicts at r = t."""
        now = self.at(t)
        return mix(now.alpha_hat, x, now.sigma_hat, noise)

    def data_and_noise(self, x_t: Images, f: Images, t: PerRow) -> tuple[Images, Images]:
        """x = (σ̂ x_t − σ f) / C and ε = (α f − α̂ x_t) / C, as an r = t prediction f implies them."""
        now = self.at(jnp.maximum(t, EARLIEST))
        alpha, sigma, alpha_hat, sigma_hat = (value / now.determinant for value in now)
        return mix(sigma_hat, x_t, -sigma, f), mix(-alpha_hat, x_t, alpha, f)

    def transition(self, t: Array, r: Array) -> tuple[Array, Array]:
        """A = (α_r σ̂_t − σ_r α̂_t) / C_t and B = (σ_r α_t − α_r σ_t) / C_t, each with the shape of t."""
        now, then = self.at(jnp.where(t < EARLIEST, EARLIEST, t)), self.at(r)
        a = (then.alpha * now.sigma_hat - then.sigma * now.alpha_hat) / now.determinant
        b = (then.sigma * now.alpha - then.alpha * now.sigma) / now.determinant
        return a, b

    def jump(self, x_t: Images, f: Images, t: PerRow, r: PerRow) -> Images:
        """x_r = A x_t + B f, with A and B from `transition`."""
        a, b = self.transition(t, r)
        return mix(a, x_t, b, f)

    def derivative_weight(self, t: Array, r: Array) -> Array:
        """B / ∂_t B, which scales the derivative in the target. It is positive for r < t, and t − r for OT-FM."""
        b, rate = self.transition(t, r)[1], _derivative(lambda t: self.transition(t, r)[1], t)
        return jnp.where(r < t, jnp.minimum(jnp.abs(b / rate), LARGEST_DERIVATIVE_WEIGHT), 0)

    def flow_time(self, t: Array) -> tuple[Array, Array]:
        """τ = σ / (α + σ), and α + σ. Divided by that, x_t is OT-FM's (1 − τ) x + τ ε."""
        now = self.at(t)
        return now.sigma / (now.alpha + now.sigma), now.alpha + now.sigma

    @property
    def leak(self) -> ArrayLike:
        """α / σ at a lowered top. Training takes ε − leak · x as its noise, so that x_t is pure noise there."""
        top = self.at(self.clock.high)
        return top.alpha / top.sigma if self.clock.part_of else 0.0

    def with_shift(self, shift: float) -> "Transport":
        """The same coefficients, on a clock with this `shift`."""
        return Transport(self.formula, dataclasses.replace(self.clock, shift=shift))

    def below(self, noise: float, root: float = 4.0) -> "Transport":
        """The same coefficients, on a clock that ends where σ / α is `noise`, and is even in that level's `root`.

        EDM's root is 7. An infinite one is the logarithm.

        >>> clock = on_unit_clock(lambda t: (1 - t, t, -1, 1)).below(3.0).clock
        >>> round(clock.high, 3), clock.whole.high
        (0.75, 1)
        """
        whole = self.clock.whole
        return Transport(self.formula, whole.through(_times_by_noise(self.formula, whole, noise, root)))


@functools.cache
def _times_by_noise(formula: Formula, clock: Clock, top: float, root: float) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        times = clock.time(jnp.linspace(0, 1, 4097) ** 2)
        now = Transport(formula, clock).at(times)
        levels = np.asarray(now.sigma / jnp.maximum(now.alpha, 1e-9), float)
    require(top > levels[0] + NOISE_FLOOR, f"A top noise level of {top} leaves no time to jump over. Raise it.")
    warp = np.log if root == np.inf else lambda x: x ** (1 / root)
    roots, end = (warp(x + NOISE_FLOOR) for x in (levels, min(top, levels[-1])))
    return np.interp(np.linspace(roots[0], end, 129), roots, np.asarray(times, float))


def mix(a: ArrayLike, x: Images, b: ArrayLike, y: Images) -> Images:
    """a x + b y, with a and b given for each row."""
    return per_row(a, x) * x + per_row(b, y) * y


def _derivative[Tree](function: Callable[[Array], Tree], t: Array) -> Tree:
    t = jnp.maximum(jnp.asarray(t, float), EARLIEST)
    return jax.jvp(function, (t,), (jnp.ones_like(t),))[1]


def _log_normal(keys: Keys, mean: float, std: float) -> PerRow:
    return jnp.exp(mean + std * normal_rows(keys))


def on_unit_clock(formula: Formula, mean: float = -0.4, std: float = 1.0) -> Transport:
    """Times in [0, 1] with t / (1 − t) log-normal, as OT-FM draws them."""
    return Transport(formula, Clock(0, 1, lambda keys: jax.nn.sigmoid(mean + std * normal_rows(keys))))


def trigflow(mean: float = -1.0, std: float = 1.6, sigma_data: float = 0.5) -> Transport:
    """α = cos t, σ = sin t, α̂ = −sin t and σ̂ = cos t on [0, π/2], with σ_data tan t log-normal."""
    clock = Clock(0, jnp.pi / 2, lambda keys: jnp.arctan(_log_normal(keys, mean, std) / sigma_data))
    return Transport(lambda t: (jnp.cos(t), jnp.sin(t), -jnp.sin(t), jnp.cos(t)), clock)


def edm(mean: float = -1.2, std: float = 1.2, sigma_data: float = 0.5) -> Transport:
    """α = 1 / √(t² + σ_data²), σ = t α, α̂ = t α / σ_data and σ̂ = −σ_data α on [0.01, 80], with t log-normal."""

    def formula(t: Array) -> tuple[Array, Array, Array, Array]:  # Eq. 32; Table 11's α lacks the root
        alpha = jax.lax.rsqrt(t**2 + sigma_data**2)
        return alpha, t * alpha, t * alpha / sigma_data, -sigma_data * alpha

    draw = partial(_log_normal, mean=mean, std=std)
    return Transport(formula, Clock(0.01, 80, draw, lambda t: jnp.log(t) / 4, lambda t: t ** (1 / 7), lambda w: w**7))


def vp(beta_d: float = 19.9, beta_min: float = 0.1, time_scale: float = 999.0) -> Transport:
    """α = exp(−β_d t² / 4 − β_min t / 2) and σ = √(1 − α²), with t uniform on [1e-5, 1]. The network predicts ε."""

    def formula(t: Array) -> tuple[Array, Array, float, float]:
        log_growth = beta_d * t**2 / 2 + beta_min * t  # ln(β² + 1)
        return jnp.exp(-log_growth / 2), jnp.sqrt(-jnp.expm1(-log_growth)), 0, 1

    return Transport(formula, Clock(1e-5, 1, uniform_rows, lambda t: time_scale * t))


def ddpm(
    schedule: str = "linear",
    beta_start: float = 1e-4,
    beta_end: float = 0.02,
    steps: int = 1000,
    predicts: str = "epsilon",
    zero_snr: bool = False,
) -> Transport:
    """A discrete schedule, joined up: t is the share of its steps that is done. The network sees the step's index."""
    targets = {"epsilon": lambda a, s: (0, 1), "v_prediction": lambda a, s: (-s, a), "sample": lambda a, s: (1, 0)}
    if predicts not in targets:
        raise unknown("prediction", predicts, targets)
    require(not zero_snr or predicts != "epsilon", "With zero_snr, an epsilon says nothing of the image at the start.")
    alphas = signal_levels(schedule, beta_start, beta_end, steps, zero_snr)

    def formula(t: Array) -> tuple[Array, Array, ArrayLike, ArrayLike]:
        alpha, sigma = curve_through(alphas, t), curve_through(np.sqrt(1 - alphas**2), t)
        return alpha, sigma, *targets[predicts](alpha, sigma)

    return Transport(formula, Clock(0, 1, uniform_rows, lambda t: steps * t - 1, ticks=steps))


def ve(sigma_min: float = 0.02, sigma_max: float = 100.0) -> Transport:
    """α = 1 and σ = t, with t log-uniform on [σ_min, σ_max]. The network predicts −ε."""
    require(0 < sigma_min < sigma_max, "ve needs 0 < sigma_min < sigma_max.")

    def draw(keys: Keys) -> PerRow:
        return sigma_min * (sigma_max / sigma_min) ** uniform_rows(keys)

    clock = Clock(sigma_min, sigma_max, draw, lambda t: jnp.log(t / 2), jnp.log, jnp.exp)
    return Transport(lambda t: (1, t, 0, -1), clock)


def _cos(t: Array) -> Array:
    return jnp.cos(jnp.pi / 2 * t)


def _sin(t: Array) -> Array:
    return jnp.sin(jnp.pi / 2 * t)


TRANSPORTS = Table[Transport](
    {
        "ot_fm": partial(on_unit_clock, lambda t: (1 - t, t, -1, 1)),
        "trigflow": trigflow,
        "edm": edm,
        "vp": vp,
        "ve": ve,
        "ddpm": ddpm,
        "tim": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -1, 1)),
        "option_1": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -jnp.pi / 2 * _sin(t), jnp.pi / 2 * _cos(t))),
        "option_2": partial(on_unit_clock, lambda t: (_cos(t), _sin(t), -_sin(t), _cos(t))),
        "option_3": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -1, 1)),
        "option_4": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -2 * t, 2 * t)),
        "option_5": partial(on_unit_clock, lambda t: (1 - t**2, t**2, -t, t)),
        "option_6": partial(on_unit_clock, lambda t: (1 - jnp.sqrt(t), jnp.sqrt(t), -1, 1)),
    }
)
