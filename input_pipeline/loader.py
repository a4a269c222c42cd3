"""Dataset → batches."""

import functools
import itertools

import numpy as np


@functools.lru_cache(4)
def _order(size, seed, epoch):
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


def train_batches(dataset, *, batch_size, seed, start_step=0, multiple=1, process_index=0, process_count=1, workers=-1):
    rows = slice(process_index * batch_size // process_count, (process_index + 1) * batch_size // process_count)
    for step in itertools.count(start_step):
        epochs, places = np.divmod(step * batch_size + np.arange(batch_size), len(dataset))
        indices = np.concatenate([_order(len(dataset), seed, int(e))[places[epochs == e]] for e in np.unique(epochs)])
        flips = (np.random.default_rng([seed, 1, step]).random(batch_size) < 0.5) & dataset.flip
        yield dataset.read(indices[rows], flips[rows])


def ordered_batches(dataset, batch_size, count=None, workers=-1):
    count = len(dataset) if count is None else min(count, len(dataset))
    for start in range(0, count, batch_size):
        indices = np.arange(start, min(start + batch_size, count))
        yield dataset.read(indices, np.zeros(len(indices), bool)) | {"name": [dataset.name(i) for i in indices]}
