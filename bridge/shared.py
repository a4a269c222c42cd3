"""What a source has of its target exactly is taken from the source, not from the network. See `DataSpec.shared`."""

import numpy as np

from bridge.windows import Picture, Size, Window, all_of, by_blocks, overlap, resized_whole, within
from common.data import LUMA
from common.values import Values

GREY_LEVEL = 2 / 255
MARGIN = 32  # pixels around a block in which its holes are followed
SMALLEST_HOLE, SURE_HOLE = 4, 1024  # pixels
NEARLY_GREY = 2.6 * GREY_LEVEL
LEAST_JUMP, SMALL_JUMP = 3, 64  # in grey levels, at a hole's rim; the smaller it is, the more it takes
CHANCE_SPECKS = 8  # in a block, beyond those that the nearby greys account for


def kept(shared: str, made: np.ndarray, source: Picture, size: Size, window: Window) -> np.ndarray:
    """`made`, which is that window of a result of `size`, with what the source knows of it."""
    if shared == "luminance":
        return with_luminance(made, source.resized(size, window))
    if shared == "unmasked":
        return np.where(holes(source, size, window), made, source.resized(size, window))
    return made


def with_luminance(image: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Where the colour does not fit at that luminance it fades, since clipping would change the luminance."""
    xp, luminance = image.__array_namespace__(), source.mean(-1, keepdims=True).clip(-1, 1)  # ONNX export traces this
    colour = image - image @ np.array(LUMA, np.float32)[:, None]
    room = xp.where(colour > 0, 1 - luminance, 1 + luminance) / xp.maximum(abs(colour), 1e-6)
    return luminance + colour * room.min(-1, keepdims=True).clip(max=1)


def holes(source: Picture, size: Size, window: Window) -> np.ndarray:
    """Bool [H, W, 1], for that window of the source at `size`."""

    def of_block(block: Window) -> np.ndarray:
        rows, columns = (slice(span.start - MARGIN, span.stop + MARGIN) for span in block)
        around = overlap((rows, columns), all_of(size))
        return _holes(source.resized(size, around), source.values)[within(block, around)]

    return by_blocks(of_block, window, size)[..., None]


def mid_grey(values: Values) -> tuple[float, float | np.ndarray]:
    """A hole's value, and how far from it each channel may be."""
    if values.is_bytes:  # 128, or the 0 that is written in Python
        return GREY_LEVEL / 4, GREY_LEVEL / 3
    # Whole numbers may have no middle.
    return 0.0, 1e-6 + (0 if "float" in values.dtype else 1 / np.ptp(values.ranges, axis=1).clip(min=1))


def _holes(image: np.ndarray, values: Values) -> np.ndarray:
    """A picture has mid-grey of its own: lone pixels, and patches that fade into their surroundings."""
    from scipy import ndimage

    middle, tolerance = mid_grey(values)
    grey = (np.abs(image - middle) <= tolerance).all(-1)
    if not grey.any():
        return grey
    labels, count = ndimage.label(grey, np.ones((3, 3)))
    jumps = ndimage.maximum_filter(np.where(grey, 0, np.abs(image).max(-1)), 3)[grey] / GREY_LEVEL
    area, rim, jump = (np.bincount(labels[grey], weights, count + 1) for weights in (None, jumps > 0, jumps))
    # Dead pixels show in their number: by chance, mid-grey is no more common than the two levels on either side.
    nearby = np.count_nonzero((np.abs(image) < NEARLY_GREY).all(-1) & ~grey)
    if np.count_nonzero(area[1:] < SMALLEST_HOLE) > nearby / 2 + CHANCE_SPECKS:
        return grey
    stands_out = jump >= rim * (LEAST_JUMP + SMALL_JUMP / area.clip(min=1))
    return ((area >= SURE_HOLE) | (area >= SMALLEST_HOLE) & stands_out)[labels]


def resized_with_holes(source: Picture, size: Size) -> np.ndarray:
    """Each pixel is a hole or is made of known pixels alone. A blend of the two would pass for known."""

    def weighted(window: Window) -> np.ndarray:
        known = ~holes(source, source.size, window)
        return np.concatenate([source.read(window) * known, known], -1, dtype=np.float32)

    image, known = np.split(resized_whole(weighted, source.size, size), [-1], -1)
    grey = np.float32(128) / 127.5 - 1 if source.values.is_bytes else 0
    return np.where(known < 0.5, grey, (image / known.clip(min=0.5)).clip(-1, 1))
