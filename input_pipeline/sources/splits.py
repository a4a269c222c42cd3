"""The splits that the data itself has: folders with a word such as `train` or `test` in their names, at any depth."""

import collections
import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from common.errors import UserError, require
from input_pipeline.sources.files import folder_of, some
from input_pipeline.sources.listing import Parts
from input_pipeline.sources.words import RANKS, TRAIN, is_storage, split_word

BY_COLUMN = "the rows that the column `split` says"  # in place of a folder's name
BY_NAME = "the files whose names say so"

Folder = tuple[str, ...]
Children = Mapping[Folder, Collection[str]]


class Place(NamedTuple):
    """Of the images in one folder."""

    rank: int | None  # None is in no split's folder
    inside: str  # the folder, without what names the split
    top: str = ""  # the split's folder


class _Mark(NamedTuple):
    rank: int
    depths: tuple[int, ...]  # of the folders that name the split: two in seg_train/seg_train/
    top: Folder
    rest: str


def _ranks(names: Iterable[str]) -> set[int | None]:
    return {word.rank if (word := split_word(name)) else None for name in names}


def _divided_classes(children: Children) -> set[Folder]:
    """The folders that hold the same splits as one whose name is no split's: valid/test/ beside invalid/test/."""
    divided = {top: frozenset(names) for top, names in children.items() if top and None not in _ranks(names)}
    plain = {(top[:-1], names) for top, names in divided.items() if not split_word(top[-1])}
    return {top for top, names in divided.items() if (top[:-1], names) in plain}


def _marks(folders: Collection[Folder], children: Children, start: int, ranks: Collection[int]) -> dict[Folder, _Mark]:
    """The outermost split's folder decides, so that train/bullet_train/ is a class."""
    marks: dict[Folder, _Mark] = {}
    ranks_in: dict[Folder, set[int | None]] = {}
    classes = _divided_classes(children)
    for folder in folders:
        for depth in range(start, len(folder)):
            if not (word := split_word(folder[depth])) or word.rank not in ranks or folder[: depth + 1] in classes:
                continue
            if not (outer := marks.get(folder)):
                marks[folder] = _Mark(word.rank, (depth,), folder[: depth + 1], word.rest)
                continue
            if (parent := folder[:depth]) not in ranks_in:
                ranks_in[parent] = _ranks(children[parent])
            keeps_some = TRAIN in ranks_in[parent] or parent in folders  # else train/dev/ and train/test/ are classes
            divides = outer.rank == TRAIN and keeps_some and None not in ranks_in[parent]
            if word.rest in ("", outer.rest) and (divides or ranks_in[parent] == {outer.rank}):
                marks[folder] = _Mark(word.rank, (*outer.depths, depth), folder[: depth + 1], outer.rest)
    return marks


def _train_is_a_class(marks: Mapping[Folder, _Mark], children: Children, unmarked: Collection[Folder]) -> bool:
    """Where nothing is held out: train/ beside bus/ and car/, bullet_train/, or one trip's train/ in an album."""
    if not unmarked:
        return len({mark.rest for mark in marks.values()}) > 1
    depth = len(os.path.commonprefix([*marks, *unmarked]))
    return all(
        top not in children and (rest or len(top) > depth + 1 or len(children[top[:-1]]) > 2)
        for top, rest in {mark.top: mark.rest for mark in marks.values()}.items()
    )


def _doubtful(marks: Mapping[Folder, _Mark], children: Children, counts: Mapping[Folder, int]) -> Folder | None:
    """A folder that could be a class as well as a split."""
    unmarked = counts.keys() - marks.keys()
    train = {mark.top: mark.rest for mark in marks.values() if mark.rank == TRAIN}
    held_out = {mark.top: mark.rest for mark in marks.values() if mark.rank != TRAIN}
    if not train:  # val/ is plain beside loose images, or if it has the classes that lie beside it
        known = {name for folder in unmarked for name in folder}
        classes_in = {
            parent: any(not (is_storage(name) or split_word(name)) for name in children[parent])
            for parent in {top[:-1] for top in held_out}
        }
        for top, rest in held_out.items():
            mirrors = not known.isdisjoint(children.get(top, ()))
            if unmarked and not mirrors and (rest or classes_in[top[:-1]]):
                return top
        return None
    rests = set(train.values())
    if lone := [top for top, rest in held_out.items() if rest and rest not in rests and "" not in rests]:
        return lone[0]  # test_tube/ beside bullet_train/
    beside = {folder[:-1] for folder in unmarked if folder}
    if alike := [top for top in train if top in counts and top[:-1] in beside]:
        return alike[0]
    trained = {folder: mark for folder, mark in marks.items() if mark.rank == TRAIN}
    has_subfolders = not held_out and any(folder and folder not in children for folder in unmarked)
    if has_subfolders or sum(counts[x] for x in unmarked) > sum(counts[x] for x in trained):
        return next(iter(train))
    known = {name for folder, mark in marks.items() if mark.rank != TRAIN for name in folder[len(mark.top) :]}
    for folder, mark in trained.items():  # train/test/ beside train/cat/, where val/ has no such class
        for depth in range(len(mark.top), len(folder)):
            word = split_word(folder[depth])
            if word and word.rank != TRAIN and not word.rest and folder[depth] not in known:
                return folder[: depth + 1]
    return None


