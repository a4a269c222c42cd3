"""Between a source's size and its target's, on batches: uint8, or float32 at ±1."""

from fractions import Fraction

import numpy as np
from PIL import Image

from common.values import Values
from input_pipeline.images import BICUBIC, Shape


def resized(images: np.ndarray, shape: Shape, values: Values) -> np.ndarray:
    """[B, H, W, C], each exactly as Pillow resizes it: antialiased bicubic, or the nearest pixel for ids."""
    count, height, width, channels = images.shape
    if (height, width) == shape:
        return images
    if channels != 1 and (channels != 3 or images.dtype != np.uint8):
        return np.concatenate([resized(plane, shape, values) for plane in np.split(images, channels, -1)], -1)
    how = Image.Resampling.NEAREST if values.kind == "ids" else BICUBIC

    def sheet(pixels: np.ndarray, down: int, across: int) -> np.ndarray:
        return np.array(Image.fromarray(pixels[..., 0] if channels == 1 else pixels).resize((across, down), how))

    if count == 1:
        return sheet(images[0], *shape).reshape(1, *shape, channels)
    # Pillow resizes rows and then columns, so a whole batch takes two calls: one above another, and side by side.
    wide = sheet(images.reshape(-1, width, channels), count * height, shape[1])
    beside = wide.reshape(count, height, -1).swapaxes(0, 1).reshape(height, -1, channels)
    tall = sheet(beside, shape[0], count * shape[1])
    return tall.reshape(shape[0], count, -1).swapaxes(0, 1).reshape(count, *shape, channels)


def scaled(shape: tuple[int, ...], scale: float) -> Shape:
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def period(scale: float) -> int:
    """After so many of a target's pixels, its grid and its source's meet again: 4 for ×4, and 3 for ×1.5."""
    ratio = Fraction(scale).limit_denominator(4)
    return ratio.numerator if abs(ratio - scale) < 1e-9 else 1


def cut_to_scale(image: np.ndarray, scale: float) -> np.ndarray:
    """[H, W, C] without the last rows and columns that make up no whole pixel of a source."""
    sides = (side - side % period(scale) for side in image.shape[:2])
    height, width = (round(int(side / scale + 1e-9) * scale) for side in sides)
    return image[:height, :width]
