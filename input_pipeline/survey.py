"""What the training images' numbers are: their channels, type and range, and whether they are ids."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from common.errors import UserError, require
from common.values import Rows, Values
from input_pipeline import reading
from input_pipeline.ids import Id, distinct, look_like_ids
from input_pipeline.images import BadFile, ImageFile, TooLarge
from input_pipeline.measurements import Header

Stored = ImageFile | np.ndarray

HEADERS = 256  # files whose type is read; a stray one among the rest is a bad file when it comes up
MOST_READ, LEAST_READ, VALUES_READ = 10_000, 32, 2**29  # for a range or the ids: images, and numbers in all of them
GLANCED_AT = 16  # images, to tell ids from pictures
MOST_IDS = 256  # that are listed
LOW_IDS = 64  # 8-bit ids that are all below this would look black on 0 to 255, so they get a range of their own


class Side(NamedTuple):
    """The targets or the sources of a training split, and what the config says of them."""

    is_source: bool = False
    channels: int = 0
    pixels: str = "auto"
    value_range: Sequence[float] | Sequence[Sequence[float]] = ()
    size: int = 0
    image: Callable[[int], Stored] = ().__getitem__  # by its row
    paired: bool = False  # so `channels` may be meant for the other side

    def flag(self, field: str) -> str:
        return f"--config.data.{'source_' * self.is_source}{field}"

    @property
    def name(self) -> str:
        return "sources" if self.is_source else "images"


class Found(NamedTuple):
    channels: int
    values: Values
    notes: tuple[str, ...] = ()


def survey(side: Side, known: Values | None = None) -> Found:
    """With `known`, a stored run's, only the channels are counted."""
    if known and known.ranges:
        return Found(len(known.ranges), known)
    if (known.kind if known else side.pixels) == "eight_bit":
        require(
            not side.value_range, f"Pixels that are eight_bit run from 0 to 255. Leave out {side.flag('value_range')}."
        )
        return Found(side.channels or _grey_or_colour(side, True), known or Values("eight_bit"))
    headers = list(_each(side, HEADERS, lambda image: (image, reading.header(image, side.channels))))
    if not headers:  # the bad files are named when they are read
        return Found(side.channels or 1, known or Values())
    dtype, notes = (known.dtype, ()) if known else _one_type(side, headers)
    usual = collections.Counter(header for _, header in headers).most_common(1)[0][0]
    channels, alpha, about_alpha = _channels(side, [header for _, header in headers], usual, dtype)
    if known:
        return Found(channels, known)
    format = "tif" if usual.format == "png" and dtype not in ("uint8", "uint16") else usual.format
    values = Values(dtype=dtype, format=format, planar=usual.planar, alpha=alpha)
    if dtype == "uint8" and (channels in (1, 3) or alpha):
        values = Values(alpha=alpha)  # a PNG holds all of it
    if side.pixels == "ids" or side.pixels == "auto" and _look_like_ids(side, channels, usual, values):
        values = dataclasses.replace(values, kind="ids")
        if side.pixels == "auto":
            fix = f"If they are not, set {side.flag('pixels')}=continuous."
            notes += (f"The {side.name} have few values, so they are ids, which resizing does not blend. {fix}",)
    if dtype != "uint8" or side.value_range or values.kind == "ids":
        values, about_range = _measured(side, channels, values, isinstance(headers[0][0], np.ndarray))
        notes += about_range
    return Found(channels, values, notes + about_alpha)


def _each[T](side: Side, count: int, look: Callable[[Stored], T], at_once: int = 32) -> Iterator[T]:
    """Of evenly spaced images, so the same on every host. Bad files are left to those who count them."""

    def attempt(row: int) -> list[T]:
        try:
            return [look(side.image(row))]
        except TooLarge:
            raise
        except BadFile:
            return []

    rows = np.unique(np.linspace(0, side.size - 1, min(count, side.size)).round().astype(int)).tolist()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for start in range(0, len(rows), at_once):
            for found in pool.map(attempt, rows[start : start + at_once]):
                yield from found


def _named(image: Stored) -> str:
    return image.path if isinstance(image, ImageFile) else "an array"


