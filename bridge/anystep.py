"""The any-step bridge: TiM's loss and samplers, on the bridge's own flow.

Given the source y, u = (x_t − β y) / (α + γ) = (1 − τ) x₀ + τ z with τ = γ / (α + γ). So every bridge is OT-FM from
z to x₀ on another clock. A bridge's start hides z, but u's does not: one call from τ = 1 keeps all the diversity.
Any other transport is the same flow on its own clock and scale, so a bridge can start from a diffusion model.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from bridge.method import Given, Translator
from bridge.paths import PATHS, Path
from common.arrays import Images, Keys, Loop, PerRow, Scalar, per_row, split_rows
from common.choices import Tables, choose, parse
from common.errors import require
from common.networks import table as networks
from common.networks.protocol import Network, Task
from common.storage.workdir import Run
from common.terms import Loss
from tim import conversion, samplers
from tim.derivatives import Transition
from tim.losses import METHOD_TABLES, Method, transition_loss
from tim.outputs import OUTPUTS, as_transition, without_features
from tim.transports import Transport


def to_flow(path: Path, x: Images, t: PerRow, source: Images) -> tuple[Images, PerRow]:
    """u and τ for a point of the path. At T, where x hides z, u is z's mean."""
    now = path.at(t)
    total = now.alpha + now.gamma
    u = (x - per_row(now.beta, x) * source) * per_row(jnp.where(total > 0, 1 / total, 0), x)
    return u, jnp.where(total > 0, now.gamma / total, 1)


def _time_at(transport: Transport, tau: PerRow) -> PerRow:
    """The inverse of `flow_time`, by halving, within the transport's range."""

    def halve(number: int, unit: PerRow) -> PerRow:
        later = unit + 0.5 ** (number + 1)
        return jnp.where(transport.flow_time(transport.clock.time(later))[0] <= tau, later, unit)

    return transport.clock.time(jax.lax.fori_loop(0, 26, halve, jnp.zeros_like(tau)))


class AnyStep:
    """The network is f(u, τ, τ_r, condition)."""

    tables: Tables = {**METHOD_TABLES, "output": OUTPUTS, "sampler": samplers.SAMPLERS}

    def __init__(self, config: ConfigDict):
        self.method, self.path = Method.of(config), choose(PATHS, config.path, "path")
        self.output = choose(OUTPUTS, config.output, "output")
        self.period = self.method.objective.pattern.denominator
        self.default_sampler = self.method.objective.sampler
        self.for_estimates = self.method.transport
        if conversion.gain(config) > 1.01 * conversion.LARGEST_GAIN:  # as from ε, where α is nearly 0
            self.for_estimates = self.for_estimates.below(conversion.LARGEST_GAIN)
        chosen = config.base_noise, *(parse(config[field], field).name for field in ("prediction", "preconditioning"))
        message = "base_noise, prediction and preconditioning are SDB's. Add --config.method=sdb, or leave them out."
        require(chosen == (0, "x0", "paper"), message)

    @staticmethod
    def fitted(run: Run, earlier: Run | None) -> Run:
        return conversion.fitted(run, earlier)

    @staticmethod
    def network(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> Network:
        return networks.build(config.network, task, rngs)

    def flow(self, given: Given, target: Images) -> tuple[object, ...]:
        return self.transition(given), self.method.transport, target, given.condition

    def transition(self, given: Given) -> Transition:
        return without_features(as_transition(given.network, self.method.transport, self.output))

    def loss(self, given: Given, target: Images, keys: Keys, progress: Scalar) -> Loss:
        network = as_transition(given.network, self.method.transport, self.output)
        return transition_loss(self.method, network, target, given.condition, keys, has_extras=True, progress=progress)

    def translator(self, name: str) -> Translator:
        sampler = choose(samplers.SAMPLERS, name, "sampler")

        def translate(given: Given, noise: Images | None, keys: Keys, steps: int, loop: Loop) -> Images:
            start_keys, step_keys = split_rows(keys, 2)
            noise = given.normal(start_keys, given.source.shape[1:]) if noise is None else noise
            f = samplers.conditioned(self.transition(given), given.condition)
            return samplers.sample(sampler, self.method.transport, f, noise, step_keys, steps, loop, given.normal)

        return Translator(sampler.calls, translate, 1, 1 + sampler.remembered, sampler.default_steps)

    def mean(self, given: Given) -> Images:
        """E[x₀ | y]: the estimate of x₀ at the top, where u says nothing of it. The noise is at its own mean."""
        top = jnp.full(len(given.source), self.for_estimates.clock.high, float)
        return self._estimate(given, jnp.zeros_like(given.source), top)

    def denoise(self, given: Given, x: Images, t: PerRow) -> Images:
        """Past the top, u is scaled to the top's noise."""
        u, tau = to_flow(self.path, x, t, given.source)
        own_tau, size = self.for_estimates.flow_time(t := _time_at(self.for_estimates, tau))
        return self._estimate(given, u * per_row(size * jnp.where(own_tau < tau - 1e-4, own_tau / tau, 1), u), t)

    def _estimate(self, given: Given, x_t: Images, t: PerRow) -> Images:
        return self.method.transport.data_and_noise(x_t, self.transition(given)(x_t, t, t, given.condition), t)[0]
