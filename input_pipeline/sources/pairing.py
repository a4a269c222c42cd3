"""The pairs that a folder plainly has: in a table's columns, or in folders with names such as input/ and target/."""

import dataclasses
from collections.abc import Collection

from common.errors import UserError, require, unknown
from input_pipeline.sources import annotations, pairs, splits, suggestions
from input_pipeline.sources.annotations import Annotations
from input_pipeline.sources.contents import Contents, scan
from input_pipeline.sources.files import folder_of, some
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.words import SOURCE, TARGET, split_word, telling_words, words

FILE_NAME = "file_name"


def _side(name: str) -> str:
    """`source`, `target`, `a`, `b`, `c`, or nothing."""
    match telling_words(name):
        case [word] if word in SOURCE:
            return "source"
        case [word] if word in TARGET:
            return "target"
        case ["a" | "b" | "c" as letter]:
            return letter
    return ""


def _sides(contents: Contents) -> tuple[dict[str, str], dict[str, str]] | None:
    """name → file for sources and targets, where a name lacks its side: trainA/1 and trainB/1 are both train/1."""
    found: dict[str, tuple[str, str]] = {}
    for folder in set(map(folder_of, contents.images)):
        parts = folder.split("/")
        for depth in reversed(range(len(parts))):  # the innermost, since a wrapper may be called input/
            if side := _side(parts[depth]):
                word = split_word(parts[depth])
                parts[depth] = parts[depth][slice(*word.span)] if word else ""
                found[folder] = side, "".join(f"{part}/" for part in parts if part)
                break
    sides: dict[str, dict[str, str]] = {}
    for name, file in contents.images.items() if found else ():
        folder, _, stem = name.rpartition("/")
        side, prefix = found.get(folder, ("", ""))
        if side and sides.setdefault(side, {}).setdefault(prefix + stem, file) != file:
            return None  # two kinds of source, such as blur/ and noisy/
    for source, target in ("source", "target"), ("a", "b"):
        if source in sides and target in sides and "c" not in sides:  # A/, B/ and C/ are classes
            return sides[source], sides[target]
    return None


def _in_folders(contents: Contents) -> Listing:
    if not (sides := _sides(contents)):
        raise suggestions.no_pairs(contents, f"Found no pairs in {contents.path}.")
    listing = pairs.matched(*sides)
    if 2 * len(listing.names) < min(map(len, sides)) or not listing.names:  # as in CycleGAN's unaligned sets
        share = f"Only {len(listing.names):,} sources share their" if listing.names else "No source shares its"
        raise suggestions.no_pairs(contents, f"{share} name with a target: {pairs.mismatch(*sides)}.")
    source, target = (side[listing.names[0]].removeprefix(f"{contents.root}/") for side in sides)
    listing = listing.noting(f"Equal names were taken as aligned pairs, such as {source} → {target}.")
    used = {file for side in sides for file in side.values()}
    if others := [name for name, file in contents.images.items() if file not in used]:
        return listing.noting(f"Left out {len(others):,} images that are on neither side: {some(others, 3)}.")
    return listing


def _in_columns(contents: Contents, tables: Annotations, sources: str, targets: str) -> tuple[Listing, list[int]]:
    """Also each pair's row, as the index of its file_name."""
    names, files = list(contents.images), list(contents.images.values())
    images = tables.partners | {FILE_NAME: {index: index for index in range(len(names))}}
    for column in sources, targets:
        if column not in images:
            raise unknown("column of images", column, images)
    rows = sorted(images[sources].keys() & images[targets].keys())
    require(rows and sources != targets, f"No row has a {sources} and another {targets}. Give two other columns.")
    of_side = ([files[images[column][row]] for row in rows] for column in (sources, targets))
    listing = pairs.of_files([names[row] for row in rows], *of_side)
    listing = listing.noting(f"The pairs are the columns {sources} → {targets} of {some(tables.tables, 2)}.")
    used = {images[column][row] for column in (sources, targets) for row in rows}
    if others := [name for index, name in enumerate(names) if index not in used]:
        listing = listing.noting(f"Left out {len(others):,} images that are in no pair: {some(others, 3)}.")
    return listing, rows


def _with_split_column(listing: Listing, rows: list[int], tables: Annotations, where: str) -> Listing:
    if not tables.ranks:
        return listing
    ranked = zip(map(tables.ranks.get, rows), map(folder_of, listing.names), strict=True)
    places = [splits.Place(rank, folder, splits.BY_COLUMN) for rank, folder in ranked]
    return dataclasses.replace(listing, parts=splits.divide(listing.names, places, where))


def columns(folder: str, source: str, target: str = FILE_NAME) -> Listing:
    """Pairs from two columns of a folder's metadata.jsonl or metadata.csv."""
    contents = scan(folder)
    tables = annotations.read_tables(contents)
    listing, rows = _in_columns(contents, tables, source.lower(), target.lower())
    return _with_split_column(listing, rows, tables, folder).noting(*contents.notes, *tables.notes)


def find_pairs(contents: Contents, tables: Annotations, split_rule: str) -> tuple[Listing, Collection[str]]:
    """Also the columns that were read. It refuses if there are none."""
    if not tables.partners:
        return _in_folders(contents), ()
    sources, targets = ([x for x in tables.partners if not side.isdisjoint(words(x))] for side in (SOURCE, TARGET))
    if len(sources) > 1 or len(targets) > 1 or sources == targets:
        calls = (suggestions.source_flag("columns", contents.path, x, FILE_NAME) for x in sorted(tables.partners))
        message = f"The metadata in {contents.path} names several images in a row. Give the sources' column, "
        raise UserError(f"{message}then the targets': {' or '.join(calls)}")
    source, target = (*sources, FILE_NAME)[0], (*targets, FILE_NAME)[0]
    listing, rows = _in_columns(contents, tables, source, target)
    if split_rule != "none":
        listing = _with_split_column(listing, rows, tables, contents.path)
    return listing, (source, target)


def only_partners(tables: Annotations) -> set[int]:
    """The images that a table names beside others, and never as a row's own."""
    rows = {row for column in tables.partners.values() for row in column}
    return {partner for column in tables.partners.values() for partner in column.values()} - rows


def has_pairs(contents: Contents) -> bool:
    sides = _sides(contents)
    return bool(sides and not sides[0].keys().isdisjoint(sides[1]))


def require_no_pairs(contents: Contents) -> None:
    """Or a data.degrade would teach their damaged images as clean ones."""
    cause = f"{contents.path} has its own pairs, which data.degrade would not use."
    other = "or set data.source to the targets' folder"
    require(not has_pairs(contents), f"{cause} Add --config.data.degrade=auto to train on them, {other}.")
    if guess := suggestions.named_pairs(contents):
        raise UserError(f"{cause} To train on {guess.source} → {guess.target} and the rest, give {guess.flag} {other}.")


def unused_pairs(contents: Contents, train: Collection[str]) -> list[str]:
    """A note, where both sides of a folder's pairs are taken as images. `train` has the names that are trained on."""
    fix = "For one side alone, set data.source to a folder with only that."
    if has_pairs(contents):
        both = "The folder's own pairs are left out, and both sides are trained on."
        return [f"{both} {fix} A bridge uses them with --config.data.degrade=auto."]
    endings = ((name, *name.rpartition("_")[::2]) for name in train)
    extra = [name for name, start, end in endings if start in contents.images and not end.isdecimal()]
    if 4 * len(extra) > len(train):
        return [f"{len(extra):,} images are named after another, but are trained on too: {some(extra, 3)}. {fix}"]
    return []
