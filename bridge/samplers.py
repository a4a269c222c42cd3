"""Bridge samplers. Each is a grid and a rule for one step t → s, so any sampler runs on any path."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bridge.paths import Path
from common.arrays import Loop, all_steps
from common.errors import require


class Bridge(NamedTuple):
    """One translation in progress."""

    path: Path
    denoise: Callable[[Array, Array], Array]  # D(x, t), for a scalar t
    anchor: Array  # y: the source, with its base noise

    def implied_noise(self, x: Array, denoised: Array, t: Array) -> Array:
        """ẑ. Eq. 38-39 give it the wrong sign."""
        now = self.path.at(t)
        return (x - now.mix(denoised, self.anchor, 0)) / now.gamma

    def drift(self, x: Array, denoised: Array, t: Array, eta: float) -> tuple[Array, Array]:
        """The reverse SDE's drift and its ε (Theorem 1). η = 0 is the ODE, and η = 1 reverses the forward SDE."""
        rate, epsilon = self.path.rates(t), eta * self.path.forward_sde(t)[2] / 2
        rate = rate._replace(gamma=rate.gamma + epsilon / self.path.at(t).gamma)
        return rate.mix(denoised, self.anchor, self.implied_noise(x, denoised, t)), epsilon

    def euler(self, x: Array, denoised: Array, t: Array, s: Array, eta: float, noise: Array) -> Array:
        drift, epsilon = self.drift(x, denoised, t, eta)
        return x + drift * (s - t) + jnp.sqrt(2 * epsilon * (t - s)) * noise

    def renoise(self, x: Array, denoised: Array, t: Array, s: Array, kept: Any = 1.0, noise: Any = 0.0) -> Array:
        """x_s = α_s D + β_s y + γ_s (c ẑ + √(1 − c²) n), with c = `kept`."""
        old = jnp.where(kept > 0, kept * self.implied_noise(x, denoised, t), 0)  # ẑ is 0 / 0 at T
        return self.path.at(s).mix(denoised, self.anchor, old + jnp.sqrt(1 - kept**2) * noise)

    def level_ratio(self, t: Array, s: Array) -> Array:
        return self.path.at(s).noise_level / self.path.at(t).noise_level


class Position(NamedTuple):
    """Where one step stands in the grid."""

    t: Array
    s: Array
    before: Array  # the previous step's t
    taken: Array
    left: Array  # steps, this one included


class Sampler(NamedTuple):
    step: Callable[[Bridge, Array, Array, Position, Array], tuple[Array, Array]]  # x, the last D, noise → x, D
    grid: Callable[[Path, Any, Any], Array]  # (path, i, intervals) → t_i
    calls_per_step: int = 1

    def intervals(self, calls: Any) -> Any:
        """A step with several calls makes one fewer at the end of the grid."""
        return (calls + (self.calls_per_step > 1)) // self.calls_per_step

    def calls(self, wanted: int) -> int:
        return max(self.intervals(wanted), 1) * self.calls_per_step - (self.calls_per_step > 1)


def sample(
    sampler: Sampler, bridge: Bridge, noise: Callable[[Any], Array], calls: Any, loop: Loop = all_steps
) -> Array:
    """The translation in `calls` network calls. noise(i) is the i-th draw."""
    intervals = sampler.intervals(calls)
    start = bridge.path.at(bridge.path.end).mix(0, bridge.anchor, noise(intervals))  # y, or a diffusion's noise
    times = partial(sampler.grid, bridge.path)
    return integrate(sampler, bridge, start, lambda i: times(i, intervals), intervals, noise, loop)


