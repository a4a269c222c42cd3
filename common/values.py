"""What the numbers in a run's images mean, and the way between them and the network's [−1, 1]."""

import dataclasses
import sys

import numpy as np

from common.errors import UserError, require

KINDS = ("continuous", "ids", "eight_bit")
FORMATS = ("png", "tif", "npy")
DTYPES = (*(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)), "float16", "float32", "float64")
FARTHEST = 4.0  # a value may lie this far out, where its range is ±1; hot pixels and markers of no data stop here

Rows = tuple[tuple[float, ...], ...]


@dataclasses.dataclass(frozen=True)
class Values:
    """Of the targets, or of the sources. The default is an ordinary picture's.

    >>> scan = Values(dtype="int16", ranges=((-1000, 3000),))
    >>> scan.scale(np.int16([[-1000], [1000], [4000]])).tolist()
    [[-1.0], [0.0], [1.5]]
    >>> scan.restore(np.float32([[-0.5], [1]])).tolist()
    [[0], [3000]]
    """

    kind: str = "continuous"  # eight_bit: deeper files are cut to 8 bits from their type's whole range
    dtype: str = "uint8"
    format: str = "png"  # of the files that are written
    planar: bool = False  # whether those have their channels first
    alpha: bool = False  # whether the last channel is opacity
    ranges: Rows = ()  # (low, high) for each channel, which become −1 and 1; none is 0 to 255
    extremes: tuple[float, ...] = ()  # the lowest and highest in training, which may lie outside a given range
    ids: Rows = ()  # each one's channels, if they are few enough to list

    @classmethod
    def from_json(cls, stored: object, channels: int) -> "Values":
        fault = "data has a wrong description of its values."
        like = {name: list if isinstance(x, tuple) else type(x) for name, x in vars(cls()).items()}
        if not isinstance(stored, dict) or {name: type(x) for name, x in stored.items()} != like:
            raise UserError(fault)
        ranges, ids = rows_from_json(stored["ranges"], 2), rows_from_json(stored["ids"], channels)
        (extremes,) = rows_from_json([stored["extremes"]], 2 if ranges else 0)
        values = dataclasses.replace(cls(**stored), ranges=ranges, extremes=extremes, ids=ids)
        require(values.kind in KINDS and values.dtype in DTYPES and values.format in FORMATS, fault)
        require(len(ranges) == channels or not ranges and values.dtype == "uint8", fault)
        require(all(low <= high for low, high in ranges), fault)
        return values

    @property
    def is_bytes(self) -> bool:
        """Whether batches hold them as they are, uint8, and the device scales them."""
        return not self.ranges

    def bounds(self, channels: int) -> list[list[float]]:
        return [list(pair) for pair in self.ranges or ((0, 255),) * channels]

    def scale(self, pixels: np.ndarray) -> np.ndarray:
        """[..., C] in the data's units → float32, with each channel's range at ±1."""
        if self.is_bytes:
            return pixels.astype(np.float32) / 127.5 - 1
        low, span = self.low_and_span()
        exact = np.float32 if pixels.dtype.itemsize <= 2 else np.float64
        scaled = np.subtract(pixels, low.astype(exact), dtype=exact)
        with np.errstate(over="ignore"):
            scaled /= (span / 2).astype(exact)
        scaled -= 1
        return scaled.clip(-FARTHEST, FARTHEST, out=scaled).astype(np.float32, copy=False)

    def restore(self, images: np.ndarray) -> np.ndarray:
        """[..., C] in [−1, 1] → the data's type and units. Each pixel of an id map becomes the nearest id."""
        if self.is_bytes:
            pixels = (images.clip(-1, 1) + 1) * 127.5
        else:
            low, high = np.transpose(self.ranges)
            pixels = low + (images.astype(np.float64).clip(-1, 1) + 1) / 2 * (high - low)
        return as_type(_nearest(pixels, np.array(self.ids)) if self.ids else pixels, self.dtype)

    def for_batch(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.is_bytes else self.scale(pixels)

    def other_scale(self, pixels: np.ndarray) -> str:
        """Why an image [H, W, C] in the data's units cannot be of this data, or nothing if it can."""
        bounds = np.array(self.bounds(1), float)
        lowest, highest = float(pixels.min()), float(pixels.max())
        least, most = self.extremes or (0, 255)
        span = bounds.max() - bounds.min()
        too_coarse = pixels.dtype == np.uint8 and self.dtype != "uint8" and span > 4 * 255
        normalised = pixels.dtype.kind == "f" and -1 <= lowest < highest <= 1 and span > 200
        outside = lowest < least or highest > most
        if too_coarse or normalised and self.dtype[0] != "f" or outside and mostly_far(pixels, self.scale(pixels)):
            trained = f"{self.dtype} from {bounds.min():g} to {bounds.max():g}"
            return f"is {pixels.dtype.name} from {lowest:g} to {highest:g}, another scale than the run's {trained}"
        return ""

    def low_and_span(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.ranges, np.float64).T
        return low, np.where(high > low, high - low, np.maximum(np.abs(low), 1))  # a constant channel is −1


def mostly_far(pixels: np.ndarray, scaled: np.ndarray) -> bool:
    """Whether most of an image is far outside ±1 once scaled. Its ground does not count: black is 0 on any scale."""
    figure = scaled[pixels != np.quantile(pixels, 0.5, method="lower")]
    return bool((np.abs(figure if figure.size else scaled) >= FARTHEST).mean() > 0.5)


def as_type(pixels: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded, and never wrapped around."""
    if pixels.dtype == dtype or np.dtype(dtype).kind == "f":
        return pixels.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return pixels.round().clip(limits.min, limits.max).astype(dtype)


def rows_from_json(stored: object, width: int) -> Rows:
    if not isinstance(stored, list) or not all(isinstance(row, list) and len(row) == width for row in stored):
        raise UserError("data has a list of the wrong shape.")
    finite = all(type(x) in (int, float) and abs(x) <= sys.float_info.max for row in stored for x in row)
    require(finite, "data has a wrong number.")
    return tuple(map(tuple, stored))


def _nearest(pixels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return ids[KDTree(ids).query(pixels)[1]]
