"""The 3 × 3 convolution on CPUs, where XLA has only the direct algorithm.

This is Winograd's F(4 × 4, 3 × 3) in float32 (Lavin and Gray, arXiv 1509.09308): a quarter of the multiplications.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.networks.backend.compiler import materialised

TILE = 4  # the side of the outputs that one 6 × 6 window gives
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # these round less than the usual 0, ±1, ±2
# Below these, the transforms cost more than they save.
FEWEST_CHANNELS, FEWEST_PIXELS = 32, 512
MOST_VALUES = 2**25  # in x; the windows and their products take several times its memory


def pays(x: Array, kernel: Array) -> bool:
    large = min(kernel.shape[2:]) >= FEWEST_CHANNELS and x.size // x.shape[-1] >= FEWEST_PIXELS
    return large and x.size <= MOST_VALUES


@jax.jit
def convolve(x: Array, kernel: Array) -> Array:
    batch, height, width, channels = x.shape
    rows, columns = -(-height // TILE), -(-width // TILE)
    x = jnp.pad(materialised(x), ((0, 0), (1, TILE * rows - height + 3), (1, TILE * columns - width + 3), (0, 0)))
    x = materialised(x).reshape(batch, rows + 1, TILE, columns + 1, TILE, channels)

    for axis in 1, 3:  # down the image and then across it; each adds a leading axis of 6
        lines = jnp.unstack(x, axis=axis + 1)
        # A window is a tile and two lines of the next. Strided slices would do, but their gradients are slow.
        window = [jax.lax.slice_in_dim(line, 0, -1, axis=axis) for line in lines]
        window += [jax.lax.slice_in_dim(line, 1, None, axis=axis) for line in lines[:2]]
        x = _combine(np.linalg.inv(_evaluation(6)).T, window)
    for axis in 0, 1:
        kernel = _combine(_evaluation(3), jnp.unstack(kernel, axis=axis))
    y = x.reshape(36, -1, channels) @ kernel.reshape(36, channels, -1)

    y = _combine(_evaluation(TILE).T, jnp.unstack(y.reshape(6, 6, batch, rows, columns, -1)), axis=4)
    y = _combine(_evaluation(TILE).T, jnp.unstack(y.reshape(6, batch, rows, TILE * columns, -1)), axis=2)
    return y.reshape(batch, TILE * rows, TILE * columns, -1)[:, :height, :width]


def _evaluation(terms: int) -> np.ndarray:
    """[6, terms]: a polynomial's coefficients → its values at POINTS and at infinity."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int = 0) -> Array:
    """matrix @ parts, stacked along `axis`. As sums, it skips the matrix's zeros and needs no transposes."""
    terms = ([np.float32(w) * part for w, part in zip(row, parts, strict=True) if abs(w) > 1e-9] for row in matrix)
    return materialised(jnp.stack([sum(rest, first) for first, *rest in terms], axis))