def _one_type(side: Side, headers: Sequence[tuple[Stored, Header]]) -> tuple[str, tuple[str, ...]]:
    counts = collections.Counter(header.dtype for _, header in headers)
    kinds = {"byte" if dtype == "uint8" else dtype.startswith("float") for dtype in counts}
    if len(kinds) == 1:
        return np.result_type(*counts).name, ()
    deep = [(image, header) for image, header in headers if header.dtype != "uint8"]
    if 2 * len(deep) <= len(headers):
        with contextlib.suppress(BadFile):
            for image, header in deep:
                reading.decode(image, header.colours, Values())
            return "uint8", (f"A few deeper files, such as {_named(deep[0][0])}, are read at the others' 8 bits.",)
    examples = {header.dtype: image for image, header in reversed(headers)}
    found = " and ".join(f"{dtype} ({_named(examples[dtype])})" for dtype in counts)
    fix = f"Convert them to one, or set {side.flag('pixels')}=eight_bit if each is a picture on its type's whole range."
    raise UserError(f"The {side.name} are of different types, so they may not share a scale: {found}. {fix}")


def _channels(side: Side, headers: Sequence[Header], usual: Header, dtype: str) -> tuple[int, bool, tuple[str, ...]]:
    """Their number, whether the last is opacity, and a note."""
    are_bands = usual.extra == "bands" or usual.extra == "doubtful" and not _looks_like_opacity(side, usual.channels)
    pictures = not are_bands and usual.colours in (1, 3)
    convertible = pictures and dtype == "uint8" and side.channels <= 4
    meant = not side.is_source and (not side.paired or side.channels in (usual.channels, usual.colours))
    if side.channels and (meant or convertible):
        marked = pictures or usual.format == "npy" and dtype == "uint8"  # an array cannot say
        alpha = (
            marked and side.channels in (2, 4) and (usual.format == "png" or _looks_like_opacity(side, side.channels))
        )
        return side.channels, alpha, ()
    if pictures:
        grey = all(header.colours == 1 for header in headers) and (
            dtype != "uint8" or _grey_or_colour(side, False) == 1
        )
        fix = "If that is a band, or is to be kept, set --config.data.channels=4."
        notes = (f"The last channel of the {side.name} is taken as alpha, and composited on white. {fix}",)
        return 1 if grey else 3, False, notes if usual.extra and usual.colours == 3 else ()
    counts = sorted({header.channels for header in headers})
    mixed = f"The {side.name} have different numbers of channels, {counts}. Convert them, or keep to one kind."
    require(len(counts) == 1, mixed)
    note = f"The last channel of the {side.name} is marked as alpha but does not look like it, so it is kept as a band."
    return usual.channels, False, (note,) if usual.extra == "doubtful" else ()


def _grey_or_colour(side: Side, eight_bit: bool) -> int:
    """1 if all the images are stored as grey. It reads headers until one is not."""
    for row in range(side.size):
        with contextlib.suppress(BadFile):
            if isinstance(image := side.image(row), np.ndarray):  # making each may be slow
                return image.shape[-1]
            if reading.header(image, eight_bit=eight_bit).colours > 1:
                return 3
    return 1


def _looks_like_opacity(side: Side, channels: int) -> bool:
    """Which is mostly all or nothing, and somewhere all."""

    def shares(image: Stored) -> tuple[float, float]:
        last = reading.as_stored(image, channels)[..., -1]
        return (last == 0).mean(), (last == 2 ** (8 * last.itemsize) - 1).mean()

    clear, opaque = np.mean(list(_each(side, GLANCED_AT, shares)) or [(0, 1)], 0)
    return bool(opaque > 0 and clear + opaque > 0.5)


def _look_like_ids(side: Side, channels: int, usual: Header, values: Values) -> bool:
    """Flat colours may be a drawing, so only a source's count, or a palette's."""
    given_as_floats = values.dtype.startswith("float") and isinstance(side.image(0), np.ndarray)  # in [−1, 1]
    if given_as_floats or values.alpha or not (channels == 1 or usual.palette or side.is_source):
        return False
    return look_like_ids(_each(side, GLANCED_AT, lambda image: reading.as_stored(image, channels), 1), usual.palette)


class _Measure(NamedTuple):
    extremes: np.ndarray  # [C, 2]
    bulk: np.ndarray  # [C, 2], without the rarest values and markers of no data
    ids: set[Id]
    on_eight_bits: bool  # floats in [−1, 1] that were made from a picture


