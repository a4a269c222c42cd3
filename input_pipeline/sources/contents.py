"""A data folder's images, and the other files beside them."""

import collections
import contextlib
import posixpath
from collections.abc import Collection, Sequence
from typing import NamedTuple

from etils import epath

from common.errors import require
from common.storage.ownership import SIGNATURE
from input_pipeline.sources import formats
from input_pipeline.sources.files import (
    IMAGE_SUFFIXES,
    expand,
    folder_of,
    for_each_file,
    images_among,
    name_images,
    open_binary,
    size_of,
    some,
)
from input_pipeline.sources.walking import walk

SIGNATURES_READ = 10_000  # PNGs, from the folders with the fewest, where one stray picture matters most
_NOTES = ("readme", "license", "licence", "notes")


class Contents(NamedTuple):
    path: str  # as the user wrote it
    root: epath.Path
    images: dict[str, str]  # name → path, sorted
    others: list[str]  # relative paths, sorted
    notes: tuple[str, ...]

    def relative(self) -> list[str]:
        """The images' paths from the root."""
        start = len(str(self.root)) + 1
        return [path[start:] for path in self.images.values()]

    def unread(self, read: Collection[str] = ()) -> list[str]:
        """A note of the files that may hold labels, captions or images, but for those that were `read`."""
        files = [x for x in self.others if x not in read and not posixpath.basename(x).lower().startswith(_NOTES)]
        return [f"Left out {formats.kinds(files)} files beside the images: {some(files, 3)}."] if files else []


def _is_signed(file: str) -> bool:
    with contextlib.suppress(OSError), open_binary(file) as stream:
        return f"tEXtSoftware\0{SIGNATURE}".encode() in stream.read(128)
    return False


def _own_pictures(root: epath.Path, images: Sequence[str]) -> set[str]:
    """Sheets that `sample` or `inspect` wrote among the data. Where they are half of it or more, they are the data."""
    by_folder = collections.defaultdict(list)
    for file in images:
        if file.endswith((".png", ".PNG")):
            by_folder[folder_of(file)].append(file)
    read: list[str] = []
    for _, files in sorted(by_folder.items(), key=lambda item: (len(item[1]), item[0])):
        if len(read) + len(files) <= SIGNATURES_READ:
            read += files
    signed = for_each_file(_is_signed, [f"{root}/{file}" for file in read])
    own = {file for file, is_signed in zip(read, signed, strict=True) if is_signed}
    return own if 2 * len(own) < len(images) else set()


def _unpacked_twice(root: epath.Path, images: Sequence[str]) -> set[str]:
    """x/x/cat/1.png where x/cat/1.png has the same size, as in archives that hold a second copy of themselves."""
    undoubled, own_name = {}, posixpath.basename(posixpath.abspath(root))
    for folder in set(map(folder_of, images)):
        parts = [own_name, *folder.split("/")]
        if again := next((depth for depth in range(1, len(parts)) if parts[depth] == parts[depth - 1]), 0):
            undoubled[folder] = "".join(f"{name}/" for name in parts[1:again] + parts[again + 1 :])
    twins = {x: undoubled[folder_of(x)] + posixpath.basename(x) for x in images if folder_of(x) in undoubled}
    known = set(images) if twins else ()
    return {x for x, twin in twins.items() if twin in known and size_of(f"{root}/{x}") == size_of(f"{root}/{twin}")}


def scan(path: str) -> Contents:
    root = expand(path)
    if formats.is_archive(path) and not root.is_dir():
        raise formats.archive_refusal(str(root))
    require(root.exists(), f"{root} does not exist. Check the path.")
    require(root.is_dir(), f"{path} is a file. Set data.source to a folder of images.")
    tree = walk(root, surely_files=(*IMAGE_SUFFIXES, ".txt"))
    images = images_among(tree.files)
    others = list(set(tree.files).difference(images))
    own = _own_pictures(root, images)
    passed_over = sorted([*tree.outputs, *own])
    notes: tuple[str, ...] = (f"Left out what anystep wrote: {some(passed_over, 3)}.",) if passed_over else ()
    if not images:
        fix = "To train on that, set data.source to its own folder."
        require(not notes, f"There are no images in {path} but what anystep wrote, in {some(passed_over, 3)}. {fix}")
        raise formats.no_images(path, [f"{root}/{file}" for file in others])
    if copies := _unpacked_twice(root, images):
        notes += (f"Left out {len(copies):,} images that are also one folder up: {some(sorted(copies), 3)}.",)
    kept = (file for file in images if file not in own and file not in copies)
    return Contents(path, root, name_images(root, kept), sorted(others), notes)
