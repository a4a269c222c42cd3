"""A path as the source: what its images come with, be it classes, captions, sources or nothing."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping

from common.errors import UserError, require
from input_pipeline.images import ImageFile
from input_pipeline.sources import annotations, pairing, splits
from input_pipeline.sources.annotations import LABEL_COLUMNS, Annotations
from input_pipeline.sources.captions import read_caption
from input_pipeline.sources.classes import folder_classes
from input_pipeline.sources.contents import Contents, scan
from input_pipeline.sources.files import some
from input_pipeline.sources.listing import Listing, Parts, Split
from input_pipeline.sources.metadata import CAPTION_COLUMNS
from input_pipeline.sources.splits import Place


@dataclasses.dataclass(frozen=True)
class _Conditions:
    """Of the images, by their index."""

    values: Mapping[int, str] = dataclasses.field(default_factory=dict)
    files: Mapping[int, str] = dataclasses.field(default_factory=dict)  # beside the images, for those without a value
    columns: Collection[str] = ()  # that were read

    def __contains__(self, index: int) -> bool:
        return index in self.values or index in self.files

    def __bool__(self) -> bool:
        return bool(self.values or self.files)


def _beside(
    contents: Contents, values: Mapping[int, str], suffixes: tuple[str, ...], train: Split, asked: bool
) -> _Conditions:
    files = annotations.sidecars(contents, suffixes)
    if files and not (values or asked):
        few = 2 * sum(index in files for index in train.values()) < len(train)  # a few notes make no captioned set
        if few or annotations.are_boxes(contents.root, list(files.values())):
            return _Conditions()
    return _Conditions(values, files)


def _keeping(listing: Listing, parts: Parts, wanted: _Conditions, what: str, held_out_too: bool) -> Parts:
    """Without the images that lack what the others have."""
    train, held_out = ({name: i for name, i in split.items() if i in wanted} for split in parts[:2])
    require(train, f"No training image, such as {listing.files[0]}, has a {what}. Add --config.data.condition=none.")
    considered = parts[:2] if held_out_too else parts[:1]
    bare = [listing.files[i] for split in considered for i in split.values() if i not in wanted]
    note = [f"Left out {len(bare):,} images without a {what}: {some(bare, 3)}."] * bool(bare)
    return Parts(train, held_out if held_out_too else parts.held_out, (*parts.notes, *note))


def _captioned(listing: Listing, parts: Parts, contents: Contents, captions: _Conditions) -> Listing:
    root, files = contents.root, listing.files

    def example(index: int) -> dict[str, object]:
        # A caption's file is read with its image, not a million times now.
        caption = captions.values[index] if index in captions.values else root / captions.files[index]
        return {"image": ImageFile(files[index]), "caption": caption}

    parts = _keeping(listing, parts, captions, "caption", held_out_too=True)
    return dataclasses.replace(listing, example=example, captioned=True, parts=parts)


def _labelled(listing: Listing, parts: Parts, classes: Mapping[int, str], by_value: bool) -> Listing:
    """Labels that are numbers keep their order `by_value`. Folders are sorted as text, as torchvision sorts them."""
    parts = _keeping(listing, parts, _Conditions(classes), "class", held_out_too=False)
    names = sorted({classes[index] for index in parts.train.values()})
    if by_value and all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        names.sort(key=int)
    number, files = {name: label for label, name in enumerate(names)}, listing.files
    labels = [number.get(classes.get(index, ""), -1) for index in range(len(files))]
    if strays := [name for name, index in parts.held_out.items() if labels[index] < 0]:
        listing = listing.noting(f"The held-out split gets no labels, since some is in no class: {some(strays, 3)}.")
        for index in parts.held_out.values():
            labels[index] = -1

    listing = listing.noting(*annotations.lookalikes(names))

    def example(index: int) -> dict[str, object]:
        return {"image": ImageFile(files[index])} | ({"label": labels[index]} if labels[index] >= 0 else {})

    return dataclasses.replace(listing, example=example, class_names=tuple(names), labels=labels, parts=parts)


def _conditioned(
    listing: Listing, parts: Parts, places: list[Place], contents: Contents, tables: Annotations, condition: str
) -> tuple[Listing, _Conditions]:
    """With the first kind of condition that the images have, or the one that is asked for. Also what was read."""
    asked = condition != "auto"
    if condition in ("auto", "captions"):
        found = _beside(contents, tables.captions, annotations.CAPTION_SUFFIXES, parts.train, asked)
        if found:
            if any(place.inside != places[0].inside for place in places) or tables.labels:
                listing = listing.noting("The captions are used, and no classes. See data.condition.")
            return _captioned(listing, parts, contents, found), dataclasses.replace(found, columns=CAPTION_COLUMNS)
    if condition in ("auto", "labels"):
        found = _beside(contents, tables.labels, annotations.LABEL_SUFFIXES, parts.train, asked)
        if found:
            in_files = {i: annotations.class_name(read_caption(contents.root / x)) for i, x in found.files.items()}
            classes = {i: name for i, name in in_files.items() if name} | dict(found.values)
            origin = some(tables.tables, 2) if found.values else "the .cls files"
            listing = listing.noting(f"The classes are the labels in {origin}.")
            return _labelled(listing, parts, classes, True), dataclasses.replace(found, columns=LABEL_COLUMNS)
    if condition in ("auto", "folders"):
        train, held_out = (Counter(places[index].inside for index in split.values()) for split in parts[:2])
        of_folder, notes = folder_classes(train, held_out, asked, contents.path)
        listing = listing.noting(*notes)
        if of_folder:
            classes = {i: of_folder[place.inside] for i, place in enumerate(places) if place.inside in of_folder}
            return _labelled(listing, parts, classes, False), _Conditions()
    if condition not in ("auto", "none"):
        raise UserError(f"{contents.path} has no {condition} for data.condition. Set --config.data.condition=auto.")
    return listing, _Conditions()


def _places(contents: Contents, tables: Annotations, rule: str) -> list[Place]:
    """A table's word on an image's split comes before its folder's."""
    places = splits.places(contents.images, rule, contents.path)
    for index, rank in tables.ranks.items() if rule != "none" else ():
        places[index] = Place(rank, places[index].inside, splits.BY_COLUMN)
    return places


