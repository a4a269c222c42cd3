"""The any-step bridge: TiM's loss and samplers, on the bridge's own flow.

Given the source y, u = (x_t − β y) / (α + γ) = (1 − τ) x₀ + τ z with τ = γ / (α + γ). So every bridge is OT-FM from
z to x₀ on another clock. A bridge's start hides z, but u's does not: one call from τ = 1 keeps all the diversity.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from bridge.paths import PATHS, Path
from common.arrays import Loop, normal_rows, per_row, split_rows
from common.choices import choose, parse
from common.errors import require
from common.networks.dit import DITS, DiT
from tim import samplers
from tim.derivatives import Network
from tim.losses import Method, transition_loss
from tim.outputs import OUTPUTS, as_transition

__all__ = ["DITS", "AnyStep", "DiT", "Method", "to_flow"]  # either kind of bridge may use TiM's network


def to_flow(path: Path, x: Array, t: Array, source: Array) -> tuple[Array, Array]:
    """u and τ for a point of the path. At T, where x hides z, u is z's mean."""
    now = path.at(t)
    total = now.alpha + now.gamma
    u = (x - per_row(now.beta, x) * source) * per_row(jnp.where(total > 0, 1 / total, 0), x)
    return u, jnp.where(total > 0, now.gamma / total, 1)


class AnyStep:
    """The network is f(u, τ, τ_r, condition)."""

    def __init__(self, config: ConfigDict):
        self.method, self.path = Method.of(config), choose(PATHS, config.path, "path")
        self.output = choose(OUTPUTS, config.output, "output")
        self.period = self.method.objective.pattern.denominator
        self.default_sampler = self.method.objective.sampler
        require(parse(config.transport, "transport").name == "ot_fm", "The any-step bridge's transport must be ot_fm.")
        for field, unused in ("base_noise", 0), ("prediction", "x0"), ("preconditioning", "paper"):
            require(config[field] == unused, f"{field} belongs to SDB. Add --config.method=sdb, or leave it out.")

    def transition(self, network: Network) -> Network:
        return as_transition(network, self.method.transport, self.output)

    def loss(
        self, network: Network, target: Array, source: Array, condition: Any, keys: Array, progress: Array
    ) -> tuple[Array, Any]:
        return transition_loss(self.method, self.transition(network), target, condition, keys, progress=progress)[:2]

    def sampler(self, name: str) -> samplers.Sampler:
        return choose(samplers.SAMPLERS, name, "sampler")

    def translate(
        self, sampler: Any, network: Network, source: Array, condition: Any, keys: Array, steps: Any, loop: Loop
    ) -> Array:
        start_keys, step_keys = split_rows(keys, 2)
        f, noise = samplers.conditioned(self.transition(network), condition), normal_rows(start_keys, source.shape[1:])
        return samplers.sample(sampler, self.method.transport, f, noise, step_keys, steps, loop)

    def denoise(self, network: Network, x: Array, t: Array, source: Array, condition: Any) -> Array:
        u, tau = to_flow(self.path, x, t, source)
        return self.method.transport.ends(u, self.transition(network)(u, tau, tau, condition), tau)[0]
