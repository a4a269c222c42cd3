"""How folders were read up to format 1. Runs from then have data.rules=1, and so keep their examples and split.

Nothing here may change, and nothing else uses it.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence

from etils import epath

from common.errors import require
from input_pipeline.images import ImageFile
from input_pipeline.sources import metadata
from input_pipeline.sources.files import expand, find_images, name_images, normalise, stem, without_the_narrower
from input_pipeline.sources.held_out import by_share
from input_pipeline.sources.listing import Listing, Parts, Split
from input_pipeline.sources.pairs import matched, of_halves

RULES = 1
_IMAGES = tuple(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .heic".split())
_TRAIN, _HELD_OUT = ("train", "training"), ("val", "valid", "validation", "test", "testing")
_PAIRS = (("source", "target"), ("sources", "targets"), ("input", "output"), ("inputs", "outputs"),
          ("input", "target"), ("inputs", "targets"), ("a", "b"))  # fmt: skip
_SIDE = re.compile(rf"(?:({'|'.join(_TRAIN + _HELD_OUT)})(?:[/_]|(?=[ab]/)))?([^/]+)/(.+)", re.IGNORECASE)


def _walk(folder: epath.Path, depth: float, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    if depth < 1 or (real := os.path.realpath(folder)) in ancestors:
        return
    for entry in folder.iterdir():
        if (name := entry.name).startswith((".", "__MACOSX", "@eaDir")):
            continue
        if not (name.lower().endswith(_IMAGES) or name.endswith(".txt")) and entry.is_dir():
            yield from (f"{name}/{file}" for file in _walk(entry, depth - 1, (*ancestors, real)))
        elif name.lower().endswith((*_IMAGES, ".txt", *metadata.METADATA_FILES)):
            yield name


def _find(path: str, name_by_wildcards: bool) -> dict[str, str]:
    return find_images(path, name_by_wildcards, lambda root, depth: list(_walk(root, depth)))


def _split_by_folder(names: Sequence[str]) -> Parts:
    tops = [name.partition("/")[0].lower() if "/" in name else "" for name in names]
    present = set(tops)
    held_out, train = (next((x for x in folders if x in present), None) for folders in (_HELD_OUT, _TRAIN))

    def inside(folder: str | None) -> Split:
        return {names[index].partition("/")[2]: index for index, top in enumerate(tops) if top == folder}

    if train and (held_out or not present - {train, ""}):
        return Parts(inside(train), inside(held_out))
    return Parts({names[index]: index for index, top in enumerate(tops) if top not in _HELD_OUT}, inside(held_out))


def split(listing: Listing, share: float) -> Parts:
    parts = by_share(_split_by_folder(listing.names), share)
    return parts._replace(notes=("The data is read as it was when the run began, by release 0.2's rules.",))


def pairs(sources: str, targets: str) -> Listing:
    return matched(*without_the_narrower(_find(sources, True), _find(targets, True)))


def side_by_side(folder: str, direction: str = "left_to_right") -> Listing:
    return of_halves(_find(folder, False), direction)


SOURCES = {"pairs": pairs, "side_by_side": side_by_side}


def _pairs_in_subfolders(images: dict[str, str]) -> Listing | None:
    sides: dict[str, dict[str, str]] = {}
    for name, path in images.items():
        if match := _SIDE.fullmatch(name):
            part, side, rest = match.groups()
            sides.setdefault(side.lower(), {})[f"{part}/{rest}" if part else rest] = path
    found = [(source, target) for source, target in _PAIRS if source in sides and target in sides]
    return matched(sides[found[0][0]], sides[found[0][1]]) if found and "c" not in sides else None


def _captioned(root: epath.Path, files: list[str], images: dict[str, str]) -> Listing | None:
    sidecars = {stem(file): file for file in files if file.lower().endswith(".txt")}
    written: dict[str, str] = {}
    for table in reversed(metadata.tables_among(files)):  # the last table's first caption counts
        for line, file, row in metadata.read_rows(root / table):
            if (caption := metadata.caption_in(row, f"{root / table}, line {line}")) is not None:
                written.setdefault(metadata.from_root(table, file), caption)
    captions: dict[str, str | epath.Path] = {}
    start = len(str(root)) + 1
    for name, path in images.items():
        if (file := normalise(path[start:])) in written:
            captions[name] = written[file]
        elif sidecar := sidecars.get(stem(file)) or sidecars.get(file):
            captions[name] = root / sidecar
    if not written and 2 * len(captions) < len(images):
        return None
    names = list(captions)
    return Listing(
        names, lambda i: {"image": ImageFile(images[names[i]]), "caption": captions[names[i]]}, captioned=True
    )


def _classes(names: list[str]) -> tuple[tuple[str, ...], dict[int, int]]:
    train, held_out, _ = _split_by_folder(names)
    if any("/" not in name for name in train):
        return (), {}
    label = {name: index for index, name in enumerate(sorted({name.partition("/")[0] for name in train}))}
    if any(name.rpartition("/")[0].partition("/")[0] not in label for name in held_out):
        held_out = {}
    return tuple(label), {i: label[name.partition("/")[0]] for part in (train, held_out) for name, i in part.items()}


def folder(path: str, degrade: str) -> Listing:
    """With `auto` and no pairs it gives single images, whose outlines are then the sources."""
    root = expand(path)
    require(root.is_dir(), f"{path} is a file. Set data.source to a folder of images.")
    files = list(_walk(root, math.inf))
    images = name_images(root, files)
    require(images, f"There are no images in {path}. Set data.source to the run's data.")
    if degrade == "auto" and (listing := _pairs_in_subfolders(images)):
        return listing
    if degrade == "none" and (listing := _captioned(root, files, images)):
        return listing
    names, paths = list(images), list(images.values())
    class_names, labels = _classes(names) if degrade == "none" else ((), {})
    return Listing(
        names, lambda i: {"image": ImageFile(paths[i])} | ({"label": labels[i]} if i in labels else {}), class_names
    )
