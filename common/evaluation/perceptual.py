"""LPIPS of pictures of any size, exactly, in tiles of a few shapes."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.arrays import Params
from common.data import to_float
from common.networks.backend import allocator
from common.pretrained import lpips

SQUARES = (64, 128)  # each shape of tile takes seconds to compile, so a tile is padded to one of these,
SIDES = (256, 384, 512, 736)  # or else each of its sides to one of these


def distances(params: Params, images: Sequence[np.ndarray], target: np.ndarray) -> np.ndarray:
    """From each of `images` to `target`, all [H, W, 1 or 3]. The target goes through the network only once."""
    height, width = target.shape[:2]
    sums = np.zeros((len(images), len(lpips.STAGES)))
    for (rows, own_rows), (columns, own_columns) in itertools.product(_spans(height), _spans(width)):
        tiles = [image[rows, columns] for image in images]
        sums += _tile_sums(params, tiles, target[rows, columns], np.array([own_rows, own_columns]))
    return (sums / [(height >> stage) * (width >> stage) for stage in range(len(lpips.STAGES))]).sum(1)


def _spans(length: int) -> Iterator[tuple[slice, tuple[int, int]]]:
    """Along one axis: each tile, and the part of it that counts, whose features see nothing beyond the tile."""
    done = 0
    while done < length:
        start = max(0, done - lpips.REACH)
        stop = start + SIDES[-1]
        end = length if stop >= length else stop - lpips.REACH
        yield slice(start, stop), (done - start, end - start)
        done = end


def _tile_sums(params: Params, tiles: list[np.ndarray], target: np.ndarray, box: np.ndarray) -> list[np.ndarray]:
    """Features are large, so only two tiles' are alive at a time."""
    allocator.make_room()  # or tiles of several shapes would leave the heap in ever more pieces
    wanted = _tile_features(params, target)
    return [np.asarray(_summed(params, _tile_features(params, tile), wanted, box)) for tile in tiles]


def _tile_features(params: Params, tile: np.ndarray) -> list[Array]:
    size = tile.shape[:2]
    square = next(((side, side) for side in SQUARES if side >= max(size)), None)
    shape = square or [next(side for side in SIDES if side >= length) for length in size]
    padded = np.zeros((1, *shape, 3), np.float32)
    padded[0, : size[0], : size[1]] = to_float(tile)
    return _features(params, padded, np.array(size))


@jax.jit
def _features(params: Params, x: Array, size: Array) -> list[Array]:
    return list(lpips.features(params, x, size))


@jax.jit
def _summed(params: Params, found: list[Array], wanted: list[Array], box: Array) -> Array:
    """Each stage's differences, over the `box` [[top, bottom], [left, right]] of pixels."""
    sums = []
    for stage, pair in enumerate(zip(found, wanted, strict=True)):
        (differences,) = lpips.difference(params, stage, *pair)
        (top, bottom), (left, right) = box >> stage
        i, j = jnp.indices(differences.shape, sparse=True)
        sums.append(differences.sum(where=(top <= i) & (i < bottom) & (left <= j) & (j < right)))
    return jnp.stack(sums)
