"""Sampling (Algorithm 2): a rule for one step t → r, and a loop whose length need not be known when it compiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from common.arrays import Images, Keys, Loop, Normal, Scalar, all_steps, fold_rows, normal_rows
from common.choices import Table
from common.errors import require
from tim.clocks import Clock
from tim.derivatives import Transition
from tim.objectives import segment_start
from tim.transports import Transport

Count = Scalar | int  # which may be traced
Interval = tuple[float, float]  # of unit time
Field = Callable[[Images, Scalar, Scalar], Images]  # the network with its condition given: f(x, t, r)
Step = Callable[[Transport, Field, Any, Scalar, Scalar, Images], Any]  # (transport, f, x_t, t, r, noise) → x_r
Grid = Callable[[Clock, Count, Count], tuple[Scalar, Scalar]]  # (clock, i, steps) → step i's t and r


def _even(clock: Clock, i: Count, steps: Count) -> tuple[Scalar, Scalar]:
    t, r = (clock.shifted_time(jnp.asarray((steps - j) / steps)) for j in (i, i + 1))
    return t, r


class Sampler(NamedTuple):
    """A rule for one step, and the grid that suits it."""

    step: Step
    period: int = 1  # the step count must be a multiple of this
    shift: float = 1.0  # below 1, the grid is finer near the data
    grid: Grid = _even
    span: Callable[[Transport], Transport] = lambda transport: transport  # on the clock that it runs down
    remembered: int = 0  # arrays like x, at first zeros; with any, its step takes and gives the tuple (x, *those)
    default_steps: int = 4
    plain_start: bool = False  # on a discrete schedule it starts from the noise itself, as diffusers does

    def state[Tree](self, x: Tree) -> Tree | tuple[Tree, ...]:
        """The shapes that its loop carries, from those of x."""
        return (x,) * (1 + self.remembered) if self.remembered else x

    def calls(self, steps: int) -> int:
        """The network calls made when `steps` are asked for: a multiple of the period, and at least one period."""
        return max(steps // self.period, 1) * self.period


def sample(
    sampler: Sampler,
    transport: Transport,
    f: Field,
    noise: Images,
    keys: Keys,
    steps: Count,
    loop: Loop = all_steps,
    normal: Normal = normal_rows,
) -> Images:
    """Data from standard normal `noise` [B, ...] in `steps` calls, at times that are even in shifted unit time.

    It starts from σ_high · noise. The stochastic samplers draw `normal` from `keys`. Here all the data is at 3:

    >>> from tim.transports import on_unit_clock
    >>> ot_fm, keys = on_unit_clock(lambda t: (1 - t, t, -1, 1)), jax.random.split(jax.random.key(0), 2)
    >>> sample(deterministic(), ot_fm, lambda x, t, r: (x - 3) / t, jnp.array([[1.0], [-1.0]]), keys, 2).tolist()
    [[3.0], [3.0]]
    """
    transport = sampler.span(transport)
    clock = transport.with_shift(transport.clock.shift * sampler.shift).clock

    def advance[Tree](i: Array, state: Tree) -> Tree:
        t, r = sampler.grid(clock, i, steps)
        return sampler.step(transport, f, state, t, r, normal(fold_rows(keys, i), noise.shape[1:]))

    start = noise if sampler.plain_start and clock.ticks else transport.at(clock.high).sigma * noise
    memory = [jnp.zeros_like(start)] * sampler.remembered
    x = loop(steps, advance, (start, *memory))[0] if memory else loop(steps, advance, start)
    return x / transport.at(clock.low).alpha  # EDM's x_t is scaled even at the low end


def conditioned(network: Transition, condition: object) -> Field:
    """f(x, t, r) = network(x, t, r, condition), with t and r repeated for each row."""
    return lambda x, t, r: network(x, jnp.full(len(x), t), jnp.full(len(x), r), condition)


def guided[Tree](
    network: Transition, clock: Clock, condition: Tree, null: Tree, scale: ArrayLike, interval: Interval = (0, 1)
) -> Field:
    """Classifier-free guidance: w f(condition) + (1 − w) f(null).

    w is `scale` where t, in unit time, is inside `interval` or at its ends, and 1 elsewhere.
    """

    def f(x: Images, t: Scalar, r: Scalar) -> Images:
        unit = clock.whole.unit(t)
        inside = (unit >= interval[0] - 1e-6) & (unit <= interval[1] + 1e-6)
        weight = jnp.where(inside, scale, 1.0)

        def add(i: Array, total: Array) -> Array:
            given = jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), condition, null)
            return total + jnp.where(i == 0, weight, 1 - weight) * conditioned(network, given)(x, t, r)

        # One compiled network serves every scale, and the second pass runs only where it counts.
        return jax.lax.fori_loop(0, jnp.where(weight == 1, 1, 2), add, jnp.zeros_like(x))

    return f


def _jump_and_diffuse(transport: Transport, f: Field, x: Array, t: Array, s: Array, r: Array, noise: Array) -> Array:
    """Jumps to s ≤ r, then follows the forward process back up to r, which keeps the marginal exactly."""
    low, high = transport.at(s), transport.at(r)
    k = (high.alpha - transport.leak * high.sigma) / (low.alpha - transport.leak * low.sigma)
    spread = jnp.sqrt(jnp.maximum(high.sigma**2 - (k * low.sigma) ** 2, 0))
    return k * transport.jump(x, f(x, t, s), t, s) + jnp.where(s < r, spread, 0) * noise


def deterministic() -> Sampler:
    """x_r = A x_t + B f(x_t, t, r)."""
    return Sampler(lambda transport, f, x, t, r, noise: transport.jump(x, f(x, t, r), t, r))


def euler() -> Sampler:
    """x_r = A x_t + B f(x_t, t, t). It asks only for r = t, as a diffusion model's sampler does."""
    return Sampler(lambda transport, f, x, t, r, noise: transport.jump(x, f(x, t, t), t, r))


