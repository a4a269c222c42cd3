"""A listing's split → a Dataset of pixels."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from etils import epath
from tqdm import tqdm

from common.data import Batch, DataSpec
from input_pipeline import buckets, images
from input_pipeline.dataset import Dataset, digests_of, in_memory, stack, take
from input_pipeline.images import CENTRE, BadFile, Fit, ImageFile, Shape, TooLarge
from input_pipeline.sources.captions import read_caption
from input_pipeline.sources.listing import Listing, Split

T = TypeVar("T")

CHECK_UP_TO = 2000  # examples; a larger split would delay every start, so its bad files are skipped as they come
KEEP_UP_TO = 2**30  # bytes of pixels
DIGESTED_BYTES = 2**22  # from the start of a file


def count_channels(listing: Listing, train: Split, key: str) -> int:
    """1 if all the training images are stored as grey. It reads headers until one is not."""
    if listing.arrays:
        return listing.arrays[key].shape[-1]
    for index in train.values():
        with contextlib.suppress(BadFile):
            if isinstance(image := listing.example(index)[key], np.ndarray):
                return image.shape[-1]
            if not images.is_grey(image):
                return 3
    return 1


def _load(listing: Listing, spec: DataSpec, fit: Fit, index: int, shape: Shape, place: Any = CENTRE) -> dict[str, Any]:
    example = listing.example(index)
    if isinstance(example["image"], np.ndarray):
        channels = {"image": spec.channels, "source": spec.source_channels}
        return example | {k: images.fit_array(example[k], n, fit, shape, place) for k, n in channels.items() if n}
    target = images.decode(example["image"], spec.channels)
    example["image"] = images.to_array(fit(target, shape, place))
    if "source" in example:
        # At its target's size, a source gets the very same crop.
        source = images.decode(example["source"], spec.source_channels).resize(target.size, images.BICUBIC)
        example["source"] = images.to_array(fit(source, shape, place))
    if "label" in example:
        example["label"] = np.int32(example["label"])
    if isinstance(example.get("caption"), os.PathLike):
        example["caption"] = read_caption(example["caption"])
    return example


def _survey(split: Split, look: Callable[[int], T]) -> tuple[dict[str, T], dict[str, str]]:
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
        arrays = {key: column[indices[row]] for key, column in (listing.arrays or {}).items()}
        return digests_of({key: stored(value) for key, value in (listing.example(indices[row]) | arrays).items()})

    return digests


def _fit_arrays(rows: Batch, spec: DataSpec, fit: Fit) -> Batch:
    if rows["image"].shape[1:] == (spec.height, spec.width, spec.channels):
        return rows
    fitted = np.empty((len(rows["image"]), spec.height, spec.width, spec.channels), np.uint8)
    for row, pixels in zip(fitted, rows["image"], strict=True):
        row[:] = images.fit_array(pixels, spec.channels, fit, (spec.height, spec.width), CENTRE)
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
        size = len(split) * spec.height * spec.width * (spec.channels + spec.source_channels)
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

    def content() -> Any:
        return [listing.version] if listing.version else _file_stamps(listing, indices)

    dataset = Dataset(spec, list(split), fetch, "files", content, _digester(listing, split))
    dataset = dataclasses.replace(dataset, bad_files=left_out, read_through=read_through)
    return dataclasses.replace(dataset, buckets=_sort_into_buckets(listing, split, shapes)) if shapes else dataset


def _sort_into_buckets(listing: Listing, split: Split, shapes: Sequence[Shape]) -> dict[Shape, np.ndarray]:
    def shape_of(index: int) -> Shape:
        try:
            image = listing.example(index)["image"]
            return image.shape[:2] if isinstance(image, np.ndarray) else images.upright_shape(image)
        except BadFile:
            return 0, 0

    found = np.array(list(_survey(split, shape_of)[0].values())).reshape(-1, 2)
    readable = found.all(1)
    # Bad files join a bucket that has good ones, and are skipped and counted there like any other.
    found[~readable] = found[readable][0] if readable.any() else 1
    chosen = buckets.nearest(found, shapes)
    return {shapes[bucket]: np.flatnonzero(chosen == bucket) for bucket in np.unique(chosen)}
