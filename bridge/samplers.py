"""Bridge samplers. Each is a grid and a rule for one step t → s, so any sampler runs on any path."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bridge.paths import Path
from common.arrays import Images, Loop, Scalar, all_steps
from common.choices import Table
from common.errors import require

Count = Scalar | int  # which may be traced
Noise = Callable[[Scalar], Images]  # i → the i-th standard normal draw
Times = Callable[[Scalar], Scalar]  # i → t_i


class Bridge(NamedTuple):
    """One translation in progress."""

    path: Path
    denoise: Callable[[Images, Scalar], Images]  # D(x, t), the estimate of x₀
    anchor: Images  # y: the source, with its base noise

    def implied_noise(self, x: Images, denoised: Images, t: Scalar) -> Images:
        """ẑ = (x − α D − β y) / γ. Eq. 38-39 give it the wrong sign."""
        now = self.path.at(t)
        return (x - now.mix(denoised, self.anchor, 0)) / now.gamma

    def drift(self, x: Images, denoised: Images, t: Scalar, eta: float) -> tuple[Images, Scalar]:
        """The reverse SDE's drift α' D + β' y + (γ' + ε / γ) ẑ, and its ε = η g² / 2 (Theorem 1).

        η = 0 is the ODE, and η = 1 reverses the forward SDE.
        """
        rate, epsilon = self.path.rates(t), eta * self.path.forward_sde(t)[2] / 2
        rate = rate._replace(gamma=rate.gamma + epsilon / self.path.at(t).gamma)
        return rate.mix(denoised, self.anchor, self.implied_noise(x, denoised, t)), epsilon

    def euler(self, x: Images, denoised: Images, t: Scalar, s: Scalar, eta: float, noise: Images) -> Images:
        """x_s = x + drift · (s − t) + √(2 ε (t − s)) n."""
        drift, epsilon = self.drift(x, denoised, t, eta)
        return x + drift * (s - t) + jnp.sqrt(2 * epsilon * (t - s)) * noise

    def renoise(
        self, x: Images, denoised: Images, t: Scalar, s: Scalar, kept: Scalar | float = 1.0, noise: Images | float = 0.0
    ) -> Images:
        """x_s = α_s D + β_s y + γ_s (c ẑ + √(1 − c²) n), with c = `kept`."""
        old = jnp.where(kept > 0, kept * self.implied_noise(x, denoised, t), 0)  # ẑ is 0 / 0 at T
        return self.path.at(s).mix(denoised, self.anchor, old + jnp.sqrt(1 - kept**2) * noise)

    def level_ratio(self, t: Scalar, s: Scalar) -> Scalar:
        """(γ_s / α_s) / (γ_t / α_t)."""
        return self.path.at(s).noise_level / self.path.at(t).noise_level


class Position(NamedTuple):
    """Where one step stands in the grid."""

    t: Scalar
    s: Scalar
    before: Scalar  # the previous step's t
    taken: Scalar
    left: Scalar  # steps, this one included


class Sampler(NamedTuple):
    """A rule for one step, and the grid of times that it runs on."""

    step: Callable[[Bridge, Images, Images, Position, Images], tuple[Images, Images]]  # x, the last D, noise → x, D
    grid: Callable[[Path, Count, Count], Scalar]  # (path, i, intervals) → t_i
    calls_per_step: int = 1

    def intervals(self, calls: Count) -> Count:
        """A step with several calls makes one fewer at the end of the grid."""
        return (calls + (self.calls_per_step > 1)) // self.calls_per_step

    def calls(self, wanted: int) -> int:
        """The network calls made when `wanted` are asked for."""
        return max(int(self.intervals(wanted)), 1) * self.calls_per_step - (self.calls_per_step > 1)


def sample(sampler: Sampler, bridge: Bridge, noise: Noise, calls: Count, loop: Loop = all_steps) -> Images:
    """The translation of `bridge.anchor` [B, H, W, C] in `calls` network calls, from x_T = β_T y + γ_T z.

    With a denoiser that is sure of its target, it ends there:

    >>> from bridge.paths import linear
    >>> bridge = Bridge(linear(), lambda x, t: jnp.full_like(x, 0.5), anchor=jnp.zeros((1, 1, 1, 1)))
    >>> sample(sdb(), bridge, lambda i: jnp.ones((1, 1, 1, 1)), calls=4).item()
    0.5
    """
    intervals = sampler.intervals(calls)
    first = noise(jnp.asarray(intervals))
    start = bridge.path.at(bridge.path.end).mix(0, bridge.anchor, first)  # y, or a diffusion's noise
    return integrate(sampler, bridge, start, lambda i: sampler.grid(bridge.path, i, intervals), intervals, noise, loop)


def integrate(
    sampler: Sampler, bridge: Bridge, x: Images, times: Times, intervals: Count, noise: Noise, loop: Loop = all_steps
) -> Images:
    """From x at times(0) to times(intervals), on a grid of the caller's."""

    def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        position = Position(times(i), times(i + 1), times(jnp.maximum(i - 1, 0)), i, intervals - i)
        return sampler.step(bridge, *carry, position, noise(i))

    return loop(intervals, advance, (x, x))[0]


