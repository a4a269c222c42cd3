"""Sources made on the fly from their targets. Each maps a batch, uint8 [B, H, W, C], to another of the same size."""

import functools
from collections.abc import Callable

import numpy as np

from common.choices import Table
from common.errors import require

Degradation = Callable[[np.ndarray], np.ndarray]

FAINTEST_EDGE = 24  # in units of Sobel's filter, which answers a step of one grey level with 4


def to_grey(images: np.ndarray) -> np.ndarray:
    if images.shape[-1] == 1:
        return images
    luma = images.astype(np.float32) @ np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as in Pillow
    return luma.round().astype(np.uint8)


def _gaussian(images: np.ndarray, sigma: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(images, (0, sigma, sigma, 0), output=np.float32, mode="nearest").round().astype(np.uint8)


def _pad(planes: np.ndarray, mode: str) -> np.ndarray:
    return np.pad(planes, ((0, 0), (1, 1), (1, 1)), mode)  # type: ignore[call-overload]


def _outlines(images: np.ndarray, threshold: float) -> np.ndarray:
    """Canny's detector without hysteresis, in integers and on the whole batch at once."""
    grey, side = to_grey(images), min(images.shape[1:3])
    if side >= 64:  # smaller images have no texture to suppress
        grey = _gaussian(grey, sigma=side / 160)
    x = _pad(grey[..., 0], "edge").astype(np.int16)
    across, down = x[:, :, 2:] - x[:, :, :-2], x[:, 2:] - x[:, :-2]
    dx = np.abs(across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:])
    dy = np.abs(down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:])
    strength = np.maximum(dx, dy) + np.minimum(dx, dy) // 2  # within 12% of the gradient's length
    around = _pad(strength, "constant")
    # A sharp step is equally strong on its two sides: > on one and ≥ on the other keeps the line one pixel wide.
    peak_across = (dx >= dy) & (strength > around[:, 1:-1, :-2]) & (strength >= around[:, 1:-1, 2:])
    peak_down = (dx < dy) & (strength > around[:, :-2, 1:-1]) & (strength >= around[:, 2:, 1:-1])
    # Relative to each image's strongest edge, so that the outline says nothing of brightness.
    weakest = np.maximum(threshold * strength.max((1, 2), keepdims=True), FAINTEST_EDGE).astype(np.int16)
    return ((peak_across | peak_down) & (strength >= weakest))[..., None] * np.uint8(255)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(images, sigma * min(images.shape[1:3]))


def _mask_centre(images: np.ndarray, share: float) -> np.ndarray:
    height, width = images.shape[1:3]
    top, left = (min(round(side * (1 - share) / 2), (side - 1) // 2) for side in (height, width))
    masked = images.copy()
    masked[:, top : height - top, left : width - left] = 128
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