def _refusal(doubtful: Folder, marks: Iterable[_Mark], where: str) -> UserError:
    tops = {kind: set[str]() for kind in (True, False)}
    for mark in marks:
        tops[mark.rank == TRAIN].add("/".join(mark.top) + "/")
    train, held_out = (some(sorted(tops[kind]), 3) for kind in (True, False))
    as_splits = [f"train on {train} alone"] * bool(train) + [f"hold out {held_out}"] * bool(held_out)
    ways = [f"--config.data.splits=folders to {' and '.join(as_splits)}"]
    ways += [f"--config.data.splits=held_out to hold out {held_out} and train on the rest"] * bool(train and held_out)
    ways += ["--config.data.splits=none to take every folder as an ordinary one"]
    return UserError(f"In {where}, {'/'.join(doubtful)}/ could be a split or a class. Add {', or '.join(ways)}.")


def _folder_places(names: Iterable[str], rule: str, where: str) -> dict[str, Place]:
    counts = {tuple(filter(None, path.split("/"))): n for path, n in collections.Counter(map(folder_of, names)).items()}
    children: dict[Folder, set[str]] = {}
    for folder in counts:
        for depth, name in enumerate(folder):
            children.setdefault(folder[:depth], set()).add(name)
    ranks = set() if rule == "none" else set(RANKS.values()) - ({TRAIN} if rule == "held_out" else set())
    wrappers = len(os.path.commonprefix(list(counts)))  # whose names count only if nothing inside them does
    marks = _marks(counts, children, wrappers, ranks) or _marks(counts, children, 0, ranks)
    if rule == "auto" and marks:
        only_train = all(mark.rank == TRAIN for mark in marks.values())
        if only_train and _train_is_a_class(marks, children, counts.keys() - marks.keys()):
            marks = {}
        elif doubtful := _doubtful(marks, children, counts):
            raise _refusal(doubtful, marks.values(), where)
    rests_differ = len({mark.rest for mark in marks.values()} - {""}) > 1  # train_cats/ and train_dogs/

    def place(folder: Folder) -> Place:
        if not (mark := marks.get(folder)):
            return Place(None, "/".join(folder))
        renamed = dict.fromkeys(mark.depths, "") | {mark.depths[0]: mark.rest if rests_differ else ""}
        inside = filter(None, (renamed.get(depth, name) for depth, name in enumerate(folder)))
        return Place(mark.rank, "/".join(inside), "/".join(mark.top) + "/")

    return {"/".join(folder): place(folder) for folder in counts}


def places(names: Collection[str], rule: str, where: str) -> list[Place]:
    """Of each of `names`, by its folder or else, as in train_0 and test_0, by itself. `rule` is data.splits."""
    of_folder = _folder_places(names, rule, where)
    found = [of_folder[folder_of(name)] for name in names]
    if rule == "none" or any(place.top for place in of_folder.values()):
        return found
    said = itertools.takewhile(bool, (split_word(name.rpartition("/")[2]) for name in names))
    ranks = [word.rank for word in said if word]
    if len(ranks) < len(names) or TRAIN not in ranks or len(set(ranks)) == 1:
        return found
    return [Place(rank, place.inside, BY_NAME) for rank, place in zip(ranks, found, strict=True)]


def divide(names: Sequence[str], of_each: Sequence[Place], where: str) -> Parts:
    """Training is what says so or, where nothing does, all that is in no split."""
    members: dict[int | None, list[int]] = collections.defaultdict(list)
    for index, place in enumerate(of_each):
        members[place.rank].append(index)
    train = members.pop(TRAIN, None) or members.pop(None, [])
    fix = "Put training images beside it, in train/, or add --config.data.splits=none to train on it."
    require(train, f"All of {where} is held out, in {of_each[0].top}. {fix}")
    outside, *held_out = members.pop(None, []), *(members[rank] for rank in sorted(members, key=lambda x: x or 0))

    def tops(indices: Iterable[int]) -> str:
        return some(sorted({of_each[index].top for index in indices}), 3)

    def named(indices: list[int]) -> dict[str, int]:
        short = {f"{of_each[i].inside}/{names[i].rpartition('/')[2]}".lstrip("/"): i for i in indices}
        return dict(sorted(short.items())) if len(short) == len(indices) else {names[i]: i for i in indices}

    notes = [f"Trained on: {tops(train)}."] if len({of_each[index].top for index in train}) > 1 else []
    notes += [f"Held out: {tops(indices)}." for indices in held_out[:1]]
    notes += [f"Left out {len(x):,} images in {tops(x)}, a further held-out split." for x in held_out[1:]]
    if outside:
        notes.append(f"Left out {len(outside):,} images that are in no split: {some([names[i] for i in outside], 3)}.")
    return Parts(named(train), named(held_out[0]) if held_out else {}, tuple(notes))


def split_by_folder(names: Sequence[str], rule: str, where: str) -> Parts:
    return divide(names, places(names, rule, where), where)
