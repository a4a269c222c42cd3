"""The denoiser D around a raw network F, and what F is trained to output (Eq. 93-94)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

from bridge.paths import Path
from common.arrays import Images, PerRow, per_row
from common.choices import Table
from common.errors import require

Network = Callable[[Images, PerRow], Images]  # F(input, c_noise), with the clean source already given


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The second moments of the target x₀ and the source y, over all pixels."""

    target_std: float = 0.5  # σ₀
    source_std: float = 0.5  # σ_T
    covariance: float = 0.125  # σ_0T
    time_scale: float = 0.25  # c_noise = time_scale · ln t

    def __post_init__(self) -> None:
        valid = self.target_std > 0 and abs(self.covariance) <= self.target_std * self.source_std
        require(valid, "preconditioning needs target_std > 0 and |covariance| ≤ target_std × source_std.")

    def with_base_noise(self, b: float) -> "Statistics":
        """Variances add. The authors' code adds b to σ_T."""
        return dataclasses.replace(self, source_std=(self.source_std**2 + b**2) ** 0.5)


PRECONDITIONINGS = Table[Statistics](
    {
        "paper": Statistics,
        "ddbm": partial(Statistics, covariance=0.0, time_scale=250.0),
        "estimated": Statistics,  # training fills in its arguments from the data
    }
)


class Scalings(NamedTuple):
    c_in: PerRow
    c_skip: PerRow
    c_out: PerRow
    c_noise: PerRow


def scalings(path: Path, statistics: Statistics, t: PerRow) -> Scalings:
    """The factors that give F an input and a target of unit variance.

        c_in   = 1 / √(α² σ₀² + β² σ_T² + 2 α β σ_0T + γ²)
        c_skip = (α σ₀² + β σ_0T) c_in²
        c_out  = √(β² (σ₀² σ_T² − σ_0T²) + γ² σ₀²) c_in

    At t = 0, x_t is the target itself, so D passes it through:

    >>> from bridge.paths import linear
    >>> c = scalings(linear(), Statistics(), jnp.zeros(1))
    >>> c.c_in.item(), c.c_skip.item(), c.c_out.item()
    (2.0, 1.0, 0.0)
    """
    alpha, beta, gamma = path.at(t)
    target, source, covariance = statistics.target_std**2, statistics.source_std**2, statistics.covariance
    c_in = (alpha**2 * target + beta**2 * source + 2 * alpha * beta * covariance + gamma**2) ** -0.5
    c_skip = (alpha * target + beta * covariance) * c_in**2
    c_out = c_in * jnp.sqrt(beta**2 * (target * source - covariance**2) + gamma**2 * target)  # Eq. 94 misplaces c_in
    return Scalings(c_in, c_skip, c_out, statistics.time_scale * jnp.log(jnp.maximum(t, 1e-20)))


@dataclasses.dataclass(frozen=True)
class Denoiser:
    """D(x, t) = c_skip x + c_out F(c_in x, c_noise), or (x − β y + γ² F) / α if F predicts the score."""

    path: Path
    statistics: Statistics
    predicts_score: bool = False  # the paper's ablation (Fig. 7)

    def output(self, network: Network, x: Images, t: PerRow) -> Images:
        """F(c_in x, c_noise)."""
        c = scalings(self.path, self.statistics, t)
        return network(per_row(c.c_in, x) * x, c.c_noise)

    def from_output(self, output: Images, x: Images, t: PerRow, anchor: Images) -> Images:
        """The estimate of x₀. `anchor` is the y of x_t: the source, with its base noise."""
        if self.predicts_score:
            alpha, beta, gamma = (per_row(value, x) for value in self.path.at(t))
            return (gamma**2 * output + x - beta * anchor) / jnp.maximum(alpha, 1e-5)  # α(T) = 0
        c = scalings(self.path, self.statistics, t)
        return per_row(c.c_skip, x) * x + per_row(c.c_out, x) * output

    def __call__(self, network: Network, x: Images, t: PerRow, anchor: Images) -> Images:
        return self.from_output(self.output(network, x, t), x, t, anchor)
