"""The 3 × 3 convolution under the UNet and the autoencoders.

Accelerators choose their own algorithm. XLA's CPU backend has only the direct one, and none for bfloat16, so there it
is Winograd's F(4 × 4, 3 × 3) in float32 (Lavin and Gray, arXiv 1509.09308): a quarter of the multiplications.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

TILE = 4  # the side of the outputs that one 6 × 6 window gives
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # these round less than the usual 0, ±1, ±2
# Below these, the transforms cost more than they save.
FEWEST_CHANNELS, FEWEST_PIXELS = 32, 512
MOST_VALUES = 2**25  # in x; the windows and their products take several times its memory


def convolve(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """x [B, H, W, C] with kernel [3, 3, C, K], keeping the size."""
    if jax.default_backend() == "cpu":
        dtype = jnp.float32
        if (
            min(kernel.shape[2:]) >= FEWEST_CHANNELS
            and x.size // x.shape[-1] >= FEWEST_PIXELS
            and x.size <= MOST_VALUES
        ):
            return _winograd(x.astype(dtype), kernel.astype(dtype))
    operands, layout = (x.astype(dtype), kernel.astype(dtype)), ("NHWC", "HWIO", "NHWC")
    precision = "highest" if dtype == jnp.float32 else None
    return jax.lax.conv_general_dilated(*operands, (1, 1), "SAME", dimension_numbers=layout, precision=precision)


def _winograd(x: Array, kernel: Array) -> Array:
    batch, height, width, channels = x.shape
    rows, columns = -(-height // TILE), -(-width // TILE)
    x = jnp.pad(x, ((0, 0), (1, TILE * rows - height + 3), (1, TILE * columns - width + 3), (0, 0)))
    # A window is a tile and two lines of the next. Strided slices would do, but their gradients are slow.
    x = x.reshape(batch, rows + 1, TILE, columns + 1, TILE, channels).transpose(2, 4, 0, 1, 3, 5)
    x = jnp.concatenate([x[:, :, :, :-1], x[:2, :, :, 1:]], 0)
    x = jnp.concatenate([x[:, :, :, :, :-1], x[:, :2, :, :, 1:]], 1)

    windows = _transform(np.linalg.inv(_evaluation(6)).T, x).reshape(36, -1, channels)
    products = windows @ _transform(_evaluation(3), kernel).reshape(36, channels, -1)
    y = _transform(_evaluation(TILE).T, products).reshape(TILE, TILE, batch, rows, columns, -1)
    return y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, TILE * rows, TILE * columns, -1)[:, :height, :width]


def _evaluation(terms: int) -> np.ndarray:
    """[6, terms]: a polynomial's coefficients → its values at POINTS and at infinity."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transform(matrix: np.ndarray, x: Array) -> Array:
    """Applies the matrix along both sides of a window, which leads x."""
    both = np.kron(matrix, matrix).astype(np.float32)
    return jnp.matmul(both, x.reshape(both.shape[1], -1))