def integrate(
    sampler: Sampler,
    bridge: Bridge,
    x: Array,
    times: Callable[[Any], Array],
    intervals: Any,
    noise: Callable[[Any], Array],
    loop: Loop = all_steps,
) -> Array:
    """From x at times(0) to times(intervals), on a grid of the caller's."""

    def advance(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        position = Position(times(i), times(i + 1), times(jnp.maximum(i - 1, 0)), i, intervals - i)
        return sampler.step(bridge, *carry, position, noise(i))

    return loop(intervals, advance, (x, x))[0]


def edm_grid(path: Path, i: Any, intervals: Any, rho: float = 0.0, low: float = 1e-3) -> Array:
    """From just below T to `low`, then 0. A `rho` of 0 is the path's own."""
    rho, share = rho or path.rho, i / jnp.maximum(intervals - 1, 1)
    first, last = (path.warp(t) ** (1 / rho) for t in (path.end * (1 - 1e-4), low))
    return jnp.where(i < intervals, path.unwarp(((1 - share) * first + share * last) ** rho), 0)


def dbim_grid(path: Path, i: Any, intervals: Any) -> Array:
    """T, then evenly from just below it to almost 0."""
    share = (intervals - i) / jnp.maximum(intervals - 1, 1)
    return jnp.where(i == 0, path.end, share * path.end * (1 - 1e-3) + (1 - share) * 1e-4)


def sdb(eta: float = 1.0, rho: float = 0.0) -> Sampler:
    """Euler steps of the SDE. The last two are deterministic, so fewer than three give every seed the same image."""
    require(eta >= 0 and rho >= 0, "The sampler's eta and rho must not be negative.")

    def step(bridge: Bridge, x: Array, _: Array, at: Position, noise: Array) -> tuple[Array, Array]:
        denoised = bridge.denoise(x, at.t)
        stochastic = bridge.euler(x, denoised, at.t, at.s, eta, noise)
        return jnp.where(at.left > 2, stochastic, bridge.renoise(x, denoised, at.t, at.s)), denoised

    return Sampler(step, partial(edm_grid, rho=rho))


def exact(eta: float = 1.0, rho: float = 0.0) -> Sampler:
    """The SDE integrated with D frozen. η = 0 is DBIM's deterministic step, and η = 1 is I2SB's sampler (Eq. 92)."""
    require(eta >= 0 and rho >= 0, "The sampler's eta and rho must not be negative.")

    def step(bridge: Bridge, x: Array, _: Array, at: Position, noise: Array) -> tuple[Array, Array]:
        denoised = bridge.denoise(x, at.t)
        return bridge.renoise(x, denoised, at.t, at.s, bridge.level_ratio(at.t, at.s) ** eta, noise), denoised

    return Sampler(step, partial(edm_grid, rho=rho))


def dbim(eta: float = 0.0, order: int = 1) -> Sampler:
    """Leaves T with fresh noise. The second order extrapolates D linearly in −ln σ."""
    require(0 <= eta <= 1 and order in (1, 2), "DBIM takes an eta in [0, 1] and an order of 1 or 2.")
    require(order == 1 or eta == 0, "DBIM's second order is deterministic. Leave out eta.")

    def step(bridge: Bridge, x: Array, previous: Array, at: Position, noise: Array) -> tuple[Array, Array]:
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

    def step(bridge: Bridge, x: Array, _: Array, at: Position, noise: Array) -> tuple[Array, Array]:
        middle = at.t + churn * (at.s - at.t)
        x = bridge.euler(x, bridge.denoise(x, at.t), at.t, middle, 1.0, noise)
        denoised = bridge.denoise(x, middle)
        slope = bridge.drift(x, denoised, middle, 0.0)[0]
        guess = x + slope * (at.s - middle)

        def heun() -> Array:  # the ECSI code takes this slope at the old x
            return x + (slope + bridge.drift(guess, bridge.denoise(guess, at.s), at.s, 0.0)[0]) * (at.s - middle) / 2

        return jax.lax.cond(at.s > 0, heun, lambda: guess), denoised

    return Sampler(step, partial(edm_grid, rho=rho, low=1e-4), calls_per_step=3)


SAMPLERS: dict[str, Callable[..., Sampler]] = {"sdb": sdb, "exact": exact, "dbim": dbim, "ddbm": ddbm}
