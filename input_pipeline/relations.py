"""How the data's own sources relate to their targets: in size, and in what they keep of them."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from common.data import DataSpec
from common.errors import UserError
from configs import limits
from input_pipeline import reading
from input_pipeline.degradations import HOLE, to_grey
from input_pipeline.images import BadFile, ImageFile, Shape, to_array
from input_pipeline.resizing import period, resized, scaled
from input_pipeline.sources.listing import Listing, Split, spaced

SIZED, SIZED_FOR_PATCHES = 64, 2000  # pairs whose sizes are read; a stray one among the rest is a bad file
COMPARED = 16  # pairs, pixel by pixel
LUMA_TOLERANCE = 1.5  # grey levels: rounding, in whichever way


class Sizes(NamedTuple):
    """Of a pair. The sides are sorted, since a header may not say that its image is turned."""

    target: Shape
    source: Shape
    words: str

    def has(self, scale: float) -> bool:
        return has_scale(sorted(self.target), sorted(self.source), scale)


def has_scale(target: Sequence[int], source: Sequence[int], scale: float) -> bool:
    """Up to the pixel that rounding gives to or takes from the smaller, or what `cut_to_scale` would cut."""
    most = max(scale, 1, period(scale) - 1)
    return all(abs(t - s * scale) <= most for t, s in zip(target[:2], source[:2], strict=True))


def _sizes(listing: Listing, split: Split, spec: DataSpec, count: int) -> Iterator[Sizes]:
    for index in spaced(split, count).values():
        example, shapes, words = listing.example(index), [], []
        with contextlib.suppress(BadFile):
            for key, (channels, values) in spec.sides.items():
                shapes.append(reading.header_shape(image := example[key], channels, values.kind == "eight_bit"))
                name = image.path if isinstance(image, ImageFile) else f"{key} {index}"
                words.append("{} ({} × {})".format(name, *shapes[-1]))
            yield Sizes(shapes[0], shapes[1], " → ".join(reversed(words)))


def _simplest_scale(pair: Sizes) -> float | None:
    """×4 for 255 over 63. None if its height and its width have no ratio in common."""
    ratio = Fraction(max(pair.target), max(pair.source))
    above, power = max(ratio, 1 / ratio), 1 if ratio >= 1 else -1
    exact = [ratio] if above.denominator <= 4 and ratio * min(pair.source) == min(pair.target) else []
    near = [above.limit_denominator(most) ** power for most in (1, 2, 3, 4, 5, 10, 100, limits.SIDE)]
    return next((float(x) for x in exact + near if above <= limits.SCALE and pair.has(float(x))), None)


def _usual_scale(pairs: Sequence[Sizes]) -> float | None:
    """The one that most pairs have."""
    simplest = collections.Counter(filter(None, map(_simplest_scale, pairs)))
    likely = [scale for scale, _ in simplest.most_common(32)]
    return max(likely, key=lambda scale: sum(pair.has(scale) for pair in pairs), default=None)


def scale_of(listing: Listing, split: Split, spec: DataSpec, patches: bool) -> float:
    """The ratio of most pairs, or 1 if there is none."""
    pairs = list(_sizes(listing, split, spec, SIZED_FOR_PATCHES if patches else SIZED))
    scale = _usual_scale(pairs)
    return scale if scale and (patches or 2 * sum(pair.has(scale) for pair in pairs) > len(pairs)) else 1.0


def require_scale(listing: Listing, split: Split, spec: DataSpec) -> None:
    """Patches are not resized, so every pair must have the run's ratio."""
    pairs = list(_sizes(listing, split, spec, SIZED_FOR_PATCHES))
    if stray := next((pair for pair in pairs if not pair.has(spec.scale)), None):
        usual = next((f", as in {pair.words}" for pair in pairs if pair.has(spec.scale)), "")
        own = f"×{scale:g}" if (scale := _simplest_scale(stray)) else "no one ratio"
        fix = "Resize or remove such pairs, or train on whole images with --config.data.fit=crop."
        raise UserError(f"Patches need pairs of one ratio, ×{spec.scale:g}{usual}, but {stray.words} has {own}. {fix}")


def shared_by(listing: Listing, split: Split, spec: DataSpec) -> str:
    """What every pair that is compared keeps exactly, and one at least keeps without being two copies."""
    if spec.scale != 1 or not all(x.is_bytes and x.kind != "ids" for _, x in spec.sides.values()):
        return ""
    possible = {"luminance": spec.channels == 3 and spec.source_channels in (1, 3)}
    possible |= {"unmasked": spec.channels == spec.source_channels}
    shown = set[str]()
    for index in spaced(split, COMPARED).values():
        if not any(possible.values()):
            break
        example = listing.example(index)
        with contextlib.suppress(BadFile):
            image, source = (to_array(reading.decode(example[key], *side)) for key, side in spec.sides.items())
            if image.shape[:2] != source.shape[:2]:
                return ""
            step = -(-max(image.shape[:2]) // 512)
            image, source = image[::step, ::step], source[::step, ::step]
            error = np.abs(source.astype(np.int16) - to_grey(image))
            possible["luminance"] &= bool(error.max() <= LUMA_TOLERANCE)
            if possible["luminance"] and np.ptp(image, -1).max() > 4 * LUMA_TOLERANCE:
                shown.add("luminance")
            if possible["unmasked"]:
                changed = (image != source).any(-1)
                possible["unmasked"] = bool((source[changed] == HOLE).all())
                shown |= {"unmasked"} if changed.any() else set()
    return next((kind for kind in sorted(shown) if possible[kind]), "")


def aligned(pair: Mapping[str, np.ndarray], spec: DataSpec, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A target and a source that show the same area.

    Where their sizes leave a remainder, either the larger was cut before it was shrunk, or all of it was shrunk by a
    slightly different ratio. By the far edge these differ by pixels, so the one that matches better is taken.
    """
    image, source, scale = pair["image"], pair["source"], spec.scale
    if not has_scale(image.shape, source.shape, scale):
        sizes = "{} × {}, and its source {} × {}".format(*image.shape[:2], *source.shape[:2])
        raise BadFile(f"{name} is {sizes}, which is not the run's ratio of {scale:g}. Resize or remove the pair.")
    if image.shape[:2] == scaled(source.shape, scale):
        return image, source
    sides = zip(image.shape[:2], source.shape[:2], strict=True)
    height, width = (side - (round(side * scale) > larger) for larger, side in sides)
    if not min(height, width):
        raise BadFile(f"{name} is too small for a ratio of {scale:g}. Remove it.")
    down, across = scaled((height, width), scale)
    cut = image[:down, :across], source[:height, :width]

    def likeness(image: np.ndarray, source: np.ndarray) -> float:
        shrunk = resized(to_grey(image[None]), source.shape[:2], spec.values)
        ours, theirs = (x.ravel() - x.mean(dtype=np.float32) for x in (shrunk, to_grey(source)))
        return abs(float(ours @ theirs)) / max(float(np.linalg.norm(ours) * np.linalg.norm(theirs)), 1e-12)

    return (image, source) if likeness(image, source) > likeness(*cut) else cut
