"""The metrics, on features [N, D] or images [N, H, W, C], as the ADM suite defines those that it has."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.arrays import Images, PerRow, padded_indices

NEIGHBOURS = 3
BLOCK_PAIRS = 2**23  # pairs of points in memory at a time


class Moments:
    """A running mean [D] and unbiased covariance [D, D] of batches of features [N, D], in float64."""

    def __init__(self, width: int):
        self.count, self.mean, self._scatter = 0, np.zeros(width), np.zeros((width, width))

    def add(self, features: np.ndarray) -> None:
        mean = features.mean(0, dtype=np.float64)
        centred, shift, share = features - mean, mean - self.mean, len(features) / (self.count + len(features))
        self._scatter += centred.T @ centred + np.outer(shift, shift * self.count * share)
        self.mean += shift * share
        self.count += len(features)

    @property
    def covariance(self) -> np.ndarray:
        return self._scatter / (self.count - 1)


def covariance_root(covariance: np.ndarray) -> np.ndarray:
    """R [D, D] with R Rᵀ = covariance, which may be singular."""
    values, vectors = np.linalg.eigh(covariance.astype(np.float64))
    return vectors * np.sqrt(values.clip(0))


def frechet(samples: Moments, mean: np.ndarray, root: np.ndarray) -> float:
    """‖μ − μ'‖² + tr(Σ + Σ' − 2 √(Σ Σ')), for μ' = `mean` [D] and Σ' = R Rᵀ with R = `root` [D, D].

    The symmetric Rᵀ Σ R has the eigenvalues of Σ Σ'. Here the means are 3 apart, and the spreads 1:

    >>> samples = Moments(1)
    >>> samples.add(np.array([[-1.0], [0.0], [1.0]]))
    >>> frechet(samples, np.array([3.0]), covariance_root(np.array([[4.0]])))
    10.0
    """
    covariance = samples.covariance
    overlap = np.sqrt(np.linalg.eigvalsh(root.T @ covariance @ root).clip(0)).sum()
    return max(0.0, float(((samples.mean - mean) ** 2).sum() + covariance.trace() + (root**2).sum() - 2 * overlap))


def inception_score(logits: np.ndarray, split_size: int = 5000) -> float:
    """exp E KL(p(y|x) ‖ p(y)) from logits [N, classes], averaged over consecutive splits.

    >>> round(inception_score(100 * np.eye(3)), 6)  # three images, each surely of its own class
    3.0
    """
    from scipy.special import rel_entr, softmax

    splits = np.split(logits, range(split_size, len(logits), split_size))
    probabilities = (softmax(split.astype(np.float64), axis=1) for split in splits)
    return float(np.mean([np.exp(rel_entr(p, p.mean(0)).sum(1).mean()) for p in probabilities]))


class Cloud(NamedTuple):
    """Features, and what KID, precision and recall need of them that does not depend on the other set."""

    points: np.ndarray
    radii: np.ndarray  # squared distance to the third nearest neighbour
    kernel_mean: np.ndarray  # KID's kernel, over distinct pairs


def cloud(points: np.ndarray) -> Cloud:
    """Of features [N, D], with N ≥ 4."""
    count, width = points.shape
    on_device, radii = jnp.asarray(points), []
    total = -((np.einsum("nd,nd->n", points, points, dtype=np.float64) / width + 1) ** 3).sum()
    for rows, own in _blocks(count, count):
        block_radii, kernel_sums = jax.device_get(_within(points[rows], on_device))
        radii.append(block_radii[:own])
        total += kernel_sums[:own].sum(dtype=np.float64)
    return Cloud(points, np.concatenate(radii), total / (count * (count - 1)))


def kid_precision_recall(samples: Cloud, reference: Cloud) -> dict[str, float]:
    """KID (Bińkowski et al. 2018) over all pairs, and precision and recall (Kynkäänniemi et al. 2019), in one pass.

    KID = E k(x, x') + E k(y, y') − 2 E k(x, y), with k(x, y) = (x · y / D + 1)³. Precision is the share of samples
    inside some reference point's ball, which reaches its third nearest neighbour. Recall swaps the two sets.

    >>> points = np.arange(4, dtype=np.float32)[:, None]
    >>> scores = kid_precision_recall(cloud(points + 5), cloud(points))
    >>> scores["precision"], scores["recall"]
    (0.5, 0.5)
    """
    count, reference_count = len(samples.points), len(reference.points)
    on_device = jax.device_put((reference.points, reference.radii))
    total, precise, recalled = 0.0, 0, np.zeros(reference_count, bool)
    for rows, own in _blocks(count, reference_count):
        inside, covered, kernel_sums = jax.device_get(_between(samples.points[rows], samples.radii[rows], *on_device))
        total += kernel_sums[:own].sum(dtype=np.float64)
        precise += inside[:own].sum()
        recalled |= covered
    kid = samples.kernel_mean + reference.kernel_mean - 2 * total / (count * reference_count)
    return {"kid": float(kid), "precision": float(precise / count), "recall": float(recalled.mean())}


def _blocks(rows: int, columns: int) -> Iterator[tuple[np.ndarray, int]]:
    """Indices of rows in blocks of one size, and how many of each block are not padding."""
    size = min(rows, max(1, BLOCK_PAIRS // columns))
    for start in range(0, rows, size):
        own = min(size, rows - start)
        yield start + padded_indices(own, size), own


def _pairs(x: Array, y: Array) -> tuple[Array, Array]:
    """Squared distances [N, M], and the row sums [N] of KID's cubic kernel."""
    dots = jnp.einsum("nd,md->nm", x, y, precision="highest")
    distances = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * dots
    return distances.clip(0), ((dots / x.shape[1] + 1) ** 3).sum(1)


@jax.jit
def _within(rows: Array, points: Array) -> tuple[Array, Array]:
    distances, kernel_sums = _pairs(rows, points)
    nearest, _ = jax.lax.top_k(-distances, NEIGHBOURS + 1)  # the first is the point itself
    return -nearest.min(1), kernel_sums  # a slice in place of `min` makes XLA sort whole rows


@jax.jit
def _between(x: Array, x_radii: Array, y: Array, y_radii: Array) -> tuple[Array, Array, Array]:
    distances, kernel_sums = _pairs(x, y)
    return (distances <= y_radii).any(1), (distances <= x_radii[:, None]).any(0), kernel_sums


def afd(features: np.ndarray, source_ids: np.ndarray) -> float | None:
    """SDB's diversity: the mean distance between images of one source, averaged over sources that have several.

    >>> afd(np.array([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]]), source_ids=np.array([0, 0, 1]))  # [N, D] and [N]
    5.0
    """
    from scipy.spatial.distance import pdist

    order = np.argsort(source_ids, kind="stable")
    _, starts = np.unique(source_ids[order], return_index=True)
    spreads = [pdist(features[rows]).mean() for rows in np.split(order, starts[1:]) if len(rows) > 1]
    return float(np.mean(spreads)) if spreads else None


@jax.jit
def mse(x: Images, y: Images) -> PerRow:
    """The mean of (x − y)², for each pair of images in [−1, 1]."""
    return ((x - y) ** 2).mean((1, 2, 3))


def psnr(mean_squared_error: float) -> float | None:
    """10 log₁₀(4 / MSE) decibels, for pixels in [−1, 1]. None for equal images, as JSON has no infinity.

    >>> psnr(0.04)
    20.0
    """
    return float(10 * np.log10(4 / mean_squared_error)) if mean_squared_error else None


@jax.jit
def ssim(x: Images, y: Images) -> PerRow:
    """Wang et al. 2004, for each pair of images in [−1, 1]."""
    return ssim_map(x, y, ssim_radius(*x.shape[1:3])).mean((1, 2, 3))


def ssim_radius(height: int, width: int) -> int:
    """The 11 px Gaussian window shrinks to fit small images."""
    return min(5, (min(height, width) - 1) // 2)


@functools.partial(jax.jit, static_argnames="radius")
def ssim_map(x: Images, y: Images, radius: int) -> Array:
    """For each whole window, [N, C, H − 2 radius, W − 2 radius].

    It is (2 μ_x μ_y + c₁) (2 σ_xy + c₂) / ((μ_x² + μ_y² + c₁) (σ_x² + σ_y² + c₂)), on pixels
    scaled to [0, 1], with c₁ = 0.01² and c₂ = 0.03².
    """
    window = np.exp(-0.5 * (np.linspace(-1, 1, 2 * radius + 1) / 0.3) ** 2)  # σ = 1.5 at radius 5
    down, across = (
        sum(weight * np.eye(size - 2 * radius, size, offset) for offset, weight in enumerate(window / window.sum()))
        for size in x.shape[1:3]
    )
    x, y = (x + 1) / 2, (y + 1) / 2
    products = jnp.stack([x, y, x * x + y * y, x * y])
    mean_x, mean_y, squares, xy = jnp.einsum("ih,jw,snhwc->sncij", down, across, products, precision="highest")
    cross, power = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * cross + 0.01**2) / (power + 0.01**2)
    structure = (2 * (xy - cross) + 0.03**2) / (squares - power + 0.03**2)
    return luminance * structure
