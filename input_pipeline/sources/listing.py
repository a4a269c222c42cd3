"""What a source of data holds, before anything is decoded, and which of it is held out."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.log import log, log_once
from input_pipeline.images import Shape

TRAIN_FOLDERS = ("train", "training")
HELD_OUT_FOLDERS = ("val", "valid", "validation", "test", "testing")  # the first that exists is used

Split = dict[str, int]  # an example's name within its split → its index in the listing


@dataclasses.dataclass(frozen=True)
class Listing:
    """The examples of all splits. `example` has a batch's keys, with files in place of images and caption."""

    names: Sequence[str]  # sorted; they start with a split's folder if there are such folders
    example: Callable[[int], dict[str, Any]]
    class_names: tuple[str, ...] = ()
    paired: bool = False
    captioned: bool = False
    shape: Shape | None = None  # if the source has a size of its own
    arrays: dict[str, np.ndarray] | None = None  # every example, if they are in memory already
    version: str = ""  # stands for the content, where there are no files with sizes and dates


def split_by_folder(names: Sequence[str]) -> tuple[Split, Split]:
    """Training and held-out examples, by their top folder."""
    tops = [name.partition("/")[0].lower() if "/" in name else "" for name in names]
    present = set(tops)
    held_out = next((folder for folder in HELD_OUT_FOLDERS if folder in present), None)
    train = next((folder for folder in TRAIN_FOLDERS if folder in present), None)
    if not held_out and present - {train, ""}:  # train/ beside bus/ and car/ is a class
        train = None

    def inside(folder: str | None) -> Split:
        return {names[index].partition("/")[2]: index for index, top in enumerate(tops) if top == folder}

    if not train:
        return {names[index]: index for index, top in enumerate(tops) if top not in HELD_OUT_FOLDERS}, inside(held_out)
    if unused := present - {train, *HELD_OUT_FOLDERS}:
        log_once(log.warning, "Training on %s/ alone, not the images in %s.", train, sorted(unused))
    return inside(train), inside(held_out)


def splits(names: Sequence[str], held_out_share: float) -> dict[str, Split]:
    train, held_out = split_by_folder(names)
    if not held_out and len(train) * held_out_share >= 1:
        # By a hash of the name, so that adding files moves no example to the other side.
        limit = held_out_share * 2**32
        chosen = [name for name in train if zlib.crc32(name.encode(errors="surrogateescape")) < limit]
        if len(chosen) < len(train):
            held_out = {name: train.pop(name) for name in chosen}
    return {"train": train, "held_out": held_out}
