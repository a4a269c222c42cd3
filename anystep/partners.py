"""Which target each of a folder's images is scored against, and how much of it."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Collection

from anystep.image_sets import is_npz
from common.errors import UserError, require
from common.log import log
from input_pipeline.images import Shape
from input_pipeline.sources import files, pairs
from input_pipeline.sources.words import SOURCE, TARGET, words

SPARE = 4  # a target may have fewer than so many pixels too many along a side, or than the scale if that is more
_ENDING = re.compile(r"([\W_]|x\d).*|", re.IGNORECASE)

Files = dict[str, str]  # name → path
Partners = dict[str, tuple[str, str]]  # name → an image's path, and its target's


def sides(images: str, targets: str) -> tuple[Files, Files]:
    """Of two folders or patterns, or of two files, which are partners whatever their names."""
    ours, theirs = (files.find_images(path, name_by_wildcards=True) for path in (images, targets))
    if all(files.expand(path).exists() and not files.expand(path).is_dir() for path in (images, targets)):
        return ours, dict(zip(ours, theirs.values(), strict=True))
    apart = files.without_the_narrower(ours, theirs)
    return apart if all(apart) else (ours, theirs)  # a photograph is its own source, for a model that reads it as grey


def matched(images: Files, targets: Files) -> Partners:
    """By name, perhaps without an ending that all of a side share: baby_x4 goes with baby, and 1_LR with 1_HR."""
    best: Partners = {}
    for ours, theirs in itertools.product(_endings(images), _endings(targets)):
        if ours and theirs and not _names_a_side(ours + " " + theirs):
            continue  # frame_1 is not frame_2
        wanted = {name.removesuffix(theirs): file for name, file in targets.items()}
        stems = ((name, name.removesuffix(ours)) for name in images)
        found = {name: (images[name], wanted[stem]) for name, stem in stems if stem in wanted}
        best = max(best, found, key=len)
    return best


def _endings(names: Collection[str]) -> list[str]:
    """The shortest first. None is a whole name."""
    shared = os.path.commonprefix([name[:0:-1] for name in names])[::-1]
    return [shared[start:] for start in range(len(shared), -1, -1) if _ENDING.fullmatch(shared[start:])]


def _names_a_side(text: str) -> bool:
    return not (SOURCE | TARGET).isdisjoint(words(text))


def required(images: str, targets: str) -> Partners:
    """Like training, it leaves out files without a partner, and says so."""
    for path in images, targets:
        require(not is_npz(path), f"{path} has no names to match by. Give a folder of images.")
    ours, theirs = sides(images, targets)
    if not (found := matched(ours, theirs)):
        fix = "Give partners the same name, or patterns in which * stands for what they share."
        raise UserError(f"No source and target share a name: {pairs.mismatch(ours, theirs)}. {fix}")
    used = set(itertools.chain(*found.values()))
    if lone := [file for file in (*ours.values(), *theirs.values()) if file not in used]:
        log.warning("Left out %d files without a partner: %s.", len(lone), files.some(lone, 3))
    return found


def fits(shape: Shape, target: Shape, scale: float) -> bool:
    """Whether a target is of `shape`, but for the few last rows and columns that shrinking it by `scale` lost."""
    return all(0 <= whole - side < max(SPARE, math.ceil(scale)) for side, whole in zip(shape, target, strict=True))


def fingerprint(found: Partners) -> str:
    """Of the files' names and sizes, so that a copy elsewhere has the same."""
    facts = [(name, *map(files.size_of, paths)) for name, paths in found.items()]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
