"""SDB's denoising loss."""

from collections.abc import Callable

from bridge.preconditioning import Denoiser, Network, scalings
from common.arrays import Images, Keys, Scalar, normal_rows, per_row, split_rows, uniform_rows
from common.terms import Loss

MARGIN = 1e-4  # γ = 0 at a bridge's ends, where the weight and the score are unbounded


def denoising_loss(
    denoiser: Denoiser, network: Network, target: Images, anchor: Images, keys: Keys
) -> tuple[Scalar, dict[str, Scalar]]:
    """|D(x_t, t) − x₀|² / c_out², or the score's squared error, with x_t = α x₀ + β y + γ z at uniform times.

    x₀ is `target` and y is `anchor`. `network` is F(input, c_noise [B]). Returns the mean, and metrics.

    >>> import jax
    >>> from bridge.paths import linear
    >>> from bridge.preconditioning import Statistics
    >>> x, keys = jax.numpy.zeros((4, 8, 8, 1)), jax.random.split(jax.random.key(0), 4)
    >>> denoising_loss(Denoiser(linear(), Statistics()), lambda x, c_noise: 0 * x, x, x + 1, keys)[0].shape
    ()
    """
    return denoising_term(denoiser, lambda *inputs: (network(*inputs), None), target, anchor, keys)[:2]


def denoising_term(denoiser: Denoiser, network: Callable, target: Images, anchor: Images, keys: Keys) -> Loss:
    """The same for a network that also returns its features, with all that other terms need."""
    path = denoiser.path
    time_keys, noise_keys = split_rows(keys, 2)
    t = MARGIN + uniform_rows(time_keys) * (path.end * (1 - MARGIN) - MARGIN)
    noise = normal_rows(noise_keys, target.shape[1:])
    x = path.at(t).mix(target, anchor, noise)

    output, extras = denoiser.output(network, x, t)
    estimate = denoiser.from_output(output, x, t, anchor)
    if denoiser.predicts_score:
        residual = output + noise / per_row(path.at(t).gamma, x)  # the score is (α x₀ + β y − x) / γ² = −z / γ
    else:
        residual = (estimate - target) / per_row(scalings(path, denoiser.statistics, t).c_out, x)
    value = (residual**2).mean()
    metrics = {"loss": ((estimate - target) ** 2).mean(), "weighted_loss": value}
    return Loss(value, metrics, extras, estimate, target, t / path.end, t / path.end)
