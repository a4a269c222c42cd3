"""A listing's split → a Dataset of pixels."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from etils import epath
from tqdm import tqdm

from common.data import Batch, DataSpec
from common.values import as_type
from input_pipeline import buckets, images, reading, relations
from input_pipeline.dataset import Dataset, digests_of, in_memory, stack, take
from input_pipeline.images import CENTRE, BadFile, Fit, ImageFile, Shape, TooLarge
from input_pipeline.patches import Patches, pixel_bytes
from input_pipeline.sources.captions import read_caption
from input_pipeline.sources.listing import Listing, Split, spaced

CHECK_UP_TO = 2000  # examples; a larger split would delay every start, so its bad files are skipped as they come
KEEP_UP_TO = 2**30  # bytes of pixels
DIGESTED_BYTES = 2**22  # from the start of a file


def _load(listing: Listing, spec: DataSpec, fit: Fit, index: int, shape: Shape, place: Any = CENTRE) -> dict[str, Any]:
    example, size = listing.example(index), None
    for key, (channels, values) in spec.sides.items():
        pixels = reading.decode(example[key], channels, values)
        size = size or images.shape_of(pixels)
        if images.shape_of(pixels) != size:  # at its target's size, a source gets the very same crop
            pixels = images.fitted(pixels, values, images.stretch, size)
        example[key] = images.to_array(images.fitted(pixels, values, fit, shape, place))
    return _with_conditions(example)


def _load_whole(listing: Listing, spec: DataSpec, index: int) -> dict[str, Any]:
    example = _stored(listing, index)
    for key, (channels, values) in spec.sides.items():
        pixels = images.to_array(reading.decode(example[key], channels, values))
        example[key] = values.for_batch(as_type(pixels, values.dtype))
    if spec.source_channels:
        name = listing.files[index] if listing.files else f"Example {listing.names[index]}"
        example["image"], example["source"] = relations.aligned(example, spec, name)
    return _with_conditions(example)


def _stored(listing: Listing, index: int) -> dict[str, Any]:
    return listing.example(index) | {key: column[index] for key, column in (listing.arrays or {}).items()}


def _with_conditions(example: dict[str, Any]) -> dict[str, Any]:
    if "label" in example:
        example["label"] = np.int32(example["label"])
    if isinstance(example.get("caption"), os.PathLike):
        example["caption"] = read_caption(example["caption"])
    return example


def _survey[T](split: Split, look: Callable[[int], T]) -> tuple[dict[str, T], dict[str, str]]:
    """What `look` finds for each good example, and what is wrong with each bad one."""

    def attempt(index: int) -> T | BadFile:
        try:
            return look(index)
        except BadFile as error:
            return error

    found, bad, indices = {}, {}, list(split.values())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chunks = (pool.map(attempt, indices[start : start + 256]) for start in range(0, len(indices), 256))
        results = (result for chunk in chunks for result in chunk)
        for name, result in zip(tqdm(split, "Checking images", delay=2, leave=False), results, strict=True):
            if isinstance(result, TooLarge):
                raise result
            if isinstance(result, BadFile):
                bad[name] = str(result)
            else:
                found[name] = result
    return found, bad


def _file_stamps(listing: Listing, indices: np.ndarray) -> Iterator[Any]:
    for index in indices:
        for key, value in listing.example(index).items():
            if isinstance(value, ImageFile | os.PathLike):
                path, half = (value.path, value.half) if isinstance(value, ImageFile) else (value, None)
                with contextlib.suppress(OSError):  # a broken link
                    status = epath.Path(path).stat()
                    yield key, half, status.length, status.mtime
            else:
                yield value


def _content(listing: Listing, indices: np.ndarray) -> Callable[[], Iterable[Any]]:
    return lambda: [listing.version] if listing.version else _file_stamps(listing, indices)


def _digester(listing: Listing, split: Split) -> Callable[[int], list[str]]:
    indices = np.array(list(split.values()), int)

    def stored(value: Any) -> bytes:
        if isinstance(value, ImageFile) and value.content is not None:
            return value.content
        if isinstance(value, ImageFile | os.PathLike):
            with contextlib.suppress(OSError), epath.Path(getattr(value, "path", value)).open("rb") as file:
                return file.read(DIGESTED_BYTES)
            return b""
        return value.tobytes() if isinstance(value, np.ndarray) else str(value).encode(errors="surrogatepass")

    def digests(row: int) -> list[str]:
        return digests_of({key: stored(value) for key, value in _stored(listing, indices[row]).items()})

    return digests


def _fit_arrays(rows: Batch, spec: DataSpec, fit: Fit) -> Batch:
    if rows["image"].shape[1:] == (spec.height, spec.width, spec.channels):
        return rows
    shape = spec.height, spec.width
    fitted = np.empty((len(rows["image"]), *shape, spec.channels), np.uint8)
    for row, pixels in zip(fitted, rows["image"], strict=True):
        row[:] = images.to_array(
            images.fitted(reading.decode(pixels, spec.channels, spec.values), spec.values, fit, shape)
        )
    return rows | {"image": fitted}


def decode_split(
    listing: Listing, split: Split, spec: DataSpec, fit: Fit, shapes: Sequence[Shape], check: bool
) -> Dataset:
    """`shapes` are the buckets, if any. With `check`, a small split is read through now, and kept if it can be."""
    if listing.arrays:
        rows = take(listing.arrays, np.array(list(split.values()), int))
        return in_memory(spec, list(split), _fit_arrays(rows, spec, fit), _digester(listing, split))
    load = functools.partial(_load, listing, spec, fit)
    left_out: dict[str, str] = {}
    if read_through := check and len(split) <= CHECK_UP_TO:
        depth = sum(channels * np.dtype(values.dtype).itemsize for channels, values in spec.sides.values())
        size = len(split) * spec.height * spec.width * depth
        keep = size <= KEEP_UP_TO and not shapes and fit is not images.random_crop
        examples, left_out = _survey(split, lambda index: load(index, (spec.height, spec.width) if keep else (1, 1)))
        split = {name: split[name] for name in examples}
        if keep:
            kept = in_memory(spec, list(split), stack(list(examples.values())), _digester(listing, split))
            return dataclasses.replace(kept, bad_files=left_out)
    indices = np.array(list(split.values()), int)

    def fetch(rows: np.ndarray, shape: Shape, places: np.ndarray) -> tuple[Batch, dict[int, str]]:
        good, bad = [], {}
        for row, place in zip(rows, places, strict=True):
            try:
                good.append(load(indices[row], shape, place))
            except BadFile as error:
                bad[int(row)] = str(error)
        return stack(good), bad

    dataset = Dataset(spec, list(split), fetch, "files", _content(listing, indices), _digester(listing, split))
    dataset = dataclasses.replace(dataset, bad_files=left_out, read_through=read_through)
    buckets = _sort_into_buckets(listing, split, shapes, spec) if shapes else None
    return dataclasses.replace(dataset, buckets=buckets)


def decode_for_patches(listing: Listing, split: Split, spec: DataSpec, degraded: bool) -> Dataset:
    """A split that fits in memory is decoded now. Of any other, only headers are read."""
    load, eight_bit = functools.partial(_load_whole, listing, spec), spec.values.kind == "eight_bit"
    measured = spaced(split, CHECK_UP_TO)
    shapes, left_out = _survey(
        measured, lambda index: reading.header_shape(_stored(listing, index)["image"], spec.channels, eight_bit)
    )
    areas = np.prod(list(shapes.values()) or [(spec.height, spec.width)], 1)
    sizes = np.maximum(areas * max(1, spec.scale**-2), spec.height * spec.width) * pixel_bytes(spec) * (1 + degraded)
    read_through = len(split) <= CHECK_UP_TO or bool(listing.arrays)
    if kept := bool(read_through and sizes.mean() * len(split) <= KEEP_UP_TO):
        examples, left_out = _survey(split, load)
    left_out = left_out if read_through else {}
    split = {name: index for name, index in split.items() if name not in left_out}
    names, indices = list(split), np.array(list(split.values()), int)
    whole = list(examples.values()).__getitem__ if kept else lambda row: load(indices[row])
    patches = Patches(spec, names, whole, np.median(areas) / (spec.height * spec.width), int(sizes.mean()), kept)
    content = listing.arrays.values if listing.arrays else _content(listing, indices)
    storage: Literal["memory", "files"] = "memory" if kept else "files"
    dataset = Dataset(spec, names, patches.fetch, storage, content, _digester(listing, split), patches=patches)
    notes = patches.notes([name for name, (h, w) in shapes.items() if h < spec.height or w < spec.width], len(shapes))
    return dataclasses.replace(dataset, bad_files=left_out, read_through=read_through, scales=False, notes=notes)


def _sort_into_buckets(
    listing: Listing, split: Split, shapes: Sequence[Shape], spec: DataSpec
) -> dict[Shape, np.ndarray]:
    def shape_of(index: int) -> Shape:
        try:
            return reading.upright_shape(
                listing.example(index)["image"], spec.channels, spec.values.kind == "eight_bit"
            )
        except BadFile:
            return 0, 0

    found = np.array(list(_survey(split, shape_of)[0].values())).reshape(-1, 2)
    readable = found.all(1)
    # Bad files join a bucket that has good ones, and are skipped and counted there like any other.
    found[~readable] = found[readable][0] if readable.any() else 1
    chosen = buckets.nearest(found, shapes)
    return {shapes[bucket]: np.flatnonzero(chosen == bucket) for bucket in np.unique(chosen)}
