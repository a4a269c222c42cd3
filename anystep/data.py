"""A stored run's data: found where it was, and checked to be what it was."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from anystep.binding import DATA_TABLES
from common.choices import parse
from common.config import override
from common.data import Batch, DataSpec
from common.errors import UserError, require
from common.log import log
from common.storage.files import open_atomically
from common.storage.workdir import DATA_RECORD, HELD_OUT_COPY, WEIGHTS, Run, has_checkpoint, locate
from input_pipeline import chains, loader, opening, scales
from input_pipeline.dataset import Dataset, in_memory
from input_pipeline.identity import Record
from input_pipeline.images import PATCHES
from input_pipeline.patches import Patches
from input_pipeline.sources import arrays
from input_pipeline.sources.files import some
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.pairs import DIRECTIONS

ACCEPT = "add --accept_changed_data"
KEPT_VALUES = 2**27  # in the copy of a held-out split


def for_training(
    config: ConfigDict,
    workdir: epath.Path,
    from_stored: bool,
    accept: bool,
    listing: Listing | None = None,
    earlier: Run | None = None,
) -> tuple[Dataset, Dataset, Callable[[], None]]:
    """Both splits, and a function that records them. `from_stored` says that data.source is the workdir's own.

    `earlier` is the run that is resumed, whose ranges stay, or the one that is fine-tuned.
    """
    path = workdir / DATA_RECORD
    record = Record.read(path) if has_checkpoint(workdir) else None
    known = earlier.data if earlier and has_checkpoint(workdir) else None
    open_split, directory = _opener(config, record if from_stored else None, listing, known)
    if earlier and not known and (known := scales.inherited(config, open_split("train").spec, earlier.data)):
        open_split, directory = _opener(config, None, listing, known)
    train, held_out = map(open_split, opening.SPLITS)
    if record and (changes := record.changes("train", train)):
        message = f"The training data has changed since {workdir} began: {changes}."
        require(accept, f"{message} Restore it, use a new workdir, or {ACCEPT}.")
        log.warning("%s", message)
    elif record:  # what was held out at the start stays the yardstick
        moved = dataclasses.replace(record, directory=directory)
        return train, held_out, lambda: None if moved == record else moved.write(path)

    def write() -> None:
        if listing:
            _keep_held_out(workdir / HELD_OUT_COPY, held_out)
        Record.of(train, held_out, directory, record).write(path)

    return train, held_out, write


def of_run(run: Run, workdir: epath.PathLike, given: Collection[str], split: str, accept: bool = False) -> Dataset:
    """One split of a trained model's data. `given` names the config fields that the user has set."""
    config, folder, named = run.config, locate(workdir), "data.source" in given
    if (folder / WEIGHTS).exists():
        _require_named(config.data, given, workdir)
    if config.data.source == arrays.SOURCE and split == "held_out" and (folder / HELD_OUT_COPY).exists():
        kept = _kept_whole if config.data.fit == PATCHES else _kept_held_out
        return kept(folder / HELD_OUT_COPY, run.data)
    run.require_plugins(DATA_TABLES)
    record = Record.read(folder / DATA_RECORD)
    open_split = _opener(config, None if named else record, known=run.data)[0]
    dataset = open_split(split)
    if split == "held_out":
        _require_held_out(config, None if accept else record, dataset, lambda: open_split("train"))
    if record and not accept and not any(field.startswith("data.") for field in given):
        changes = record.changes(split, dataset, ("removed", "changed"))
        message = f"The {split} split of {config.data.source} is not what {workdir} had: {changes}."
        require(not changes, f"{message} Restore it, name it with --config.data.source=PATH, or {ACCEPT}.")
    return dataset


def untrained(held_out: Dataset, train: Dataset, config: ConfigDict, workdir: epath.Path, accept: bool) -> Dataset:
    """The held-out split, for scores during training."""
    record = Record.read(workdir / DATA_RECORD) if has_checkpoint(workdir) and not accept else None
    _require_held_out(config, record, held_out, lambda: train)
    return held_out


