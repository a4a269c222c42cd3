"""Jumps that are learnt from a diffusion model's own ODE paths, with no data (as in CMT, arXiv 2509.24526)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.arrays import Images, Keys, PerRow, per_row, row_mean, split_rows, uniform_rows
from common.choices import Table
from common.data import Batch
from common.errors import require
from common.terms import Loss
from tim import samplers
from tim.derivatives import WithFeatures
from tim.interpolation import cubic
from tim.outputs import Output, as_transition, gains
from tim.transports import Transport, mix

MOST_STEPS = 32  # that the drawn jumps are steps of
SMALL_ERROR = 1e-3  # below which the loss turns from a norm into a square


@dataclasses.dataclass(frozen=True)
class OwnPaths:
    """Each path is `multistep(order=3)` in `calls` calls. It gives every jump of the samplers of `steps` steps,
    and `others` drawn from those of up to 32. Each jump is trained on `passes` times.
    """

    calls: int = 10
    steps: tuple[int, ...] = (1, 2, 4)
    others: int = 1
    passes: int = 2
    guidance: float = 0.0  # 0 is the model's own
    perceptual: float = 1.0  # the weight of LPIPS, for pixels

    def __post_init__(self) -> None:
        counts = isinstance(self.steps, tuple | list) and all(
            type(n) is int and 0 < n <= MOST_STEPS for n in self.steps
        )
        require(counts, f"The steps of paths are a tuple of counts up to {MOST_STEPS}, such as (1, 2, 4).")
        valid = 2 <= self.calls <= 1000 and 0 <= self.others <= MOST_STEPS and self.passes > 0 and self.jumps
        require(valid, f"paths needs 2 to 1,000 calls, up to {MOST_STEPS} others, and a jump and a pass at least.")
        require(min(self.guidance, self.perceptual) >= 0, "The guidance and perceptual of paths must not be negative.")

    @property
    def jumps(self) -> int:
        return sum(self.steps) + self.others

    def intervals(self, keys: Keys) -> tuple[Array, Array]:
        """t and r in unit time, [jumps, B]."""
        counts = np.array([(n, i) for n in self.steps for i in range(n)], int).reshape(-1, 2)
        count, index = (jnp.broadcast_to(x[:, None], (len(x), len(keys))) for x in counts.T)
        count_draw, index_draw = (uniform_rows(x, (self.others,)).T for x in split_rows(keys, 2))
        drawn = jnp.floor(3 * ((MOST_STEPS + 1) / 3) ** count_draw)
        count, index = jnp.concatenate([count, drawn]), jnp.concatenate([index, jnp.floor(index_draw * drawn)])
        return 1 - index / count, 1 - (index + 1) / count

    def examples(self, transport: Transport, f: samplers.Field, noise: Images, keys: Keys) -> dict[str, Array]:
        """x_t, t, r and the f that lands on x_r, each [jumps, B, ...], on the path of `f` from `noise`.

        Sampling starts from pure noise, though a path has some signal by then if the transport's top was lowered.
        So each path is bent to begin at that noise and still end on its image, or samples would lose contrast.
        """
        path, clock = solve(transport, f, noise, keys, self.calls), transport.clock
        top = jnp.full(len(noise), clock.high, float)
        gap = noise - path.at(top) / transport.at(clock.high).sigma

        def example(t: PerRow, r: PerRow) -> dict[str, Array]:
            low = transport.at(clock.low).sigma
            rise = transport.at(clock.high).sigma / (transport.at(clock.high).sigma - low)
            x_t, x_r = (mix(1, path.at(s), rise * (transport.at(s).sigma - low), gap) for s in (t, r))
            a, b = transport.transition(t, r)
            return {"x_t": x_t, "t": t, "r": r, "f": mix(1 / b, x_r, -a / b, x_t)}

        return jax.vmap(example)(*map(clock.shifted_time, self.intervals(keys)))


@dataclasses.dataclass(frozen=True)
class Path:
    """A solution of the ODE, as OT-FM's u [points, B, ...] at falling τ [points], and du/dτ at all but the last."""

    transport: Transport
    tau: Array
    u: Array
    velocity: Array

    def at(self, t: PerRow) -> Images:
        """x_t: a cubic between two points, and a line from the last but one."""
        tau, scale = self.transport.flow_time(t)
        i, rows = (tau[:, None] < self.tau[1:-1]).sum(-1), jnp.arange(len(t))
        start, end = self.u[i, rows], self.u[i + 1, rows]
        length = per_row(self.tau[i + 1] - self.tau[i], start)
        is_last = per_row(i == len(self.velocity) - 1, start)
        first, second = (jnp.where(is_last, end - start, length * self.velocity[j, rows]) for j in (i, i + 1))
        share = (per_row(tau - self.tau[i], start) / length).clip(0, 1)
        return per_row(scale, start) * cubic(start, end, first, second, share)


def solve(transport: Transport, f: samplers.Field, noise: Images, keys: Keys, calls: int) -> Path:
    sampler, kept = samplers.multistep(order=3), {}

    def recorded(count: Any, advance: Callable, state: Any) -> Any:
        last, (points, kept["velocity"], _) = jax.lax.scan(lambda x, i: (advance(i, x),) * 2, state, jnp.arange(count))
        kept["x"] = jnp.concatenate([state[0][None], points])
        return last

    samplers.sample(sampler, transport, f, noise, keys, calls, recorded)
    tau, scale = transport.flow_time(sampler.span(transport).clock.shifted_time(jnp.linspace(1, 0, calls + 1)))
    return Path(transport, tau, kept["x"] / per_row(scale, kept["x"]), kept["velocity"])


def loss(transport: Transport, output: Output, network: WithFeatures, rows: Batch, condition: object) -> Loss:
    """The mean norm of the error in the network's output, so that each jump pulls as hard. `rows` are `examples`."""
    x_t, t, r, target = (rows[name] for name in ("x_t", "t", "r", "f"))
    f, features = as_transition(network, transport, output)(x_t, t, r, condition)
    error, (f_gain, image_gain) = row_mean((f - target) ** 2), gains(transport, output, t)
    estimate, image = (transport.data_and_noise(x_t, value, t)[0] for value in (f, target))
    # An error in ε is σ / α times larger in the estimate. Unscaled, a term would teach little but the first jump.
    fixed = jax.lax.stop_gradient(estimate)
    estimate = fixed + (estimate - fixed) / per_row(jnp.maximum(image_gain, 1), f)
    value = jnp.sqrt(error / f_gain**2 + SMALL_ERROR**2).mean()
    return Loss(value, {"loss": error.mean()}, features, estimate, image, *map(transport.clock.unit, (t, r)))


PATHS = Table[OwnPaths | None]({"none": lambda: None, "own": OwnPaths})
