"""Where an image's tiles lie.

The image is first extended to a canvas, whose size depends on the image's alone. No tile goes past the canvas, so at
its edges a tile's network pads just as one pass over all of it would.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bridge.windows import Size, Window, within
from common.pretrained.tiling import cover

# Each shape compiles once, so there are few.
CANVAS_SIDES = (64, 128, 256, 512, 768, 1024, 1280)  # a longer side is tiled, and only rounded to the stride
TILE_SIDES = (768, 896, 1024, 1152, 1280)  # with their margins
MARGINS = 4  # in a tile's side, at least; with fewer, most of the work would be thrown away


class Span(NamedTuple):
    """A tile, along one axis of the canvas."""

    seen: slice
    settled: slice  # what no later tile changes
    weights: np.ndarray | None = None  # over `seen`, where tiles are blended


class Tiling(NamedTuple):
    canvas: Size
    shape: Size  # of every tile
    rows: list[Span]
    columns: list[Span]

    @property
    def total(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def pixels(self) -> int:
        return self.total * math.prod(self.shape)

    def windows(self) -> Iterator[Window]:
        return ((row.seen, column.seen) for row, column in itertools.product(self.rows, self.columns))

    def joined(self, tiles: Iterable[np.ndarray]) -> Iterator[tuple[Window, np.ndarray]]:
        """The results for `windows` → parts that cover the canvas once."""
        band = np.zeros(())  # the sum so far, over this row of tiles
        for tile, (row, column) in zip(tiles, itertools.product(self.rows, self.columns), strict=True):
            if row.weights is None or column.weights is None:
                yield (
                    (row.settled, column.settled),
                    tile[within((row.settled, column.settled), (row.seen, column.seen))],
                )
                continue
            band = band if band.ndim else np.zeros((len(tile), self.canvas[1], tile.shape[-1]), np.float32)
            band[:, column.seen] += tile * np.outer(row.weights, column.weights)[..., None]
            if column is self.columns[-1]:
                done, band = np.split(band, [row.settled.stop - row.seen.start])
                band = np.concatenate([band, np.zeros_like(done)])
                yield (row.settled, slice(0, self.canvas[1])), done


def _rounded(length: int, stride: int) -> int:
    return -(-length // stride) * stride


def canvas_sides(trained: int, stride: int) -> list[int]:
    return [trained, *(_rounded(side, stride) for side in CANVAS_SIDES)]


def exact(size: Size, patch: Size, stride: int, reach: int, tile: int | None = None) -> Tiling:
    """Tiles with a margin of `reach` that is thrown away. `tile` is the side of what is kept.

    >>> tiling = exact((3000, 4000), patch=(64, 64), stride=4, reach=64)
    >>> tiling.shape, tiling.total
    ((1152, 1152), 12)
    """
    margin = _rounded(reach, stride)
    height, width = (
        min((side for side in canvas_sides(trained, stride) if side >= length), default=_rounded(length, stride))
        for length, trained in zip(size, patch, strict=True)
    )

    def spans(length: int, side: int) -> list[Span]:
        starts = [*range(0, length - side, side - 2 * margin), length - side] if side < length else [0]
        cuts = itertools.pairwise([0, *(start + side - margin for start in starts[:-1]), length])
        return [Span(slice(start, start + side), slice(*cut)) for start, cut in zip(starts, cuts, strict=True)]

    def with_side(side: int) -> Tiling:
        shape = min(side, height), min(side, width)
        return Tiling((height, width), shape, spans(height, shape[0]), spans(width, shape[1]))

    if tile:
        return with_side(max(height, width) if tile >= max(size) else _rounded(tile, stride) + 2 * margin)
    factor = max(1, math.ceil(MARGINS * margin / TILE_SIDES[0]))
    tilings = (with_side(_rounded(factor * side, stride)) for side in reversed(TILE_SIDES))
    return min(tilings, key=lambda tiling: tiling.pixels)


def blended(size: Size, patch: Size, stride: int, tile: int | None = None) -> Tiling:
    """For a network that looks everywhere: tiles of the size that it knows, or of `tile`, which cross-fade."""
    height, width = (max(_rounded(length, stride), trained) for length, trained in zip(size, patch, strict=True))
    shape = (min(_rounded(tile, stride), height), min(_rounded(tile, stride), width)) if tile else patch

    def spans(length: int, side: int) -> list[Span]:
        starts, weights = cover(length // stride, side // stride, stride)
        cuts = itertools.pairwise([*(stride * starts).tolist(), length])
        return [
            Span(slice(start, start + side), slice(start, stop), x)
            for (start, stop), x in zip(cuts, weights, strict=True)
        ]

    return Tiling((height, width), shape, spans(height, shape[0]), spans(width, shape[1]))