def _keep_held_out(path: epath.Path, held_out: Dataset) -> None:
    """Data that was given in Python is gone when a later command wants to score against it."""
    spec = held_out.spec
    count = max(1, KEPT_VALUES // (spec.height * spec.width * (spec.channels + spec.source_channels)))
    path.unlink(missing_ok=True)
    batches = _whole_columns(held_out) if held_out.patches else loader.ordered_batches(held_out, count, count)
    for batch in itertools.islice(batches, 1):
        with open_atomically(path) as file:
            np.savez(file, **batch)


def _whole_columns(held_out: Dataset) -> Iterator[Batch]:
    """One batch, if there are examples. Their sizes differ, so each has keys of its own, as in `image.3`."""
    assert held_out.patches
    examples = loader.whole_pairs(held_out, max(1, KEPT_VALUES // held_out.patches.size))
    if columns := {f"{key}.{row}": x for row, example in enumerate(examples) for key, x in example.items()}:
        yield columns


def _kept_whole(path: epath.Path, spec: DataSpec) -> Dataset:
    examples = collections.defaultdict[str, Batch](dict)
    with path.open("rb") as file:
        for column, x in np.load(file).items():
            key, _, row = column.partition(".")
            examples[row][key] = x.item() if x.dtype.kind == "U" else x
    rows = list(examples.values())
    names, area = [row.pop("name") for row in rows], np.median([row["image"][..., 0].size for row in rows])
    patches = Patches(spec, names, rows.__getitem__, area / (spec.height * spec.width), rows[0]["image"].nbytes, True)
    images = [row["image"] for row in rows]
    return Dataset(spec, names, patches.fetch, "memory", lambda: images, lambda row: [], scales=False, patches=patches)


def _kept_held_out(path: epath.Path, spec: DataSpec) -> Dataset:
    with path.open("rb") as file:
        rows = {key: x.tolist() if x.dtype.kind == "U" else x for key, x in np.load(file).items()}
    return dataclasses.replace(in_memory(spec, rows.pop("name"), rows, lambda index: []), scales=False)


def _require_named(data: ConfigDict, given: Collection[str], export: epath.PathLike) -> None:
    """An export may be a stranger's, so it chooses no folder."""
    built_in = data.source in opening.BUILT_IN and not os.path.exists(data.source)
    require(
        "data.source" in given or built_in,
        f"{export} is an export, so the data that it names ({data.source or 'none'}) is not read on its word. "
        "Name it with --config.data.source=PATH; to translate other images, give --sources.",
    )
    require(
        "data.degrade" in given or "masked" not in chains.names(data.degrade),
        f"{export} is an export, so the masks that it names are not read on its word. "
        "Name them with --config.data.degrade=\"masked('PATH')\"; to translate other images, give --sources.",
    )
    if data.layout and "data.layout" not in given and not built_in:
        _, args, kwargs = parse(data.layout, "data.layout")
        paths = [str(x) for x in (*args, *kwargs.values()) if x not in tuple(DIRECTIONS)]
        inside = all(path.partition("/")[0] == "PATH" and ".." not in path for path in paths)
        require(inside, f"The data.layout of {export}, {data.layout}, reads outside PATH. Set --config.data.layout.")


def _require_held_out(
    config: ConfigDict, record: Record | None, held_out: Dataset, train: Callable[[], Dataset]
) -> None:
    fix = "Add a val/ folder, give --sources or --reference, or score with --config.evaluate_split=train."
    require(len(held_out), f"{config.data.source} has no held-out images. {fix}")
    trained = record.trained_among(held_out, train) if record else []
    message = f"{len(trained)} images that are held out now were trained on: {some(trained, 3)}."
    require(not trained, f"{message} Undo the change to the data or its split, or {ACCEPT}.")


def _opener(
    config: ConfigDict, record: Record | None, listing: Listing | None = None, known: DataSpec | None = None
) -> tuple[Callable[[str], Dataset], str]:
    """A relative source starts where training did or, if it is no longer there, here. Also returns which."""

    def opener(source: str) -> Callable[[str], Dataset]:
        degrade = opening.anchored_masks(config.data.degrade, record.directory) if record else config.data.degrade
        data = override(config, {"data.source": source, "data.degrade": degrade}).data
        settled = opening.settled(data, listing, known)
        return functools.cache(functools.partial(opening.open_dataset, data, listing=settled, known=known))

    if record and (anchored := opening.anchored(config.data.source, record.directory)) != config.data.source:
        if opening.is_there(anchored):
            return opener(anchored), record.directory
        if not opening.is_there(config.data.source):
            raise UserError(f"The run's data, {anchored}, is no longer there. Give --config.data.source=PATH.")
    return opener(config.data.source), os.getcwd()
