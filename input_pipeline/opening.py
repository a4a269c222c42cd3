"""config.data → Dataset."""

import dataclasses
import inspect
import os
import re
from typing import Any

import jax
from ml_collections import ConfigDict

from common.choices import Choice, Table, choose, parse
from common.config import sides
from common.data import DataSpec
from common.errors import UserError, require, unknown
from common.storage.files import is_remote
from input_pipeline import bad_files, scales, shards
from input_pipeline.dataset import Dataset
from input_pipeline.decoding import decode_split
from input_pipeline.degradations import DEGRADATIONS, made_from
from input_pipeline.images import FITS, Shape
from input_pipeline.sources import arrays, catalogue, folders, migration, pairing, pairs, suggestions
from input_pipeline.sources.files import before_wildcards, expand
from input_pipeline.sources.held_out import hold_out
from input_pipeline.sources.listing import Listing, Parts
from input_pipeline.sources.splits import split_by_folder

SPLITS = ("train", "held_out")
SOURCES = Table[Listing](
    {
        "digits": catalogue.digits,
        "fashion_mnist": catalogue.fashion_mnist,
        "tfds": catalogue.tfds,
        "pairs": pairs.pairs,
        "side_by_side": pairs.side_by_side,
        "columns": pairing.columns,
        arrays.SOURCE: arrays.absent,
    }
)
BUILT_IN = ("digits", "fashion_mnist")
_PATH_ARGUMENTS = ("path", "folder", "data_dir", "sources", "targets")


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


def _has_old_rules(data: ConfigDict) -> bool:
    return data.rules == migration.RULES


def _list(data: ConfigDict) -> Listing:
    sources = {**SOURCES, **migration.SOURCES} if _has_old_rules(data) else SOURCES
    if expand(data.source).exists() and data.get("layout"):
        name, args, kwargs = parse(data.layout, "data.layout")
        args, kwargs = jax.tree.map(
            lambda x: x.replace("PATH", data.source) if isinstance(x, str) else x, (args, kwargs)
        )
        return choose(sources, str(Choice(name, args, kwargs)), "data.layout")
    if expand(data.source).exists():
        degrade = parse(data.degrade, "data.degrade").name
        if _has_old_rules(data):
            return migration.folder(data.source, degrade)
        return folders.folder(data.source, degrade, data.condition, data.splits)
    if data.source in SOURCES or re.fullmatch(r"\w+\(.*", data.source, re.DOTALL):
        return choose(sources, data.source, "data.source")
    hint = unknown("name", data.source, SOURCES) if data.source.isidentifier() else "Check the path."
    raise UserError(f"data.source {data.source} does not exist. {hint}")


def list_splits(data: ConfigDict, listing: Listing | None = None) -> tuple[Listing, Parts]:
    """Of a source that is not prepared."""
    try:
        listing = listing or _list(data)
    except FileNotFoundError as error:  # in a plugin's source
        raise UserError(f"Cannot read data.source {data.source}: {error}. Check the path.") from None
    if listing.parts and listing.is_settled:
        return listing, listing.parts
    if _has_old_rules(data):
        parts = migration.split(listing, data.held_out_share)
        require(parts.train, f"{data.source} has no training examples. Set data.source to the run's data.")
        return listing, parts
    own = listing.parts or split_by_folder(listing.names, data.splits, data.source)
    return listing, hold_out(listing, own, data.held_out_share)


def settled(data: ConfigDict, listing: Listing | None = None, known: DataSpec | None = None) -> Listing | None:
    """A listing from which to open both splits, with no second look at the files. Prepared data needs none."""
    _check(data)
    if is_prepared(data.source):
        return None
    listing, parts = list_splits(data, listing)
    return dataclasses.replace(
        listing, parts=parts, is_settled=True, found=scales.surveyed(data, listing, parts.train, known)
    )


