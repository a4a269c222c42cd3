"""Sources made on the fly from their targets.

Each maps a batch [B, H, W, C] to another of the same size. Pictures are uint8, and measurements float32 in [−1, 1].
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from common.choices import Table
from common.errors import require
from common.values import Values, as_type

Degradation = Callable[[np.ndarray], np.ndarray]

FAINTEST_EDGE = 24  # in units of Sobel's filter, which answers a step of one grey level with 4
FINER = 16  # a measurement's edges are found on so many times the grey levels


def to_grey(images: np.ndarray) -> np.ndarray:
    if images.shape[-1] == 1:
        return images
    channels = images.shape[-1]
    weights = [0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels  # ITU-R 601, as in Pillow
    return as_type(images.astype(np.float32) @ np.array(weights, np.float32)[:, None], images.dtype.name)


def _gaussian(images: np.ndarray, sigma: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    return as_type(gaussian_filter(images, (0, sigma, sigma, 0), output=np.float32, mode="nearest"), images.dtype.name)


def _pad(planes: np.ndarray, mode: str) -> np.ndarray:
    return np.pad(planes, ((0, 0), (1, 1), (1, 1)), mode)  # type: ignore[call-overload]


def _outlines(images: np.ndarray, threshold: float) -> np.ndarray:
    """Canny's detector without hysteresis, in integers and on the whole batch at once."""
    grey, side = to_grey(images), min(images.shape[1:3])
    if side >= 64:  # smaller images have no texture to suppress
        grey = _gaussian(grey, sigma=side / 160)
    levels = grey.astype(np.int16) if grey.dtype == np.uint8 else (grey * 127.5 * FINER).round().astype(np.int32)
    x = _pad(levels[..., 0], "edge")
    across, down = x[:, :, 2:] - x[:, :, :-2], x[:, 2:] - x[:, :-2]
    dx = np.abs(across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:])
    dy = np.abs(down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:])
    strength = np.maximum(dx, dy) + np.minimum(dx, dy) // 2  # within 12% of the gradient's length
    around = _pad(strength, "constant")
    # A sharp step is equally strong on its two sides: > on one and ≥ on the other keeps the line one pixel wide.
    peak_across = (dx >= dy) & (strength > around[:, 1:-1, :-2]) & (strength >= around[:, 1:-1, 2:])
    peak_down = (dx < dy) & (strength > around[:, :-2, 1:-1]) & (strength >= around[:, 2:, 1:-1])
    # Relative to each image's strongest edge, so that the outline says nothing of brightness.
    weakest = np.maximum(threshold * strength.max((1, 2), keepdims=True), FAINTEST_EDGE).astype(x.dtype)
    return ((peak_across | peak_down) & (strength >= weakest))[..., None] * np.uint8(255)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(images, sigma * min(images.shape[1:3]))


def _mask_centre(images: np.ndarray, share: float) -> np.ndarray:
    height, width = images.shape[1:3]
    top, left = (min(round(side * (1 - share) / 2), (side - 1) // 2) for side in (height, width))
    masked = images.copy()
    masked[:, top : height - top, left : width - left] = 128 if images.dtype == np.uint8 else 0
    return masked


def outlines(threshold: float = 0.3) -> Degradation:
    """Thin white edges on black, where the gradient is at least `threshold` of the image's strongest."""
    require(0 <= threshold <= 1, f"In data.degrade, threshold must be from 0 to 1, not {threshold}.")
    return functools.partial(_outlines, threshold=threshold)


def greyscale() -> Degradation:
    return to_grey


def blur(sigma: float = 0.06) -> Degradation:
    """A Gaussian blur; `sigma` is a share of the shorter side."""
    require(0 < sigma < 1, f"In data.degrade, sigma is a share of the image's side, such as 0.06, not {sigma}.")
    return functools.partial(_blur, sigma=sigma)


def masked_centre(share: float = 0.5) -> Degradation:
    """A mid-grey rectangle over `share` of each side."""
    require(0 < share <= 1, f"In data.degrade, share must be above 0 and at most 1, not {share}.")
    return functools.partial(_mask_centre, share=share)


def made_from(degrade: Degradation, shape: tuple[int, int, int], values: Values) -> tuple[int, Values]:
    """The channels and values of the sources that it makes from such targets."""
    made, channels = np.asarray(degrade(given := values.for_batch(np.zeros((1, *shape), values.dtype)))), shape[-1]
    fits = made.ndim == 4 and made.shape[:3] == given.shape[:3] and made.dtype in (given.dtype, np.uint8)
    found = f"data.degrade made {made.dtype} {made.shape} of {given.dtype} {given.shape}."
    require(fits, f"{found} It must keep the type, the height and the width.")
    kind = "eight_bit" if values.kind == "eight_bit" else "continuous"
    if made.dtype == np.uint8 and not (values.is_bytes and made.shape[-1] == channels):
        return made.shape[-1], Values(kind)
    values = dataclasses.replace(values, kind=kind, ids=())
    if made.shape[-1] == channels:
        return channels, values
    low, high = np.mean(values.ranges, 0).tolist()
    return made.shape[-1], dataclasses.replace(values, ranges=((low, high),) * made.shape[-1], alpha=False)


DEGRADATIONS = Table[Degradation | None](
    {
        "none": lambda: None,
        "auto": outlines,  # for data without pairs of its own
        "outlines": outlines,
        "greyscale": greyscale,
        "blur": blur,
        "masked_centre": masked_centre,
    }
)
