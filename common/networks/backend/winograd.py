"""The 3 × 3 convolution on CPUs, where XLA has only the direct algorithm.

This is Winograd's F(4 × 4, 3 × 3) in float32 (Lavin and Gray, arXiv 1509.09308): a quarter of the multiplications.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from common.networks.backend.compiler import materialised

TILE = 4  # the side of the outputs that one 6 × 6 window gives
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # these round less than the usual 0, ±1, ±2
# A window of repeated pixels, a b b c c d, has nothing at −1. That leaves 25 products of the 36.
DOUBLED_POINTS = (-1, 0, 1, 1 / 2, -1 / 2)
# Below these, the transforms cost more than they save.
FEWEST_CHANNELS, FEWEST_PIXELS = 32, 512
MOST_VALUES = 2**25  # in x; the windows and their products take several times its memory
PART_VALUES, PART_TILES = 2**20, 128  # in a part of a batch; with fewer tiles, reading the kernel would take over


def pays(x: Array, kernel: Array, repeats: int = 1) -> bool:
    values = repeats**2 * x.size
    return min(kernel.shape[2:]) >= FEWEST_CHANNELS and FEWEST_PIXELS * x.shape[-1] <= values <= MOST_VALUES


@functools.partial(jax.jit, static_argnums=2)
def convolve(x: Array, kernel: Array, repeats: int = 1) -> Array:
    """With `repeats` of 2, as if each pixel of x were 2 × 2."""
    for axis in 0, 1:
        kernel = _combine(_transforms(repeats)[1], jnp.unstack(kernel, axis=axis))
    return _in_parts(x, kernel, repeats)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _in_parts(x: Array, kernel: Array, repeats: int) -> Array:
    """A few images at a time, so that their windows stay in the cache. Derivatives keep those, so take all at once."""
    count = math.gcd(len(x), 2 ** max(0, round(math.log2(PART_VALUES * len(x) / x.size))))
    tiles = count * math.prod(x.shape[1:3]) * repeats**2 / TILE**2
    if len(x) < 4 * count or tiles < PART_TILES or jax.device_count() > 1:  # which may each hold some of the images
        return _tiled(x, kernel, repeats)
    x = materialised(x)
    parts = x.reshape(-1, count, *x.shape[1:])
    sides = repeats * x.shape[1], repeats * x.shape[2], kernel.shape[-1]

    def fill(i: Array, y: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(y, _tiled(parts[i], kernel, repeats), i, 0)

    # Made from x. Zeros, as `lax.map` starts from, would be allocated for all layers at the program's start.
    y = jnp.broadcast_to(x[0, 0, 0, 0], (*parts.shape[:2], *sides))
    return jax.lax.fori_loop(0, len(parts), fill, y).reshape(len(x), *sides)


@functools.partial(_in_parts.defjvp, symbolic_zeros=True)
def _all_at_once(repeats: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A tangent of zeros, as the kernel's is in TiM's JVP, gets no product."""
    operands = dict(zip(("x", "kernel"), primals, strict=True))
    moving = {name: x for name, x in zip(operands, tangents, strict=True) if not isinstance(x, SymbolicZero)}
    at = {name: operands[name] for name in moving}
    return jax.jvp(lambda moved: _tiled(**operands | moved, repeats=repeats), (at,), (moving,))


def _tiled(x: Array, kernel: Array, repeats: int) -> Array:
    """`kernel` is transformed already."""
    batch, height, width, channels = x.shape
    of_window, _, of_products = _transforms(repeats)
    step, points = TILE // repeats, len(of_window)
    rows, columns = -(-height // step), -(-width // step)
    below, right = step * (rows + 1) - height - 1, step * (columns + 1) - width - 1
    x = jnp.pad(materialised(x), ((0, 0), (1, below), (1, right), (0, 0)))
    x = materialised(x).reshape(batch, rows + 1, step, columns + 1, step, channels)

    for axis in 1, 3:  # down the image and then across it; each adds a leading axis of points
        lines = jnp.unstack(x, axis=axis + 1)
        # A window is a tile and two lines of the next. Strided slices would do, but their gradients are slow.
        window = [jax.lax.slice_in_dim(line, 0, -1, axis=axis) for line in lines]
        window += [jax.lax.slice_in_dim(line, 1, None, axis=axis) for line in lines[:2]]
        x = _combine(of_window, window)
    y = x.reshape(points**2, -1, channels) @ kernel.reshape(points**2, channels, -1)

    y = _interleave(of_products, jnp.unstack(y.reshape(points, points, batch, rows, columns, -1)), 4)
    y = _interleave(of_products, jnp.unstack(y.reshape(points, batch, rows, TILE * columns, -1)), 2)
    return y.reshape(batch, TILE * rows, TILE * columns, -1)[:, : repeats * height, : repeats * width]


def _transforms(repeats: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: a window → points, a kernel → points, and their products → a tile."""
    window, kernel, tile = (_evaluation(POINTS if repeats == 1 else DOUBLED_POINTS, terms) for terms in (6, 3, TILE))
    window = np.linalg.inv(window).T
    if repeats == 1:
        return window, kernel, tile.T
    return window[1:] @ np.eye(4).repeat([1, 2, 2, 1], 0), kernel[1:], tile[1:].T


def _evaluation(points: Sequence[float], terms: int) -> np.ndarray:
    """[6, terms]: a polynomial's coefficients → its values at `points` and at infinity."""
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int = 0) -> Array:
    """matrix @ parts, stacked along `axis`. As sums, it skips the matrix's zeros and needs no transposes."""
    terms = ([np.float32(w) * part for w, part in zip(row, parts, strict=True) if abs(w) > 1e-9] for row in matrix)
    return materialised(jnp.stack([sum(rest, first) for first, *rest in terms], axis))


def _interleave(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """`_combine` for an inner axis, as one loop that reads each part once. Its own transpose would be slow."""

    @jax.custom_jvp
    def in_one_loop(*parts: Array) -> Array:
        columns = matrix.T.astype(np.float32).reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
        first, *rest = (column * jnp.expand_dims(part, axis) for column, part in zip(columns, parts, strict=True))
        return materialised(sum(rest, first))

    in_one_loop.defjvp(lambda parts, tangents: (in_one_loop(*parts), _combine(matrix, tangents, axis)))
    return in_one_loop(*parts)
