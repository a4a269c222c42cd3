"""Where an image's holes are: the user's own masks, from a file or a folder."""

import numpy as np
from PIL import Image

from common.errors import UserError, require
from common.log import log, log_once
from input_pipeline import reading
from input_pipeline.images import BadFile, ImageFile, Shape
from input_pipeline.sources.files import find_images

KEEP_UP_TO = 2**28  # bytes, at a bit for each pixel
GLANCED_AT = 16  # masks, for one with a hole


class Masks:
    """Each is read when it is first drawn."""

    def __init__(self, path: str, holes: str):
        self._files, self._black = list(find_images(path).values()), holes == "black"
        self._kept: dict[tuple[int, Shape | None], tuple[np.ndarray, int]] = {}
        self._bytes = 0
        some = range(0, len(self._files), -(-len(self._files) // GLANCED_AT))
        usable = any(0 < self._holes(first, None).mean() < 1 for first in some)
        require(usable, f"The masks in {path} are blank. Paint their holes {holes}, and nothing else.")

    def stretched(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        """A random one over the whole of `shape`, true in the holes."""
        return self._holes(int(rng.integers(len(self._files))), shape)

    def cropped(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        """A random part of a random one, at its own resolution, and repeated where it is too small."""
        bits, width = self._packed(int(rng.integers(len(self._files))), None)
        top, left = (rng.integers(max(0, x - side) + 1) for x, side in zip((len(bits), width), shape, strict=True))
        part = np.unpackbits(bits[top : top + shape[0]], 1, width)[:, left : left + shape[1]].view(bool)
        return repeated(part, shape)

    def _holes(self, index: int, shape: Shape | None) -> np.ndarray:
        bits, width = self._packed(index, shape)
        return np.unpackbits(bits, 1, width).view(bool)

    def _packed(self, index: int, shape: Shape | None) -> tuple[np.ndarray, int]:
        if kept := self._kept.get((index, shape)):
            return kept
        grey = self._read(index)
        holes = (grey > grey.max() / 2) != self._black  # white may be 255 or 1
        if shape:
            holes = np.asarray(Image.fromarray(holes).resize(shape[::-1], Image.Resampling.NEAREST))
        packed = np.packbits(holes, 1), holes.shape[1]
        if self._bytes < KEEP_UP_TO:
            self._kept[index, shape], self._bytes = packed, self._bytes + packed[0].nbytes
        return packed

    def _read(self, index: int) -> np.ndarray:
        """A bad file gives way to the next."""
        faults = []
        for step in range(len(self._files)):
            file = ImageFile(self._files[(index + step) % len(self._files)])
            try:
                grey = reading.as_stored(file, 1)[..., 0]
            except BadFile as error:
                faults.append(str(error))
                continue
            for fault in faults:
                log_once(log.warning, "%s That mask is skipped.", fault)
            return grey
        raise UserError(f"No mask of data.degrade can be read. {faults[0]}")


def repeated(pattern: np.ndarray, shape: Shape) -> np.ndarray:
    """Tiles [h, w] over `shape`."""
    times = [-(-side // own) for side, own in zip(shape, pattern.shape, strict=True)]
    return np.tile(pattern, times)[: shape[0], : shape[1]]
