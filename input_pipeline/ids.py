"""Tells maps of ids and masks, whose values must never be blended, from pictures and measurements."""

import collections
from collections.abc import Iterable

import numpy as np

Id = tuple[float, ...]  # a value in each channel

VERY_FEW, FEW_IN_A_PALETTE = 8, 32  # values in an image
PHOTOGRAPH = 1024  # values among 64 × 64 pixels of an image


def distinct(pixels: np.ndarray) -> set[Id]:
    """Of [..., C]. Only the pixels that start a run are sorted, which in a map are few."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    starts = np.concatenate([rows[:1], rows[1:][(rows[1:] != rows[:-1]).any(1)]])
    return set(map(tuple, np.unique(starts, axis=0).tolist()))


def look_like_ids(images: Iterable[np.ndarray], palette: bool) -> bool:
    """Whether most of these images [H, W, C] are maps, of whole numbers that recur from one to the next."""
    uses, maps, masks = collections.Counter[Id](), list[bool](), list[bool]()
    for pixels in images:
        some = pixels[:: -(-pixels.shape[0] // 64), :: -(-pixels.shape[1] // 64)]
        if (some != some.round()).any() or len(distinct(some)) > PHOTOGRAPH:
            return False
        uses.update(found := distinct(pixels))
        few = len(found) <= min(FEW_IN_A_PALETTE if palette else VERY_FEW, pixels[..., 0].size / 16)
        maps.append(few or _has_regions(pixels, len(found)))
        if maps.count(False) > 2 + maps.count(True):
            return False
        masks += [len(found) > 2 or _is_solid(pixels)] if len(found) > 1 else []
    recurring = len(maps) == 1 or 3 * sum(count > 1 for count in uses.values()) > len(uses)
    return recurring and 2 * sum(maps) > len(maps) and 2 * sum(masks) > len(masks)


def _has_regions(pixels: np.ndarray, values: int) -> bool:
    """Nearly every value has an area, unlike those of a smoothed edge, and borders are steps, unlike a gradient's."""
    corner = pixels[:-1, :-1]
    inside = ((corner == pixels[1:, :-1]) & (corner == pixels[:-1, 1:]) & (corner == pixels[1:, 1:])).all(-1)
    if not inside.size or inside.mean() < 0.6 or len(distinct(corner[inside])) < 0.7 * values:
        return False
    steps = np.concatenate([np.abs(np.diff(pixels.astype(np.float32), axis=axis)).max(-1).ravel() for axis in (0, 1)])
    return bool((steps > 1).sum() > 0.3 * (steps > 0).sum())


def _is_solid(pixels: np.ndarray) -> bool:
    """Whether the rarer of two values lies in areas, as a mask's does. Thin lines would break up unless blended."""
    from scipy.ndimage import binary_erosion

    figure = (pixels != pixels[0, 0]).any(-1)
    figure = ~figure if figure.mean() > 0.5 else figure
    return bool(binary_erosion(figure, np.ones((3, 3)), border_value=1).sum() > 0.4 * figure.sum())
