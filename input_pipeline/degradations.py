"""Sources made on the fly from their targets.

Each maps a batch [B, H, W, C] to another. Pictures are uint8, and measurements float32 in [−1, 1]. After the batch, a
degradation is given those of these arguments that it names:

    rngs      a NumPy generator for each image, from the seed, the step and the example
    values    what the batch's numbers mean
    patch     with data.fit=patches, a patch's height and width, even if the batch holds a whole image; or else None
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.choices import Table
from common.data import LUMA
from common.errors import require
from common.values import Values, as_type
from input_pipeline.images import Shape
from input_pipeline.masks import Masks, repeated
from input_pipeline.resizing import resized, scaled

Degradation = Callable[..., np.ndarray]
Generators = Sequence[np.random.Generator]
Span = float | tuple[float, float]  # one value, or the ends of those that each image draws from

HOLE = 128  # in a picture; in a measurement it is 0, the middle of the range
_PICTURE = Values()
FAINTEST_EDGE = 24  # in units of Sobel's filter, which answers a step of one grey level with 4
FINER = 16  # a measurement's edges are found on so many times the grey levels


@dataclasses.dataclass(frozen=True)
class Link:
    """A degradation with what is known of it. A plain function stands for one with these defaults."""

    apply: Degradation
    scale: float = 1  # how many times it shrinks each side
    fixed: bool = False  # whether it may be run once on a whole image, for all of its patches
    shared: str = ""  # see common/data.py
    any_colours: bool = False  # whether undoing it takes shapes alone, and no knowledge of what colour things are

    @functools.cached_property
    def takes(self) -> frozenset[str]:
        try:
            return frozenset(list(inspect.signature(self.apply).parameters)[1:])
        except ValueError:  # of a compiled function
            return frozenset()

    def __call__(self, images: np.ndarray, **given: Any) -> np.ndarray:
        return np.asarray(self.apply(images, **{name: x for name, x in given.items() if name in self.takes}))


def to_grey(images: np.ndarray) -> np.ndarray:
    if images.shape[-1] == 1:
        return images
    channels = images.shape[-1]
    weights = LUMA if channels == 3 else [1 / channels] * channels
    return as_type(images.astype(np.float32) @ np.array(weights, np.float32)[:, None], images.dtype.name)


def _gaussian(images: np.ndarray, sigma: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    return as_type(gaussian_filter(images, (0, sigma, sigma, 0), output=np.float32, mode="nearest"), images.dtype.name)


def _pad(planes: np.ndarray, mode: str) -> np.ndarray:
    return np.pad(planes, ((0, 0), (1, 1), (1, 1)), mode)  # type: ignore[call-overload]


def _outlines(images: np.ndarray, threshold: float, patch: Shape | None = None) -> np.ndarray:
    """Canny's detector without hysteresis, in integers and on the whole batch at once."""
    grey, side = to_grey(images), min(patch or images.shape[1:3])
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


def _blur(images: np.ndarray, share: float, pixels: float, patch: Shape | None = None) -> np.ndarray:
    return _gaussian(images, pixels or share * min(patch or images.shape[1:3]))


def _with_holes(images: np.ndarray, holes: np.ndarray) -> np.ndarray:
    return np.where(holes[..., None], images.dtype.type(HOLE if images.dtype == np.uint8 else 0), images)