def ddim() -> Sampler:
    """`euler` over the transport's whole range. On a discrete schedule it takes diffusers' "trailing" steps."""

    def grid(clock: Clock, i: Count, steps: Count) -> tuple[Scalar, Scalar]:
        if not (ticks := clock.ticks):
            return _even(clock, i, steps)
        # Each step has the same whole length, so it may land one tick short of the next one's start.
        tick = jnp.round((steps - i) * ticks / steps)
        rounded = tick / ticks, jnp.maximum(tick - ticks // steps, 0) / ticks
        return jax.tree.map(lambda a, b: jnp.where(steps <= ticks, a, b), rounded, _even(clock, i, steps))

    whole = euler()._replace(span=lambda x: Transport(x.formula, x.clock.whole))
    return whole._replace(grid=grid, default_steps=20, plain_start=True)


def multistep(order: int = 2, top_noise: float = 80.0) -> Sampler:
    """Second or third order at one call a step, from r = t predictions alone. ln(σ / α) falls evenly from `top_noise`.

    Any transport is OT-FM for u = x_t / (α + σ) on the clock τ = σ / (α + σ), where v = du/dτ = ε − x. This is the
    Adams-Bashforth rule there: a step's slope is v + ∇v / 2 + 5 ∇²v / 12, where ∇ is the change since the last call.
    """
    require(order in (2, 3), f"The order of multistep is 2 or 3, not {order}. The first order is ddim.")

    def step(transport: Transport, f: Field, state: tuple, t: Scalar, r: Scalar, noise: Images) -> tuple:
        x_t, earlier, *earlier_changes = state
        data, implied_noise = transport.data_and_noise(x_t, f(x_t, t, t), t)
        velocity = implied_noise - data
        change = jnp.where(t < transport.clock.high, velocity - earlier, 0)
        correction = change / 2 + sum(jnp.where(x == 0, 0, 5 / 12 * (change - x)) for x in earlier_changes)
        slope = velocity + jnp.where(r > transport.clock.low, correction, 0)  # the last step ends on the estimate
        (now, now_scale), (then, then_scale) = transport.flow_time(t), transport.flow_time(r)
        return (then_scale * (x_t / now_scale + (then - now) * slope), velocity, change)[:order]

    return Sampler(step, span=lambda x: x.below(top_noise, root=math.inf), remembered=order - 1, default_steps=20)


def stochastic(rho: float = 0.2) -> Sampler:
    """Jumps past r to s = (1 − ρ) r, and diffuses forward: x_r = k x_s + √(σ_r² − k² σ_s²) n, for k = α_r / α_s."""
    require(0 <= rho <= 1, f"The sampler's rho must be in [0, 1], not {rho}.")

    def step(transport: Transport, f: Field, x: Images, t: Scalar, r: Scalar, noise: Images) -> Images:
        return _jump_and_diffuse(transport, f, x, t, jnp.maximum((1 - rho) * r, transport.clock.low), r, noise)

    return Sampler(step)


def overshoot(reach: float = 3.0, shift: float = 0.6, noise_scale: float = 1.045) -> Sampler:
    """Jumps past r by `reach` steps' length and diffuses back, so that more steps do not add more noise in all.

    A learnt denoiser removes a little detail with the noise. A `noise_scale` above 1 puts it back, as EDM's S_noise.
    """
    require(min(reach, noise_scale) >= 0 and shift > 0, "The sampler needs reach ≥ 0, noise_scale ≥ 0 and shift > 0.")

    def step(transport: Transport, f: Field, x: Images, t: Scalar, r: Scalar, noise: Images) -> Images:
        clock = transport.clock
        s = clock.time(clock.unit(r) - reach * (clock.unit(t) - clock.unit(r)))
        return _jump_and_diffuse(transport, f, x, t, jnp.minimum(s, r), r, noise_scale * noise)

    return Sampler(step, shift=shift)


def phased(segments: int = 1) -> Sampler:
    """Jumps to the start of t's segment and diffuses forward to r. One segment is a consistency model's sampler."""
    require(segments > 0, f"The sampler's segments must be positive, not {segments}.")

    def step(transport: Transport, f: Field, x: Images, t: Scalar, r: Scalar, noise: Images) -> Images:
        start = segment_start(transport.clock, (t + r) / 2, segments)  # t itself may sit on a boundary
        return _jump_and_diffuse(transport, f, x, t, jnp.minimum(start, r), r, noise)

    return Sampler(step, segments)


def sde(rho: float = 0.2) -> Sampler:
    """Algorithm 2, with the noise of Eq. 28. It is first order: few steps come out too wide.

    x_r = A x_t + B f − h ε̂ + √(2 h σ) n, where h = ρ (α σ' − α' σ) (t − r) and ε̂ is the noise that f implies.
    """
    require(rho >= 0, f"The sampler's rho must not be negative, as {rho} is.")

    def step(transport: Transport, f: Field, x: Images, t: Scalar, r: Scalar, noise: Images) -> Images:
        now, rate, output = transport.at(t), transport.rates(t), f(x, t, r)
        data, implied_noise = transport.data_and_noise(x, output, t)
        predicted_noise = implied_noise + transport.leak * data
        strength = rho * (now.alpha * rate.sigma - rate.alpha * now.sigma) * (t - r)
        # As in the authors' code, the first and the last step are deterministic.
        strength = jnp.where((t < transport.clock.high) & (r > transport.clock.low), strength, 0)
        return transport.jump(x, output, t, r) - strength * predicted_noise + jnp.sqrt(2 * strength * now.sigma) * noise

    return Sampler(step)


SAMPLERS = Table[Sampler](
    {
        "deterministic": deterministic,
        "stochastic": stochastic,
        "overshoot": overshoot,
        "sde": sde,
        "euler": euler,
        "ddim": ddim,
        "multistep": multistep,
        "phased": phased,
    }
)
