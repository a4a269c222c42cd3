"""The layouts of users' files: classes, captions and pairs."""

import posixpath
import re
from typing import Any

from etils import epath

from common.errors import require, unknown
from common.log import log
from input_pipeline.images import ImageFile
from input_pipeline.sources.captions import METADATA_FILES, read_metadata
from input_pipeline.sources.files import expand, find_images, name_images, normalise, some, stem, walk
from input_pipeline.sources.listing import HELD_OUT_FOLDERS, TRAIN_FOLDERS, Listing, split_by_folder

PAIR_FOLDERS = (("source", "target"), ("sources", "targets"), ("input", "output"), ("inputs", "outputs"),
                ("input", "target"), ("inputs", "targets"), ("a", "b"))  # fmt: skip
DIRECTIONS = {"left_to_right": 0, "right_to_left": 1}  # the half that is the source

# x/name, train/x/name, trainX/name or train_x/name
_SIDE = re.compile(rf"(?:({'|'.join(TRAIN_FOLDERS + HELD_OUT_FOLDERS)})(?:[/_]|(?=[ab]/)))?([^/]+)/(.+)", re.I)


def _matched(sources: dict[str, str], targets: dict[str, str], where: str) -> Listing:
    names = sorted(sources.keys() & targets.keys())
    lone = sorted(sources.get(name) or targets[name] for name in sources.keys() ^ targets.keys())
    require(names, f"No source and target share a name in {where}: {some(lone, 4)}. Give partners the same name.")
    if lone:
        log.warning("Skipping %d files without a partner: %s.", len(lone), some(lone))
    paths = [(sources[name], targets[name]) for name in names]
    return Listing(names, lambda i: {"image": ImageFile(paths[i][1]), "source": ImageFile(paths[i][0])}, paired=True)


def pairs(sources: str, targets: str) -> Listing:
    """Two folders, matched by stem, or two patterns, matched by what their wildcards stand for."""
    require(sources != targets, f"The sources and targets of pairs(...) are both {sources}. Give two different ones.")
    sides = [find_images(side, name_by_wildcards=True) for side in (sources, targets)]
    # A file that both match belongs to the narrower: *.png must not take x_normal.png from *_normal.png.
    narrow, wide = sorted(sides, key=len)
    taken = set(narrow.values())
    for name in [name for name, path in wide.items() if path in taken]:
        del wide[name]
    return _matched(sides[0], sides[1], f"{sources} and {targets}")


def side_by_side(folder: str, direction: str = "left_to_right") -> Listing:
    """pix2pix's layout: each file holds a source and its target."""
    if direction not in DIRECTIONS:
        raise unknown("direction", direction, DIRECTIONS)
    images, half = find_images(folder), DIRECTIONS[direction]
    paths = list(images.values())

    def example(index: int) -> dict[str, Any]:
        return {"image": ImageFile(paths[index], half=1 - half), "source": ImageFile(paths[index], half=half)}

    return Listing(list(images), example, paired=True)


def _pairs_in_subfolders(root: epath.Path, images: dict[str, str]) -> Listing | None:
    sides: dict[str, dict[str, str]] = {}
    for name, path in images.items():
        if match := _SIDE.fullmatch(name):
            split, side, rest = match.groups()
            sides.setdefault(side.lower(), {})[f"{split}/{rest}" if split else rest] = path
    for source, target in PAIR_FOLDERS:
        if source in sides and target in sides and "c" not in sides:  # A/, B/ and C/ are classes
            log.info("Taking the sources in %s from %s/ and the targets from %s/.", root, source, target)
            return _matched(sides[source], sides[target], str(root))
    return None


def _captioned(root: epath.Path, files: list[str], images: dict[str, str]) -> Listing | None:
    sidecars = {stem(file): file for file in files if file.lower().endswith(".txt")}
    metadata = {
        posixpath.normpath(posixpath.join(normalise(posixpath.dirname(file)), image)): caption
        for file in sorted(file for file in files if file.rpartition("/")[2].lower() in METADATA_FILES)
        for image, caption in read_metadata(root / file).items()
    }
    if not sidecars and not metadata:
        return None
    captions: dict[str, str | epath.Path] = {}
    prefix = len(str(root)) + 1
    for name, path in images.items():
        if (file := normalise(path[prefix:])) in metadata:
            captions[name] = metadata[file]
        elif sidecar := sidecars.get(stem(file)) or sidecars.get(file):
            captions[name] = root / sidecar  # read with the image, not a million times now
    bare = [path for name, path in images.items() if name not in captions]
    if not metadata and len(bare) > len(captions):  # a few notes do not make a captioned data set
        if captions:
            log.warning("Ignoring captions, since only %d of %d images have one.", len(captions), len(images))
        return None
    require(captions, f"The metadata in {root} has {some(list(metadata), 3)}, but no such images. Correct file_name.")
    if bare:
        log.warning("Skipping %d images without a caption: %s.", len(bare), some(bare))
    names = list(captions)
    return Listing(
        names, lambda i: {"image": ImageFile(images[names[i]]), "caption": captions[names[i]]}, captioned=True
    )


def _classes(root: epath.Path, names: list[str]) -> tuple[tuple[str, ...], dict[int, int]]:
    """The names of the classes, and each example's label."""
    train, held_out = split_by_folder(names)
    if loose := [name for name in train if "/" not in name]:
        if len(loose) < len(train):
            log.warning("Using no classes, since some images in %s are in no subfolder: %s.", root, some(loose))
        return (), {}
    label = {name: index for index, name in enumerate(sorted({name.partition("/")[0] for name in train}))}
    if strays := [name for name in held_out if name.rpartition("/")[0].partition("/")[0] not in label]:
        log.warning("The held-out split gets no labels, since some of it is in no class: %s.", some(strays))
        held_out = {}
    return tuple(label), {i: label[name.partition("/")[0]] for split in (train, held_out) for name, i in split.items()}


def folder(path: str, degrade: str) -> Listing:
    """Classes, captions or neither; for a bridge, pairs or single images."""
    root = expand(path)
    require(root.is_dir(), f"{path} is a file. Set data.source to a folder of images.")
    files = list(walk(root))
    images = name_images(root, files)
    require(
        images, f"There are no images in {path}. Set data.source to a folder of PNG, JPEG, WebP, BMP or TIFF files."
    )
    if degrade == "auto" and (listing := _pairs_in_subfolders(root, images)):
        return listing
    if degrade == "none" and (listing := _captioned(root, files, images)):
        return listing
    names, paths = list(images), list(images.values())
    class_names, labels = _classes(root, names) if degrade == "none" else ((), {})
    return Listing(
        names, lambda i: {"image": ImageFile(paths[i])} | ({"label": labels[i]} if i in labels else {}), class_names
    )