def _mask_centre(images: np.ndarray, share: float, patch: Shape | None = None) -> np.ndarray:
    height, width = patch or images.shape[1:3]
    top, left = (min(round(side * (1 - share) / 2), (side - 1) // 2) for side in (height, width))
    hole = np.zeros((height, width), bool)
    hole[top : height - top, left : width - left] = True
    return _with_holes(images, repeated(hole, images.shape[1:3]))


def _mask(images: np.ndarray, masks: Masks, rngs: Generators, patch: Shape | None = None) -> np.ndarray:
    draw = masks.cropped if patch else masks.stretched
    return _with_holes(images, np.stack([draw(rng, images.shape[1:3]) for rng in rngs]))


def _units(values: Values) -> tuple[np.ndarray, np.ndarray]:
    """For each channel of a measurement: what 0 stands for in the files' units, and how many of them make 1."""
    low, span = values.low_and_span()
    return low + span / 2, span / 2


def _as_saved(images: np.ndarray, values: Values) -> np.ndarray:
    """Floats on a batch's scale, as a file of the data's type would hold them."""
    if values.is_bytes or values.dtype.startswith("float"):
        return as_type(images, "uint8" if values.is_bytes else "float32")
    middle, unit = _units(values)
    return ((as_type(images * unit + middle, values.dtype) - middle) / unit).astype(np.float32)


def _shrink(images: np.ndarray, scale: float, values: Values = _PICTURE) -> np.ndarray:
    return _as_saved(resized(images, scaled(images.shape[1:], 1 / scale), values), values)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Looking up 16 random bits here takes half as long as NumPy's normal draws."""
    from scipy.special import ndtri

    return ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


def _add_noise(images: np.ndarray, sigma: tuple[float, float], rngs: Generators, values: Values) -> np.ndarray:
    widest = max(high - low for low, high in values.bounds(1))
    units = f"In data.degrade, sigma is in the data's own units, which span only {widest:g}."
    require(sigma[1] <= widest, f"{units} Give one such as {widest / 10:.2g}, not {sigma[1]:g}.")
    noisy, unit = np.empty_like(images), 1 if values.is_bytes else _units(values)[1]
    for image, row, rng in zip(images, noisy, rngs, strict=True):
        spread = np.asarray(rng.uniform(*sigma) / unit, np.float32)
        bits = rng.bit_generator.random_raw(-(-image.size // 4)).view(np.uint16)[: image.size]
        drawn = _normal_quantiles().take(bits, mode="wrap").reshape(image.shape)
        drawn *= spread
        drawn += image
        row[:] = _as_saved(drawn, values)
    return noisy


def _compress(images: np.ndarray, quality: tuple[float, float], rngs: Generators) -> np.ndarray:
    from imagecodecs import jpeg8_decode, jpeg8_encode  # Pillow's pixels, in a third of its time on a patch

    fits = images.dtype == np.uint8 and images.shape[-1] in (1, 3)
    require(fits, "jpeg holds only 8-bit grey or colour pictures. Choose another data.degrade for this data.")
    compressed = np.empty_like(images)
    for image, row, rng in zip(images, compressed, rngs, strict=True):
        drawn = int(rng.integers(int(quality[0]), int(quality[1]), endpoint=True))
        row[:] = np.atleast_3d(jpeg8_decode(jpeg8_encode(np.ascontiguousarray(image), drawn)))
    return compressed


def _ends(span: Span, name: str, least: float, most: float, example: str) -> tuple[float, float]:
    ends = tuple(span) if isinstance(span, tuple | list) else (span, span)
    numbers = len(ends) == 2 and all(type(end) in (int, float) for end in ends)
    limits = f"from {least:g} to {most:g}" if most < np.inf else f"of at least {least:g}"
    message = f"In data.degrade, {name} must be a number {limits}, or a range such as {example}, not {span!r}."
    require(numbers and least <= ends[0] <= ends[1] <= most, message)
    return ends[0], ends[1]


def outlines(threshold: float = 0.3) -> Degradation:
    """Thin white edges on black, where the gradient is at least `threshold` of the image's strongest."""
    require(0 <= threshold <= 1, f"In data.degrade, threshold must be from 0 to 1, not {threshold}.")
    return Link(functools.partial(_outlines, threshold=threshold), fixed=True)


def greyscale() -> Degradation:
    return Link(to_grey, fixed=True, shared="luminance")


def blur(sigma: float = 0.06, pixels: float = 0.0) -> Degradation:
    """A Gaussian blur; `sigma` is a share of an image's or a patch's shorter side, unless `pixels` gives it."""
    fix = f"For a width in pixels, write blur(pixels={abs(sigma):g})."
    require(0 < sigma < 1, f"In data.degrade, sigma is a share of the image's side, such as 0.06, not {sigma}. {fix}")
    require(0 <= pixels <= 1000, f"In data.degrade, pixels must be from 0 to 1000, not {pixels}.")
    return Link(functools.partial(_blur, share=sigma, pixels=pixels), fixed=True, any_colours=True)


def masked_centre(share: float = 0.5) -> Degradation:
    """A mid-grey rectangle over `share` of each side."""
    require(0 < share <= 1, f"In data.degrade, share must be above 0 and at most 1, not {share}.")
    return Link(functools.partial(_mask_centre, share=share), shared="unmasked")


def masked(path: str, holes: str = "white") -> Degradation:
    """Mid-grey in the holes of a mask, which is that file, or is drawn from that folder."""
    require(holes in ("white", "black"), f"In data.degrade, holes must be 'white' or 'black', not {holes!r}.")
    return Link(functools.partial(_mask, masks=Masks(path, holes)), shared="unmasked")


def downsample(scale: float = 4) -> Degradation:
    """So many times smaller, by Pillow's antialiased bicubic, and rounded to the data's type."""
    require(scale > 1, f"In data.degrade, downsample takes how many times to shrink, such as 4, not {scale}.")
    return Link(functools.partial(_shrink, scale=scale), scale, fixed=True, any_colours=True)


def noise(sigma: Span = 25) -> Degradation:
    """Gaussian, with `sigma` in the files' units, and rounded and clipped to their type."""
    return Link(functools.partial(_add_noise, sigma=_ends(sigma, "sigma", 0, np.inf, "(5, 50)")), any_colours=True)


def jpeg(quality: Span = 10) -> Degradation:
    """Saved as libjpeg does by default, with colour at half the resolution, and read again."""
    return Link(functools.partial(_compress, quality=_ends(quality, "quality", 1, 100, "(10, 40)")), any_colours=True)


def made_from(degrade: Degradation, shape: tuple[int, int, int], values: Values) -> tuple[int, Values]:
    """The channels and values of the sources that it makes from such targets."""
    link = degrade if isinstance(degrade, Link) else Link(degrade)
    given, channels = values.for_batch(np.zeros((1, *shape), values.dtype)), shape[-1]
    made = link(given, rngs=[np.random.default_rng(0)], values=values, patch=None)
    fits = made.ndim == 4 and made.shape[:3] == (1, *scaled(shape, 1 / link.scale))
    found = f"data.degrade made {made.dtype} {made.shape} of {given.dtype} {given.shape}."
    require(fits and made.dtype in (given.dtype, np.uint8), f"{found} It must keep the type, the height and the width.")
    if link.scale != 1 and values.kind == "ids" and (made.dtype, made.shape[-1]) == (given.dtype, channels):
        return channels, values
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
        "masked": masked,
        "downsample": downsample,
        "noise": noise,
        "jpeg": jpeg,
    }
)