def open_originals(
    data: ConfigDict, split: str, check: bool = True, listing: Listing | None = None, known: DataSpec | None = None
) -> Dataset:
    """A split as it is stored, without the sources that data.degrade makes. It keeps the values of a `known` run."""
    _check(data)
    shape = sides(data.image_size) if data.image_size else None
    shapes, flip = bucket_shapes(data), data.flip and split == "train"
    if is_prepared(data.source):
        wanted = {"image_size": shape, "channels": data.channels}
        wanted = {field: value for field, value in wanted.items() if value} | {"buckets": shapes}
        dataset = scales.of_prepared(shards.open_shards(expand(data.source), split, wanted, flip), data, known)
        return dataclasses.replace(dataset, workers=data.workers)

    listing, parts = list_splits(data, listing)
    if not (shape := shape or listing.shape):
        raise UserError(f"{data.source} has no size of its own. Set --config.data.image_size.")
    require(not (shapes and listing.arrays), f"The images of {data.source} have one shape. Set data.buckets to ().")
    found = listing.found or scales.surveyed(data, listing, parts.train, known)
    sources = found["source"].channels if listing.paired else 0
    spec = DataSpec(*shape, found["image"].channels, listing.class_names, sources, listing.captioned)
    spec = spec.with_values(scales.values_of(known) | {key: side.values for key, side in found.items()})
    examples = parts.train if split == "train" else parts.held_out
    dataset = decode_split(listing, examples, spec, FITS[data.fit], shapes, check)
    if not _has_old_rules(data):
        bad_files.require_readable(dataset, listing, examples, split == "train", data.source)
    bad_files.report_left_out(dataset := bad_files.without_unreadable_buckets(dataset))
    require(len(dataset) or split != "train", f"No image in {data.source} can be read. Replace the files named above.")
    notes = (*parts.notes, *listing.notes, *(note for side in found.values() for note in side.notes))
    return dataclasses.replace(dataset, flip=flip, workers=data.workers, settings=f"{data.fit} {shapes}", notes=notes)


def _meant_outlines(dataset: Dataset, data: ConfigDict) -> bool:
    """As `auto` did for the runs and the prepared data of format 1."""
    prepared = shards.read_manifest(expand(data.source))["settings"] if dataset.storage == "shards" else {}
    return _has_old_rules(data) or parse(prepared.get("data.degrade", "none"), "data.degrade").name == "auto"


def with_degradation(dataset: Dataset, data: ConfigDict) -> Dataset:
    degrade, spec = choose(DEGRADATIONS, data.degrade, "data.degrade"), dataset.spec
    name = parse(data.degrade, "data.degrade").name
    if spec.source_channels:
        message = f"{data.source} has its own pairs, which data.degrade={data.degrade} would replace. Set it to auto."
        require(name in ("none", "auto"), message)
    if spec.source_channels or degrade is None:
        return dataset
    if name == "auto":
        message = f"{data.source} has no pairs. Give data that has, or add, {suggestions.DEGRADE}"
        require(_meant_outlines(dataset, data), message)
    is_identity = degrade is DEGRADATIONS["greyscale"]() and spec.channels == 1
    require(not is_identity, f"The images of {data.source} are grey already. Choose another data.degrade.")
    if dataset.storage == "shards":
        has_pixels = "image" in shards.read_manifest(expand(data.source))["report"]["keys"]
        require(has_pixels, f"{data.source} has no pixels to make pairs from. Prepare it again, keeping them.")
    source_channels, source_values = made_from(degrade, (spec.height, spec.width, spec.channels), spec.values)
    spec = DataSpec(spec.height, spec.width, spec.channels, (), source_channels, False, spec.values, source_values)
    shared = {"greyscale": "luminance" * (spec.channels == 3), "masked_centre": "unmasked"}.get(name, "")
    spec = dataclasses.replace(spec, shared=shared)
    return dataclasses.replace(dataset, spec=spec, degrade=degrade, settings=f"{dataset.settings} {data.degrade}")


def open_dataset(
    data: ConfigDict, split: str = "train", listing: Listing | None = None, known: DataSpec | None = None
) -> Dataset:
    """The `train` or `held_out` split of what config.data describes, or of a `listing` in its place."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    return with_degradation(open_originals(data, split, listing=listing, known=known), data)
