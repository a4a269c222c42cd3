"""config.data → Dataset."""

import dataclasses
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from common.choices import Choice, Table, choose, parse
from common.config import sides
from common.data import DataSpec
from common.errors import UserError, require, unknown
from common.log import log, log_once
from common.storage.files import is_remote
from input_pipeline import images, shards
from input_pipeline.dataset import Dataset
from input_pipeline.decoding import count_channels, decode_split
from input_pipeline.degradations import DEGRADATIONS
from input_pipeline.images import FITS, ImageFile, Shape
from input_pipeline.sources import arrays, catalogue, folders
from input_pipeline.sources.files import before_wildcards, expand, find_images
from input_pipeline.sources.listing import Listing, splits

SPLITS = ("train", "held_out")
SOURCES = Table[Listing](
    {
        "digits": catalogue.digits,
        "fashion_mnist": catalogue.fashion_mnist,
        "tfds": catalogue.tfds,
        "pairs": folders.pairs,
        "side_by_side": folders.side_by_side,
        arrays.SOURCE: arrays.absent,
    }
)
BUILT_IN = ("digits", "fashion_mnist")
_PATH_ARGUMENTS = ("folder", "data_dir", "sources", "targets")


def bucket_shapes(data: ConfigDict) -> list[Shape]:
    return sorted({sides(bucket, "Each of data.buckets") for bucket in data.buckets})


def _check(data: ConfigDict) -> None:
    require(data.source, "There is no data to read: set --config.data.source=PATH.")
    if data.fit not in FITS:
        raise unknown("data.fit", data.fit, FITS)
    choose(DEGRADATIONS, data.degrade, "data.degrade")


def is_prepared(source: str) -> bool:
    return (expand(source) / shards.MANIFEST).exists()


def is_choice(source: str) -> bool:
    return source.partition("(")[0] in SOURCES and not expand(source).exists()


def _call(source: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the named arguments of a source that is a choice."""
    if source.partition("(")[0] not in SOURCES:
        return None
    name, args, kwargs = parse(source, "data.source")
    return name, dict(zip(inspect.signature(SOURCES[name]).parameters, args, strict=False)) | kwargs


def anchored(source: str, directory: str) -> str:
    """The same source, with its relative paths starting at `directory`."""

    def absolute(path: str) -> str:
        return path if not path or is_remote(path) else os.path.join(directory, os.path.expanduser(path))

    if os.path.exists(absolute(source)) or not (call := _call(source)):
        return absolute(source)
    arguments = (f"{key}={absolute(str(x)) if key in _PATH_ARGUMENTS else x!r}" for key, x in call[1].items())
    return f"{call[0]}({', '.join(arguments)})" if call[1] else source


def is_there(source: str) -> bool:
    """Whether its folders exist, up to their wildcards."""
    if expand(source).exists() or not (call := _call(source)):
        return expand(source).exists()
    paths = (expand(path) for key, path in call[1].items() if key in _PATH_ARGUMENTS)
    return all(before_wildcards(path)[0].exists() for path in paths)


def _list(data: ConfigDict) -> Listing:
    if expand(data.source).exists() and data.get("layout"):
        name, args, kwargs = parse(data.layout, "data.layout")
        args, kwargs = jax.tree.map(
            lambda x: x.replace("PATH", data.source) if isinstance(x, str) else x, (args, kwargs)
        )
        return choose(SOURCES, str(Choice(name, args, kwargs)), "data.layout")
    if expand(data.source).exists():
        return folders.folder(data.source, parse(data.degrade, "data.degrade").name)
    if data.source in SOURCES or re.fullmatch(r"\w+\(.*", data.source, re.DOTALL):
        return choose(SOURCES, data.source, "data.source")
    hint = unknown("name", data.source, SOURCES) if data.source.isidentifier() else "Check the path."
    raise UserError(f"data.source {data.source} does not exist. {hint}")


def open_originals(data: ConfigDict, split: str, check: bool = True, listing: Listing | None = None) -> Dataset:
    """A split as it is stored, without the sources that data.degrade makes."""
    _check(data)
    shape = sides(data.image_size) if data.image_size else None
    shapes, flip = bucket_shapes(data), data.flip and split == "train"
    if is_prepared(data.source):
        wanted = {"image_size": shape, "channels": data.channels}
        wanted = {field: value for field, value in wanted.items() if value} | {"buckets": shapes}
        return dataclasses.replace(shards.open_shards(expand(data.source), split, wanted, flip), workers=data.workers)

    listing = listing or _list(data)
    if not (shape := shape or listing.shape):
        raise UserError(f"{data.source} has no size of its own. Set --config.data.image_size.")
    require(not (shapes and listing.arrays), f"The images of {data.source} have one shape. Set data.buckets to ().")
    parts = splits(listing.names, data.held_out_share)
    require(parts["train"], f"All of {data.source} is held out. Put training images beside it, in train/.")
    channels = data.channels or count_channels(listing, parts["train"], "image")
    source_channels = (data.channels or count_channels(listing, parts["train"], "source")) if listing.paired else 0
    spec = DataSpec(*shape, channels, listing.class_names, source_channels, listing.captioned)
    dataset = decode_split(listing, parts[split], spec, FITS[data.fit], shapes, check)
    require(len(dataset) or split != "train", f"No image in {data.source} can be read. Replace the files named above.")
    return dataclasses.replace(dataset, flip=flip, workers=data.workers, settings=f"{data.fit} {shapes}")


def with_degradation(dataset: Dataset, data: ConfigDict) -> Dataset:
    degrade, spec = choose(DEGRADATIONS, data.degrade, "data.degrade"), dataset.spec
    name = parse(data.degrade, "data.degrade").name
    if spec.source_channels:
        message = f"{data.source} has its own pairs, which data.degrade={data.degrade} would replace. Set it to auto."
        require(name in ("none", "auto"), message)
    if spec.source_channels or degrade is None:
        return dataset
    if name == "auto":
        log_once(log.info, "%s has no pairs, so its images' outlines are the sources.", data.source)
    is_identity = degrade is DEGRADATIONS["greyscale"]() and spec.channels == 1
    require(not is_identity, f"The images of {data.source} are grey already. Choose another data.degrade.")
    if dataset.storage == "shards":
        has_pixels = "image" in shards.read_manifest(expand(data.source))["report"]["keys"]
        require(has_pixels, f"{data.source} has no pixels to make pairs from. Prepare it again, keeping them.")
    source_channels = degrade(np.zeros((1, 4, 4, spec.channels), np.uint8)).shape[-1]
    spec = DataSpec(spec.height, spec.width, spec.channels, source_channels=source_channels)
    return dataclasses.replace(dataset, spec=spec, degrade=degrade, settings=f"{dataset.settings} {data.degrade}")


def open_dataset(data: ConfigDict, split: str = "train", listing: Listing | None = None) -> Dataset:
    """The `train` or `held_out` split of what config.data describes, or of a `listing` in its place."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    return with_degradation(open_originals(data, split, listing=listing), data)


def read_sources(path: str, channels: int) -> Iterator[tuple[str, np.ndarray]]:
    """The name and pixels of each image in a file, folder or pattern, at its own size."""
    return read_images(find_images(str(path)), channels)


def read_images(found: dict[str, str], channels: int) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, images.to_array(images.decode(ImageFile(file), channels))) for name, file in found.items())


def channels_of(path: str) -> int:
    """1 if every image in a file, folder or pattern is stored as grey."""
    return 1 if all(images.is_grey(ImageFile(file)) for file in find_images(str(path)).values()) else 3