def _left_out(contents: Contents, tables: Annotations, read: _Conditions) -> list[str]:
    columns = sorted(tables.columns - {*read.columns, "", "split" if tables.ranks else ""})
    notes = [f"Left out the columns {some(columns)} of {some(tables.tables, 2)}."] * bool(columns)
    return [*contents.notes, *tables.notes, *notes, *contents.unread({*tables.tables, *read.files.values()})]


def folder(path: str, degrade: str, condition: str, split_rule: str, patches: bool = False) -> Listing:
    """The three after `path` are the names in data.degrade, data.condition and data.splits."""
    contents = scan(path)
    tables = annotations.read_tables(contents)
    if degrade == "auto":
        listing, columns = pairing.find_pairs(contents, tables, split_rule)
        return listing.noting(*_left_out(contents, tables, _Conditions(columns=columns)))
    if patches and degrade != "none":
        pairing.require_no_pairs(contents)
    names, files, places = list(contents.images), list(contents.images.values()), _places(contents, tables, split_rule)
    parts = splits.divide(names, places, path)
    if partners := pairing.only_partners(tables):
        train, held_out = ({name: i for name, i in split.items() if i not in partners} for split in parts[:2])
        note = f"Left out {len(partners):,} images that the metadata names as partners of the others."
        parts = Parts(train, held_out, (*parts.notes, note))
    listing = Listing(names, lambda index: {"image": ImageFile(files[index])}, files=files, parts=parts)
    listing = listing.noting(*pairing.unused_pairs(contents, [names[index] for index in parts.train.values()]))
    condition = condition if degrade == "none" else "none"
    listing, read = _conditioned(listing, parts, places, contents, tables, condition)
    return listing.noting(*_left_out(contents, tables, read))
