"""What to generate for a run's previews and scores: its classes, or its data's captions or sources."""

import itertools
from collections.abc import Iterator

import numpy as np

from common.data import Batch, to_float
from common.storage.workdir import Run
from input_pipeline import loader
from input_pipeline.dataset import Dataset, unstack

TEXT_KEYS = ("caption", "text", "text_mask")  # prepared data has the last two, and then needs no text encoder


def examples(dataset: Dataset, count: int | None = None) -> Iterator[Batch]:
    return itertools.chain.from_iterable(map(unstack, loader.ordered_batches(dataset, 64, count)))


def from_pairs(dataset: Dataset, repeats: int, count: int | None = None) -> Iterator[Batch]:
    for number, example in enumerate(examples(dataset, count)):
        row = {"source": to_float(example["source"]), "target": to_float(example["image"]), "name": example["name"]}
        yield from itertools.repeat(row | {"source_id": np.int32(number)}, repeats)


def for_run(run: Run, dataset: Dataset | None, count: int, repeats: int = 1) -> Iterator[Batch]:
    """`count` requests. A bridge gets `repeats` for each source, or more if its sources are few."""
    requests: list[Batch] = [{"label": np.int32(label)} for label in range(len(run.data.class_names))] or [{}]
    if dataset and run.data.source_channels:
        repeats = repeats if dataset.patches else max(repeats, -(-count // len(dataset)))
        return itertools.islice(from_pairs(dataset, repeats, -(-count // repeats)), count)
    if dataset and run.data.captioned:
        requests = [{key: example[key] for key in TEXT_KEYS if key in example} for example in examples(dataset, count)]
    return itertools.islice(itertools.cycle(requests), count)


def previewed(run: Run, dataset: Dataset | None) -> list[Batch]:
    return list(for_run(run, dataset, 20 if run.data.width <= 32 else 8)) if run.config.sample_every else []


def needs_data(run: Run) -> bool:
    return bool(run.data.source_channels or run.data.captioned)
