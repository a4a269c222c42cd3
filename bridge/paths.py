"""Paths: x_t = α x₀ + β y + γ z, from the target x₀ at t = 0 to the source y at t = T.

A path is those three coefficients. Everything else follows by differentiation.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from common.arrays import Images, per_row
from common.choices import Table
from common.errors import require


class Coefficients(NamedTuple):
    """α, β and γ, each with the shape of t."""

    alpha: Array
    beta: Array
    gamma: Array

    def mix(self, target: ArrayLike, source: Images, noise: ArrayLike) -> Images:
        """α x₀ + β y + γ z, for coefficients that are scalars or [B]."""
        alpha, beta, gamma = (per_row(value, source) for value in self)
        return alpha * target + beta * source + gamma * noise

    @property
    def noise_level(self) -> Array:
        """γ / α: the noise's size once x_t is scaled to hold x₀ whole."""
        return self.gamma / self.alpha


@dataclasses.dataclass(frozen=True)
class Path:
    """A bridge between pairs of images.

    >>> middle = linear(gamma_max=0.125).at(0.5)
    >>> [round(value.item(), 4) for value in middle]
    [0.5, 0.5, 0.125]
    >>> middle.mix(target=jnp.zeros((1, 1)), source=jnp.full((1, 1), 2.0), noise=0.0).item()
    1.0
    """

    formula: Callable[[Array], tuple[ArrayLike, ArrayLike, ArrayLike]]  # t → α, β, γ
    end: float = 1.0  # T
    rho: float = 0.6  # the exponent of the EDM grid that suits it
    warp: Callable[[Array | float], Array] = jnp.asarray  # that grid is laid out in warp(t)
    unwarp: Callable[[Array], Array] = jnp.asarray

    def at(self, t: ArrayLike) -> Coefficients:
        """The coefficients at t, of any shape."""
        t = jnp.asarray(t, float)
        return Coefficients(*(jnp.zeros_like(t) + value for value in self.formula(t)))

    def rates(self, t: ArrayLike) -> Coefficients:
        """The coefficients' derivatives, for t strictly between 0 and T."""
        t = jnp.asarray(t, float)
        return jax.jvp(self.at, (t,), (jnp.ones_like(t),))[1]

    def forward_sde(self, t: ArrayLike) -> tuple[Array, Array, Array]:
        """f, s and g² of dx = (f x + s y) dt + g dW, which has this path's marginals (Lemma 1).

        f = α' / α, s = β' − f β and g² = 2 (γ γ' − f γ²), each with the shape of t.
        """
        now, rate = self.at(t), self.rates(t)
        f = rate.alpha / now.alpha
        return f, rate.beta - f * now.beta, 2 * (now.gamma * rate.gamma - f * now.gamma**2)


def linear(gamma_max: float = 0.125, k: float = 1.0) -> Path:
    """α = 1 − t, β = t and γ = 2 γ_max √(tᵏ (1 − tᵏ))."""
    require(gamma_max > 0 and k > 0, "The linear path's gamma_max and k must be positive.")
    return Path(lambda t: (1 - t, t, 2 * gamma_max * jnp.sqrt(t**k * -jnp.expm1(k * jnp.log(t)))))


def _pinned(done: Array, left: Array, scale: Array | float = 1.0, end_scale: Array | float = 1.0) -> Coefficients:
    """A diffusion, scale · (x₀ + noise of variance `done`), pinned at y after `left` more (Eq. 55, 65 and 87).

    `left` is given, not subtracted, because sampling starts where it is tiny.
    """
    total = done + left
    return Coefficients(scale * left / total, scale / end_scale * done / total, scale * jnp.sqrt(done * left / total))


def ddbm_ve(sigma_max: float = 80.0) -> Path:
    """α = 1 − t² / T², β = t² / T² and γ = t √α, with T = σ_max."""
    return Path(lambda t: _pinned(t**2, (sigma_max - t) * (sigma_max + t)), end=sigma_max, rho=7.0)


def ddbm_vp(beta_d: float = 2.0, beta_min: float = 0.1) -> Path:
    """The variance-preserving diffusion of rate β_min + β_d t, pinned at y at T = 1."""

    def formula(t: Array) -> Coefficients:
        so_far, to_come = t * (beta_min + beta_d * t / 2), (1 - t) * (beta_min + beta_d * (1 + t) / 2)  # ∫ β
        variances = jnp.expm1(so_far), jnp.exp(so_far) * jnp.expm1(to_come)
        return _pinned(*variances, jnp.exp(-so_far / 2), jnp.exp(-(so_far + to_come) / 2))

    return Path(formula)


def i2sb(beta_min: float = 0.1, beta_max: float = 1.0) -> Path:
    """Brownian motion of rate β(t), pinned at y at T = 1.

    √β runs linearly from √beta_min towards √beta_max, mirrored at t = ½.
    """
    start, slope = beta_min**0.5, beta_max**0.5 - beta_min**0.5

    def from_an_end(t: Array | float) -> Array | float:
        return t * (start**2 + start * slope * t + (slope * t) ** 2 / 3)

    def variance(near: Array, far: Array) -> Array:
        return jnp.where(near < 0.5, from_an_end(near), 2 * from_an_end(0.5) - from_an_end(far))

    return Path(lambda t: _pinned(variance(t, 1 - t), variance(1 - t, t)))


def edm(sigma_max: float = 80.0) -> Path:
    """α = 1, β = 0 and γ = t: plain diffusion, started from noise. The network still sees the source."""
    return Path(lambda t: (1, 0, t), end=sigma_max, rho=7.0)


def trigflow(sigma_data: float = 0.5, sigma_max: float = 80.0) -> Path:
    """α = cos t, β = 0 and γ = σ₀ sin t: EDM on the clock t = arctan(σ / σ₀)."""
    return Path(
        lambda t: (jnp.cos(t), 0, sigma_data * jnp.sin(t)),
        end=math.atan(sigma_max / sigma_data),
        rho=7.0,
        warp=jnp.tan,
        unwarp=jnp.arctan,
    )


PATHS = Table[Path](
    {
        "linear": linear,
        "ddbm_ve": ddbm_ve,
        "ddbm_vp": ddbm_vp,
        "i2sb": i2sb,
        "edm": edm,
        "trigflow": trigflow,
    }
)
