"""Runs an image-to-image network on overlapping tiles, one at a time, and cross-fades the results."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LONGEST_HOP = 0.75  # from one tile to the next, in tiles


def tiled(network: Callable[[Array], Array], x: Array, tile: int, cell: int) -> Array:
    """`network(x)`, in tiles of `tile` × `tile` cells if `x` [B, H, W, C] has more cells than that.

    A cell is `cell` pixels of `x` across, and must become a whole number of pixels of the result.

    >>> x = jnp.arange(64.0).reshape(1, 8, 8, 1)
    >>> bool(jnp.allclose(tiled(lambda x: 2 * x, x, tile=4, cell=1), 2 * x))
    True
    """
    rows, columns = x.shape[1] // cell, x.shape[2] // cell
    if rows * columns <= tile**2:
        return network(x)
    network = jax.jit(network)  # traced once for both uses below
    height, width = min(rows, tile), min(columns, tile)
    shape = (len(x), height * cell, width * cell, x.shape[3])
    output = jax.eval_shape(network, jax.ShapeDtypeStruct(shape, x.dtype))
    output_cell = output.shape[1] // height
    tops, row_weights = map(jnp.asarray, cover(rows, height, output_cell))
    lefts, column_weights = map(jnp.asarray, cover(columns, width, output_cell))

    def add_tile(index: Array, result: Array) -> Array:
        i, j = jnp.divmod(index, len(lefts))
        piece = network(jax.lax.dynamic_slice(x, (0, tops[i] * cell, lefts[j] * cell, 0), shape))
        piece *= jnp.outer(row_weights[i], column_weights[j])[..., None]
        corner = (0, tops[i] * output_cell, lefts[j] * output_cell, 0)
        return jax.lax.dynamic_update_slice(result, piece + jax.lax.dynamic_slice(result, corner, piece.shape), corner)

    empty = jnp.zeros((len(x), rows * output_cell, columns * output_cell, output.shape[3]))
    return jax.lax.fori_loop(0, len(tops) * len(lefts), add_tile, empty)


def cover(length: int, tile: int, cell: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: the starts of tiles that overlap by a quarter or more, and their weights [tiles, pixels]."""
    starts = np.linspace(0, length - tile, 1 + math.ceil((length - tile) / (LONGEST_HOP * tile))).round().astype(int)
    pixels = np.arange(tile * cell)
    ramp = np.minimum(pixels, pixels[::-1]) + 0.5  # least at a tile's edges, where the network saw padding
    covered = starts[:, None] * cell + pixels
    totals = np.bincount(covered.ravel(), np.tile(ramp, len(starts)))
    return starts, (ramp / totals[covered]).astype(np.float32)
