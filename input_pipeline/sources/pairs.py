"""Pairs as the user names them: two folders, two patterns, or the halves of each file."""

import os

from common.errors import UserError, require, unknown
from common.storage.files import is_remote
from input_pipeline.images import ImageFile
from input_pipeline.sources import suggestions
from input_pipeline.sources.contents import scan
from input_pipeline.sources.files import expand, find_images, some, without_the_narrower
from input_pipeline.sources.listing import Listing

DIRECTIONS = {"left_to_right": 0, "right_to_left": 1}  # the half that is the source


def of_files(names: list[str], sources: list[str], targets: list[str]) -> Listing:
    def example(index: int) -> dict[str, ImageFile]:
        return {"image": ImageFile(targets[index]), "source": ImageFile(sources[index])}

    return Listing(names, example, paired=True, files=targets)


def of_halves(images: dict[str, str], direction: str) -> Listing:
    if direction not in DIRECTIONS:
        raise unknown("direction", direction, DIRECTIONS)
    files, half = list(images.values()), DIRECTIONS[direction]

    def example(index: int) -> dict[str, ImageFile]:
        return {"image": ImageFile(files[index], half=1 - half), "source": ImageFile(files[index], half=half)}

    return Listing(list(images), example, paired=True, files=files)


def matched(sources: dict[str, str], targets: dict[str, str]) -> Listing:
    """Those of equal names, which may be none."""
    names = sorted(sources.keys() & targets.keys())
    lone = sorted(sources.get(name) or targets[name] for name in sources.keys() ^ targets.keys())
    listing = of_files(names, [sources[name] for name in names], [targets[name] for name in names])
    return listing.noting(f"Left out {len(lone):,} files without a partner: {some(lone, 3)}.") if lone else listing


def mismatch(sources: dict[str, str], targets: dict[str, str]) -> str:
    """A name from each side that the other lacks."""
    source, target = min(sources.keys() - targets.keys() or sources), min(targets.keys() - sources.keys() or targets)
    return f"the source {sources[source]} goes by {source!r}, and the target {targets[target]} by {target!r}"


def pairs(sources: str, targets: str) -> Listing:
    """Two folders, matched by stem, or two patterns, matched by what their wildcards stand for."""
    require(sources != targets, f"The sources and targets of pairs(...) are both {sources}. Give two different ones.")
    sides = without_the_narrower(*(find_images(side, name_by_wildcards=True) for side in (sources, targets)))
    require(all(sides), f"{sources} and {targets} are the same files. Give two different folders or patterns.")
    if (listing := matched(*sides)).names:
        return listing
    fix, files = "Give partners the same name, or patterns in which * stands for what they share.", []
    for side in sides:
        files.append([file if is_remote(file) else os.path.abspath(file) for file in side.values()])
    root = os.path.commonprefix(files[0] + files[1]).rpartition("/")[0]
    relative = [[file[len(root) + 1 :] for file in side] for side in files]
    if guess := suggestions.guess_pairs(root, relative[0] + relative[1], sources=set(relative[0])):
        fix = f"If {guess.source} goes with {guess.target}, use {guess.flag}"
    raise UserError(f"No source and target share a name: {mismatch(*sides)}. {fix}")


def side_by_side(folder: str, direction: str = "left_to_right") -> Listing:
    """pix2pix's layout: each file holds a source and its target."""
    if not expand(folder).is_dir():
        return of_halves(find_images(folder), direction)
    contents = scan(folder)
    return of_halves(contents.images, direction).noting(*contents.notes, *contents.unread())
