"""Any part of an image at any size, without ever holding the whole of it in floats."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from common.values import Values

Size = tuple[int, int]
Window = tuple[slice, slice]  # rows and columns, each with its start and its stop
Reader = Callable[[Window], np.ndarray]

BLOCK = 240  # a multiple of the usual scales, at which a block starts on a whole pixel of the source
BICUBIC = Image.Resampling.BICUBIC


def all_of(size: tuple[int, ...]) -> Window:
    return slice(0, size[0]), slice(0, size[1])


def size_of(window: Window) -> Size:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def overlap(one: Window, other: Window) -> Window:
    rows, columns = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return rows, columns


def within(part: Window, outer: Window) -> Window:
    """Where `part` is in an array of `outer`."""
    rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, outer, strict=True))
    return rows, columns


def blocks(window: Window, size: Size, side: int = BLOCK) -> list[Window]:
    """Those squares of a fixed grid over an image of `size` that `window` touches."""
    rows, columns = (
        [slice(start, min(start + side, length)) for start in range(span.start // side * side, span.stop, side)]
        for span, length in zip(window, size, strict=True)
    )
    return list(itertools.product(rows, columns))


def by_blocks(read: Reader, window: Window, size: Size) -> np.ndarray:
    """`read(window)`, put together from fixed blocks, so that not even its rounding depends on the window."""
    parts = ((block[0].start, read(block)[within(overlap(block, window), block)]) for block in blocks(window, size))
    rows = itertools.groupby(parts, lambda part: part[0])
    return np.concatenate([np.concatenate([pixels for _, pixels in row], 1) for _, row in rows])


def mirrored(read: Reader, window: Window, size: Size) -> np.ndarray:
    """`read(window)`, where the image goes on past its bottom and its right in mirror images."""
    if overlap(window, all_of(size)) == window:
        return read(window)
    turns = (
        (np.arange(span.start, span.stop) % (2 * length), length) for span, length in zip(window, size, strict=True)
    )
    rows, columns = (np.minimum(place, 2 * length - 1 - place) for place, length in turns)
    top, left = int(rows.min()), int(columns.min())
    pixels = read((slice(top, int(rows.max()) + 1), slice(left, int(columns.max()) + 1)))
    return pixels.take(rows - top, 0).take(columns - left, 1)


def resized_whole(read: Reader, own: Size, size: Size) -> np.ndarray:
    """A float image of size `own` at a small `size`. Pillow resizes the rows first, so they can come in bands."""
    bands = (read((slice(top, min(top + BLOCK, own[0])), slice(0, own[1]))) for top in range(0, own[0], BLOCK))
    narrow, ends = zip(*((_planes(x, (len(x), size[1])), (x.min(), x.max())) for x in bands), strict=True)
    return _planes(np.concatenate(narrow), size).clip(np.min(ends, initial=-1), np.max(ends, initial=1))


def _planes(image: np.ndarray, size: Size, box: tuple[float, float, float, float] | None = None) -> np.ndarray:
    planes = (Image.fromarray(plane).resize(size[::-1], BICUBIC, box) for plane in image.transpose(2, 0, 1))
    return np.stack(list(map(np.asarray, planes)), -1)


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image [H, W, C] as it was given. Its parts come out as float32 in [−1, 1]."""

    pixels: np.ndarray
    values: Values
    own_units: bool = False  # or it is in [−1, 1] already

    @property
    def size(self) -> Size:
        return self.pixels.shape[:2]

    def read(self, window: Window) -> np.ndarray:
        return self._scaled(self.pixels[window])

    def resized(self, size: Size, window: Window) -> np.ndarray:
        """That part of the image at `size`, resized as training enlarges its sources."""
        if size == self.size:
            return self.read(window)
        if self.values.kind == "ids":
            axes = zip(window, self.size, size, strict=True)
            nearest = ((2 * np.arange(span.start, span.stop) + 1) * own // (2 * new) for span, own, new in axes)
            return self._scaled(self.pixels[np.ix_(*nearest)])
        pixels = by_blocks(lambda block: self._resized_block(size, block), window, size)
        return self._scaled(pixels) if pixels.dtype == np.uint8 else pixels

    def _resized_block(self, size: Size, block: Window) -> np.ndarray:
        spans, edges = [], []
        for span, own, new in zip(block, self.size, size, strict=True):
            start, stop, support = span.start * own / new, span.stop * own / new, 2 * max(1, own / new)
            first = max(0, math.floor(start - support))
            spans.append(slice(first, math.ceil(stop + support)))
            edges.append((start - first, stop - first))
        ((top, bottom), (left, right)), part = edges, self.pixels[tuple(spans)]
        box, (height, width) = (left, top, right, bottom), size_of(block)
        if part.dtype == np.uint8 and self.values.is_bytes:
            if part.shape[-1] == 3:
                return np.asarray(Image.fromarray(part).resize((width, height), BICUBIC, box))
            return _planes(part, (height, width), box)
        enlarged = _planes(part := self._scaled(part), (height, width), box)
        # In training, only 8 bits cut off the ringing at an edge.
        return enlarged.clip(min(part.min(), -1), max(part.max(), 1)) if self.values.is_bytes else enlarged

    def _scaled(self, pixels: np.ndarray) -> np.ndarray:
        return self.values.scale(pixels) if self.own_units else pixels.astype(np.float32, copy=False)