def edm_grid(path: Path, i: Count, intervals: Count, rho: float = 0.0, low: float = 1e-3) -> Scalar:
    """From just below T to `low` in even steps of warp(t)^(1/ρ), then 0. A `rho` of 0 is the path's own.

    >>> from bridge.paths import linear
    >>> [round(edm_grid(linear(), i, 3, rho=1.0).item(), 3) for i in range(4)]
    [1.0, 0.5, 0.001, 0.0]
    """
    rho, share = rho or path.rho, i / jnp.maximum(intervals - 1, 1)
    first, last = (path.warp(t) ** (1 / rho) for t in (path.end * (1 - 1e-4), low))
    return jnp.where(i < intervals, path.unwarp(((1 - share) * first + share * last) ** rho), 0)


def dbim_grid(path: Path, i: Count, intervals: Count) -> Scalar:
    """T, then evenly from just below it to almost 0."""
    share = (intervals - i) / jnp.maximum(intervals - 1, 1)
    return jnp.where(i == 0, path.end, share * path.end * (1 - 1e-3) + (1 - share) * 1e-4)


def sdb(eta: float = 1.0, rho: float = 0.0) -> Sampler:
    """Euler steps of the SDE. The last two are deterministic, so fewer than three give every seed the same image."""
    require(eta >= 0 and rho >= 0, "The sampler's eta and rho must not be negative.")

    def step(bridge: Bridge, x: Images, _: Images, at: Position, noise: Images) -> tuple[Images, Images]:
        denoised = bridge.denoise(x, at.t)
        stochastic = bridge.euler(x, denoised, at.t, at.s, eta, noise)
        return jnp.where(at.left > 2, stochastic, bridge.renoise(x, denoised, at.t, at.s)), denoised

    return Sampler(step, partial(edm_grid, rho=rho))


def exact(eta: float = 1.0, rho: float = 0.0) -> Sampler:
    """The SDE integrated with D frozen. η = 0 is DBIM's deterministic step, and η = 1 is I2SB's sampler (Eq. 92)."""
    require(eta >= 0 and rho >= 0, "The sampler's eta and rho must not be negative.")

    def step(bridge: Bridge, x: Images, _: Images, at: Position, noise: Images) -> tuple[Images, Images]:
        denoised = bridge.denoise(x, at.t)
        return bridge.renoise(x, denoised, at.t, at.s, bridge.level_ratio(at.t, at.s) ** eta, noise), denoised

    return Sampler(step, partial(edm_grid, rho=rho))


def dbim(eta: float = 0.0, order: int = 1) -> Sampler:
    """Leaves T with fresh noise. The second order extrapolates D linearly in −ln σ."""
    require(0 <= eta <= 1 and order in (1, 2), "DBIM takes an eta in [0, 1] and an order of 1 or 2.")
    require(order == 1 or eta == 0, "DBIM's second order is deterministic. Leave out eta.")

    def step(bridge: Bridge, x: Images, previous: Images, at: Position, noise: Images) -> tuple[Images, Images]:
        denoised, ratio = bridge.denoise(x, at.t), bridge.level_ratio(at.t, at.s)
        kept = jnp.where(at.t < bridge.path.end, jnp.sqrt(1 - eta**2 * (1 - ratio**2)), 0)
        x = bridge.renoise(x, denoised, at.t, at.s, kept, jnp.where(at.left > 1, noise, 0))
        if order == 2:
            slope = (denoised - previous) / -jnp.log(bridge.level_ratio(at.before, at.t))
            correction = bridge.path.at(at.s).alpha * (ratio - 1 - jnp.log(ratio)) * slope
            x += jnp.where((at.taken > 1) & (at.left > 1), correction, 0)
        return x, denoised

    return Sampler(step, dbim_grid)


def ddbm(churn: float = 0.33, rho: float = 7.0) -> Sampler:
    """A stochastic Euler step over the share `churn` of each interval, then a Heun step of the ODE."""
    require(0 < churn < 1 and rho > 0, "DDBM's sampler takes a churn between 0 and 1, and a positive rho.")

    def step(bridge: Bridge, x: Images, _: Images, at: Position, noise: Images) -> tuple[Images, Images]:
        middle = at.t + churn * (at.s - at.t)
        x = bridge.euler(x, bridge.denoise(x, at.t), at.t, middle, 1.0, noise)
        denoised = bridge.denoise(x, middle)
        slope = bridge.drift(x, denoised, middle, 0.0)[0]
        guess = x + slope * (at.s - middle)

        def heun() -> Array:  # the ECSI code takes this slope at the old x
            return x + (slope + bridge.drift(guess, bridge.denoise(guess, at.s), at.s, 0.0)[0]) * (at.s - middle) / 2

        return jax.lax.cond(at.s > 0, heun, lambda: guess), denoised

    return Sampler(step, partial(edm_grid, rho=rho, low=1e-4), calls_per_step=3)


SAMPLERS = Table[Sampler]({"sdb": sdb, "exact": exact, "dbim": dbim, "ddbm": ddbm})
