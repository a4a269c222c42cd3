"""What a source of data holds, before anything is decoded."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.images import Shape
from input_pipeline.survey import Found

Split = dict[str, int]  # an example's name within its split → its index in the listing


def spaced(split: Split, count: int) -> Split:
    """At most so many, from all over it."""
    return dict(itertools.islice(split.items(), 0, None, max(1, -(-len(split) // max(1, count)))))


class Parts(NamedTuple):
    train: Split
    held_out: Split
    notes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Listing:
    """The examples of all splits. `example` has a batch's keys, with files in place of images and caption."""

    names: Sequence[str]  # sorted, and with their split's folder if there are such folders
    example: Callable[[int], dict[str, Any]]
    class_names: tuple[str, ...] = ()
    paired: bool = False
    captioned: bool = False
    shape: Shape | None = None  # if the source has a size of its own
    arrays: dict[str, np.ndarray] | None = None  # every example, if they are in memory already
    version: str = ""  # stands for the content, where there are no files with sizes and dates
    files: Sequence[str] = ()  # each example's image, if they are files
    labels: Sequence[int] = ()  # of those files, with -1 for none
    parts: Parts | None = None  # the splits that the data itself has, if the names do not tell them
    is_settled: bool = False  # `parts` has the held-out share too
    found: Mapping[str, Found] | None = None  # for `image` and `source`, once the training split is surveyed
    relation: tuple[float, str] = (1.0, "")  # the `scale` and `shared` of its own pairs, from the same survey
    notes: tuple[str, ...] = ()  # for the user: what was left out, and what was taken for granted

    def noting(self, *notes: str) -> "Listing":
        return dataclasses.replace(self, notes=(*self.notes, *notes))
