"""config.data → Dataset."""

import dataclasses
import functools
import inspect
import os
import re
from typing import Any

import jax
from ml_collections import ConfigDict

from common.choices import Choice, Table, choose, parse, parse_sum
from common.config import sides
from common.data import DataSpec
from common.errors import UserError, require, unknown
from common.storage.files import is_remote
from input_pipeline import bad_files, chains, relations, scales, shards
from input_pipeline.dataset import Dataset
from input_pipeline.decoding import decode_for_patches, decode_split
from input_pipeline.images import FITS, PATCHES, Shape
from input_pipeline.sources import arrays, catalogue, folders, migration, pairing, pairs, suggestions
from input_pipeline.sources.files import before_wildcards, expand
from input_pipeline.sources.held_out import hold_out
from input_pipeline.sources.listing import Listing, Parts, Split
from input_pipeline.sources.splits import split_by_folder

SPLITS = ("train", "held_out")
SOURCES = Table[Listing](
    {
        "digits": catalogue.digits,
        "fashion_mnist": catalogue.fashion_mnist,
        "photographs": catalogue.photographs,
        "tfds": catalogue.tfds,
        "pairs": pairs.pairs,
        "side_by_side": pairs.side_by_side,
        "columns": pairing.columns,
        arrays.SOURCE: arrays.absent,
    }
)
BUILT_IN = ("digits", "fashion_mnist", "photographs")
_PATH_ARGUMENTS = ("path", "folder", "data_dir", "sources", "targets")


def bucket_shapes(data: ConfigDict) -> list[Shape]:
    return sorted({sides(bucket, "Each of data.buckets") for bucket in data.buckets})


def _check(data: ConfigDict) -> None:
    require(data.source, "There is no data to read: set --config.data.source=PATH.")
    if data.fit not in (*FITS, PATCHES):
        raise unknown("data.fit", data.fit, (*FITS, PATCHES))
    chains.links(data.degrade)
    if data.fit == PATCHES:
        require(
            not data.buckets, "Patches have one shape, data.image_size. Set data.buckets to (), or another data.fit."
        )
        fix = "Set data.source to the original images, or take the prepared ones with --config.data.fit=crop."
        require(not is_prepared(data.source), f"{data.source} was resized by prepare, so it has no patches. {fix}")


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


def _absolute(path: str, directory: str) -> str:
    return path if not path or is_remote(path) else os.path.join(directory, os.path.expanduser(path))


def anchored(source: str, directory: str) -> str:
    """The same source, with its relative paths starting at `directory`."""
    absolute = functools.partial(_absolute, directory=directory)
    if os.path.exists(absolute(source)) or not (call := _call(source)):
        return absolute(source)
    arguments = (f"{key}={absolute(str(x)) if key in _PATH_ARGUMENTS else x!r}" for key, x in call[1].items())
    return f"{call[0]}({', '.join(arguments)})" if call[1] else source


def anchored_masks(degrade: str, directory: str) -> str:
    """The same for a stored data.degrade, whose masks are taken from `directory` if they are still there."""

    def anchor(choice: Choice) -> Choice:
        path = _absolute(str(choice.kwargs.get("path", "")), directory)
        found = path and before_wildcards(expand(path))[0].exists()
        return choice._replace(kwargs=choice.kwargs | {"path": path}) if found else choice

    stored = parse_sum(degrade, "data.degrade")
    return degrade if (choices := list(map(anchor, stored))) == stored else " + ".join(map(str, choices))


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
        degrade = chains.names(data.degrade)[0]
        if _has_old_rules(data):
            return migration.folder(data.source, degrade)
        return folders.folder(data.source, degrade, data.condition, data.splits, data.fit == PATCHES)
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
    return _surveyed(data, dataclasses.replace(listing, parts=parts, is_settled=True), parts.train, known)


def _surveyed(data: ConfigDict, listing: Listing, train: Split, known: DataSpec | None) -> Listing:
    listing = dataclasses.replace(listing, found=scales.surveyed(data, listing, train, known))
    if not listing.paired:
        return listing
    if known:
        return dataclasses.replace(listing, relation=(known.scale, known.shared))
    spec = _spec(listing, (1, 1), None)
    spec = dataclasses.replace(spec, scale=relations.scale_of(listing, train, spec, data.fit == PATCHES))
    return dataclasses.replace(listing, relation=(spec.scale, relations.shared_by(listing, train, spec)))


def _spec(listing: Listing, shape: Shape, known: DataSpec | None) -> DataSpec:
    found, (scale, shared) = listing.found or {}, listing.relation
    sources = found["source"].channels if listing.paired else 0
    spec = DataSpec(*shape, found["image"].channels, listing.class_names, sources, listing.captioned)
    spec = dataclasses.replace(spec, scale=scale, shared=shared)
    return spec.with_values(scales.values_of(known) | {key: side.values for key, side in found.items()})


