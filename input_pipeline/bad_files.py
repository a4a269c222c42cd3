"""Files that cannot be read: a few are skipped without skewing the data, and too many stop a run before it starts."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from common.data import Batch
from common.errors import UserError, require
from common.log import log
from input_pipeline.dataset import Dataset, stack, unstack
from input_pipeline.images import CENTRE, Shape
from input_pipeline.sources.files import folder_of
from input_pipeline.sources.listing import Listing, Split

A_FEW = 10  # bad files are always skipped, unless they are a whole class
MOST_BAD = 0.1  # of a split
MOST_BAD_IN_A_FOLDER = 0.5  # or in a class
SAMPLED, SAMPLED_IN_A_FOLDER = 512, 64  # of a split that is too large to read through
FOLDERS_PROBED = 1000  # the largest, beside every class
RANDOM_TRIES = 64  # for a stand-in

Faults = dict[int, str]  # an example's row → why it cannot be read


def _read(dataset: Dataset, rows: Iterable[int]) -> Faults:
    def faults(row: int) -> Faults:
        return dataset.fetch(np.array([row]), (1, 1), np.array([CENTRE]))[1]

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return {row: why for found in threads.map(faults, rows) for row, why in found.items()}


def _sample(rows: Sequence[int], count: int) -> list[int]:
    """The same on every host and at every start."""
    return [rows[i] for i in np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False).tolist()]


def _groups(listing: Listing, split: Split, classes: bool) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The rows of each class and of each large folder, by what to call it."""
    of_class, of_folder = collections.defaultdict(list), collections.defaultdict(list)
    for row, index in enumerate(split.values() if listing.files else ()):
        of_folder[folder_of(listing.files[index])].append(row)
        if classes and listing.labels:
            of_class[listing.labels[index]].append(row)
    largest = sorted(of_folder.items(), key=lambda item: -len(item[1]))[:FOLDERS_PROBED]
    return (
        {f"the class {listing.class_names[label]}": rows for label, rows in of_class.items()},
        {f"{folder}/": rows for folder, rows in largest if len(rows) > A_FEW},
    )


def _require_few(where: str, rows: Sequence[int], read: Sequence[int], bad: Faults, most: float, whole: bool) -> None:
    """`read` is all of `rows` or a fair sample. With `whole`, even a few are too many if they are all of them."""
    reasons = [bad[row] for row in read if row in bad]
    share = len(reasons) / max(1, len(read))
    if share > most and share * len(rows) > A_FEW or whole and share == 1:
        count = f"{len(reasons):,}" if len(read) == len(rows) else f"By a sample, {share:.0%}"
        limit = f", and a run stops past {most:.0%}" if share < 1 else ""
        raise UserError(f"{count} of the {len(rows):,} examples in {where} cannot be read{limit}. {reasons[0]}")


def require_readable(dataset: Dataset, listing: Listing, split: Split, training: bool, source: str) -> None:
    """Stops at a class or a folder that is mostly bad, and past MOST_BAD. A large split is sampled."""
    everything, (classes, folders) = range(len(split)), _groups(listing, split, training)
    groups = [(name, rows, False) for name, rows in folders.items()] + [(*group, True) for group in classes.items()]
    if dataset.read_through:
        bad = {row: dataset.bad_files[name] for row, name in enumerate(split) if name in dataset.bad_files}
        sample: Sequence[int] = everything
    else:
        sample = _sample(everything, SAMPLED)
        bad = _read(dataset, {*sample, *(row for _, rows, _ in groups for row in _sample(rows, 2))})
    for name, rows, whole in groups if bad else ():
        if not bad.keys().isdisjoint(rows):
            read = rows if dataset.read_through else _sample(rows, SAMPLED_IN_A_FOLDER)
            found = bad if dataset.read_through else _read(dataset, read)
            _require_few(name, rows, read, found, MOST_BAD_IN_A_FOLDER, whole)
    where = f"the {'training' if training else 'held-out'} split of {source}"
    _require_few(where, everything, sample, bad, MOST_BAD, whole=training)


def without_unreadable_buckets(dataset: Dataset) -> Dataset:
    """A bucket of bad files alone would have no stand-ins, when its turn came."""
    if dataset.read_through or not dataset.buckets:
        return dataset
    buckets, bad = {}, dict(dataset.bad_files)
    for shape, rows in dataset.buckets.items():
        if any(not _read(dataset, [row]) for row in rows):
            buckets[shape] = rows
        else:
            bad |= {dataset.name(row): why for row, why in _read(dataset, rows).items()}
    require(buckets, f"No image can be read. {next(iter(bad.values()), '')}")
    return dataclasses.replace(dataset, buckets=buckets, bad_files=bad)


def report_left_out(dataset: Dataset) -> None:
    for why in dataset.bad_files.values():
        log.warning("%s", why)
    if count := len(dataset.bad_files):
        log.warning("Skipping %d of %d examples, which cannot be read.", count, count + len(dataset))


def reporter() -> Callable[[Faults], None]:
    """Names each bad example when it first comes up."""
    seen: set[int] = set()

    def report(bad: Faults) -> None:
        for row in sorted(bad.keys() - seen):
            seen.add(row)
            log.warning("%s Bad examples skipped so far: %d.", bad[row], len(seen))

    return report


def candidates(members: np.ndarray, seed: Sequence[int]) -> Iterator[np.ndarray]:
    """Random ones, and in the end every one, so that a single good file is still found."""
    draws = np.random.default_rng(seed).integers(len(members), size=RANDOM_TRIES)
    yield from members[draws, None]
    yield from np.roll(members, -draws[0])[:, None]


def fetch_with_stand_ins(
    dataset: Dataset,
    members: np.ndarray,
    rows: np.ndarray,
    shape: Shape,
    places: np.ndarray,
    seed_of: Callable[[int], Sequence[int]],
) -> tuple[Batch, Faults]:
    """A bad example's place in the batch goes to any good one of its bucket's `members`, each as likely as the next.

    `seed_of` that place decides which, so no other row or host has a say in it.
    """
    batch, bad = dataset.fetch(rows, shape, places)
    if not bad:
        return batch, bad
    good, examples = iter(unstack(batch)), []
    for number, (row, place) in enumerate(zip(rows, places, strict=True)):
        if row not in bad:
            examples.append(next(good))
            continue
        for candidate in candidates(members, seed_of(number)):
            stand_in, also_bad = dataset.fetch(candidate, shape, place[None])
            if not also_bad:
                break
            bad |= also_bad
        else:
            raise UserError(f"No image of shape {shape} can be read any more. {bad[row]}")
        examples += unstack(stand_in)
    return stack(examples), bad