def _measured(side: Side, channels: int, values: Values, in_python: bool) -> tuple[Values, tuple[str, ...]]:
    """`values` with its ranges and ids."""

    def measure(image: Stored) -> _Measure:
        planes = np.moveaxis(pixels := reading.as_stored(image, channels), -1, 0).reshape(channels, -1)
        some = planes[:, :: -(-planes.shape[1] // 4096) | 1].astype(np.float64)
        return _Measure(
            np.array([(plane.min(), plane.max()) for plane in planes]),
            np.array(list(map(_bulk, some))),
            distinct(pixels) if values.kind == "ids" else set(),
            in_python and np.allclose(levels := (some + 1) * 127.5, levels.round(), 0, 1e-3),
        )

    size = max(_each(side, 3, lambda image: reading.as_stored(image, channels).size), default=1)
    measures = list(_each(side, count := min(MOST_READ, max(LEAST_READ, VALUES_READ // size)), measure))
    if not measures:
        return dataclasses.replace(values, ranges=((0, 1),) * channels, extremes=(0, 1)), ()
    found, bulk = (_spanning([getattr(x, part) for x in measures]) for part in ("extremes", "bulk"))
    if values.alpha:
        found[-1] = 0, np.iinfo(values.dtype).max
    ids = sorted(set().union(*(x.ids for x in measures)))
    values = dataclasses.replace(values, ids=tuple(ids) if len(ids) <= MOST_IDS else ())
    if values.dtype == "uint8" and not side.value_range and (in_python or found.max() >= LOW_IDS):
        return values, ()
    ranges, notes = _as_rows(found), tuple[str, ...]()
    if side.value_range:
        ranges = _given(side, found)
    elif in_python and values.dtype.startswith("float") and np.abs(found).max() <= reading.OVERSHOOT:
        ranges = ((-1.0, 1.0),) * channels
        if found.min() >= 0:
            fix = f"If they are in [0, 1], pass 2 * images - 1, or set {side.flag('value_range')[9:]}=(0, 1)."
            notes = (f"No pixel of the {side.name} is negative, and black is −1. {fix}",)
        if channels in (1, 3) and values.kind != "ids" and all(x.on_eight_bits for x in measures):
            return Values(), notes
    elif values.kind != "ids" and (crowded := np.flatnonzero(_is_crowded(found, bulk))).size:
        (low, high), (usual_low, usual_high) = found[crowded[0]], bulk[crowded[0]]
        notes = (
            f"Channel {crowded[0]} of the {side.name} runs from {low:g} to {high:g}, but nearly all of it lies from "
            f"{usual_low:g} to {usual_high:g}. If the rest is hot pixels or no data, set {side.flag('value_range')}.",
        )
    elif count < side.size:
        fix = f"If others go beyond it, set {side.flag('value_range')}."
        notes = (f"The range is that of {count:,} of the {side.size:,} {side.name}. {fix}",)
    return dataclasses.replace(values, ranges=ranges, extremes=(found.min().item(), found.max().item())), notes


def _bulk(values: np.ndarray) -> np.ndarray:
    """A marker of no data may be common, but it is the lowest or the highest value."""
    inner = values[(values.min() < values) & (values < values.max())]
    return np.quantile(inner, (0.002, 0.998)) if inner.size else np.array([np.inf, -np.inf])


def _is_crowded(found: np.ndarray, bulk: np.ndarray) -> np.ndarray:
    whole, most = (np.subtract(x[:, 1], x[:, 0], dtype=np.float64) for x in (found, bulk))
    return (0 < most) & (most < whole / 10)


def _spanning(ranges: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([np.min(ranges, 0)[:, 0], np.max(ranges, 0)[:, 1]], 1)


def _as_rows(ranges: np.ndarray) -> Rows:
    return tuple(map(tuple, ranges.tolist()))


def given_ranges(side: Side, channels: int) -> Rows:
    given = np.reshape(side.value_range, (-1, 2))
    wrong = f"{side.flag('value_range')} has {len(given)} ranges for {channels} channels. Give one, or one for each."
    require(len(given) in (1, channels), wrong)
    return _as_rows(np.broadcast_to(given, (channels, 2)))


def _given(side: Side, found: np.ndarray) -> Rows:
    ranges = given_ranges(side, len(found))
    for (low, high), (least, most) in zip(ranges, found.tolist(), strict=True):
        outside = f"The {side.name} run from {least:g} to {most:g}, all outside {low:g} to {high:g}."
        require(least <= high and most >= low, f"{outside} Give {side.flag('value_range')} in the files' units.")
    return ranges