def open_originals(
    data: ConfigDict, split: str, check: bool = True, listing: Listing | None = None, known: DataSpec | None = None
) -> Dataset:
    """A split as it is stored, without the sources that data.degrade makes. It keeps the values of a `known` run."""
    _check(data)
    shape = sides(data.image_size) if data.image_size else None
    shapes, flip, turn = bucket_shapes(data), data.flip and split == "train", data.turn and split == "train"
    if is_prepared(data.source):
        wanted = {"image_size": shape, "channels": data.channels}
        wanted = {field: value for field, value in wanted.items() if value} | {"buckets": shapes}
        dataset = scales.of_prepared(shards.open_shards(expand(data.source), split, wanted, flip), data, known)
        latents = f"The latents in {data.source} cannot be turned. Set --config.data.turn=False."
        require(not turn or "autoencoder" not in dataset.encoders, latents)
        return dataclasses.replace(dataset, workers=data.workers, turn=turn)

    listing, parts = list_splits(data, listing)
    if not (shape := shape or listing.shape):
        raise UserError(f"{data.source} has no size of its own. Set --config.data.image_size.")
    require(not (shapes and listing.arrays), f"The images of {data.source} have one shape. Set data.buckets to ().")
    listing = listing if listing.found else _surveyed(data, listing, parts.train, known)
    spec, examples = _spec(listing, shape, known), parts.train if split == "train" else parts.held_out
    if data.fit == PATCHES:
        if listing.paired:
            relations.require_scale(listing, examples, spec)
        dataset = decode_for_patches(listing, examples, spec, not listing.paired and data.degrade != "none")
    else:
        dataset = decode_split(listing, examples, spec, FITS[data.fit], shapes, check)
    if not _has_old_rules(data):
        bad_files.require_readable(dataset, listing, examples, split == "train", data.source)
    bad_files.report_left_out(dataset := bad_files.without_unreadable_buckets(dataset))
    require(len(dataset) or split != "train", f"No image in {data.source} can be read. Replace the files named above.")
    surveyed = (note for side in (listing.found or {}).values() for note in side.notes)
    notes, settings = (*parts.notes, *listing.notes, *surveyed, *dataset.notes), f"{data.fit} {shapes}"
    return dataclasses.replace(dataset, flip=flip, turn=turn, workers=data.workers, settings=settings, notes=notes)


def _meant_outlines(dataset: Dataset, data: ConfigDict) -> bool:
    """As `auto` did for the runs and the prepared data of format 1."""
    prepared = shards.read_manifest(expand(data.source))["settings"] if dataset.storage == "shards" else {}
    return _has_old_rules(data) or chains.names(prepared.get("data.degrade", "none")) == ["auto"]


def with_degradation(dataset: Dataset, data: ConfigDict) -> Dataset:
    spec, name = dataset.spec, chains.names(data.degrade)[0]
    if spec.source_channels:
        message = f"{data.source} has its own pairs, which data.degrade={data.degrade} would replace. Set it to auto."
        require(name in ("none", "auto"), message)
    if spec.source_channels or not chains.links(data.degrade):
        return dataset
    if name == "auto":
        message = f"{data.source} has no pairs. Give data that has, or add, {suggestions.DEGRADE}"
        require(_meant_outlines(dataset, data), message)
    if dataset.storage == "shards":
        has_pixels = "image" in shards.read_manifest(expand(data.source))["report"]["keys"]
        require(has_pixels, f"{data.source} has no pixels to make pairs from. Prepare it again, keeping them.")
    chain = chains.Chain.of(data.degrade, spec, bool(dataset.patches))
    spec = DataSpec(spec.height, spec.width, spec.channels, (), chain.channels, False, spec.values, chain.values)
    spec = dataclasses.replace(spec, scale=chain.scale, shared=chain.shared)
    dataset = dataclasses.replace(dataset, spec=spec, degrade=chain, settings=f"{dataset.settings} {data.degrade}")
    if data.recolour and spec.channels in (1, 3) and spec.values.is_bytes and spec.values.kind != "ids":
        dataset = dataclasses.replace(dataset, recolour=all(stage.link.any_colours for stage in chain.stages))
    if not dataset.patches:
        return dataset
    patches = dataset.patches.degraded(chain, spec)
    return dataclasses.replace(dataset, patches=patches, fetch=patches.fetch, degrade=patches.each)


def open_dataset(
    data: ConfigDict, split: str = "train", listing: Listing | None = None, known: DataSpec | None = None
) -> Dataset:
    """The `train` or `held_out` split of what config.data describes, or of a `listing` in its place."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    dataset = with_degradation(open_originals(data, split, listing=listing, known=known), data)
    if known and dataset.patches:
        other = f"data.degrade={data.degrade} makes pairs of ×{dataset.spec.scale:g}, and the run is ×{known.scale:g}."
        require(dataset.spec.scale == known.scale, f"{other} Give one of the run's scale.")
    return dataset
