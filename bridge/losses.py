"""SDB's denoising loss."""

from jax import Array

from bridge.preconditioning import Denoiser, Network, scalings
from common.arrays import normal_rows, per_row, split_rows, uniform_rows

MARGIN = 1e-4  # γ = 0 at a bridge's ends, where the weight and the score are unbounded


def denoising_loss(
    denoiser: Denoiser, network: Network, target: Array, anchor: Array, keys: Array
) -> tuple[Array, dict[str, Array]]:
    """|D − x₀|² / c_out², or the score's squared error, at uniform times. `keys` has one for each row."""
    path = denoiser.path
    time_keys, noise_keys = split_rows(keys, 2)
    t = MARGIN + uniform_rows(time_keys) * (path.end * (1 - MARGIN) - MARGIN)
    noise = normal_rows(noise_keys, target.shape[1:])
    x = path.at(t).mix(target, anchor, noise)

    output = denoiser.output(network, x, t)
    error = denoiser.from_output(output, x, t, anchor) - target
    if denoiser.predicts_score:
        residual = output + noise / per_row(path.at(t).gamma, x)  # the score is (α x₀ + β y − x) / γ² = −z / γ
    else:
        residual = error / per_row(scalings(path, denoiser.statistics, t).c_out, x)
    value = (residual**2).mean()
    return value, {"loss": (error**2).mean(), "weighted_loss": value}
