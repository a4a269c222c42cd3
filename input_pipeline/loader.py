"""Dataset → batches, through Grain. Its elements are whole batches, so data in memory costs one gather a step."""

import atexit
import contextlib
import itertools
import os
import signal
import sys
import types
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from fractions import Fraction
from typing import Any

import grain
import numpy as np

from common.data import Batch
from common.errors import require
from common.log import log
from input_pipeline import bad_files
from input_pipeline.buckets import bucket_at, scaled_batch_size
from input_pipeline.dataset import Dataset
from input_pipeline.images import CENTRE, Shape
from input_pipeline.records import READS_AT_ONCE

ENDLESS = 2**40  # steps
_ORDER, _AUGMENTATION, _STAND_INS = 1, 2, 3  # streams of random numbers


def _start_worker(worker: int, workers: int) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the trainer's to handle


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """Or each new process would run the caller's script again, and its training with it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _in_parallel[T](read: Callable[[Any], T], jobs: Sequence[Any], dataset: Dataset, ahead: int = 0) -> Iterator[T]:
    """`read` of each job, in order. Threads keep at least `ahead` of them going."""
    workers, done = dataset.workers, 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if workers == -1:  # starting them takes seconds
        workers = min(cores - 2, 16) if dataset.storage == "files" and cores > 4 and len(jobs) > 64 else 0
    if workers:
        results = grain.MapDataset.source(jobs).map(read).to_iter_dataset(grain.ReadOptions(0, 0))
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
        try:
            with contextlib.closing(iter(results.mp_prefetch(options, worker_init_fn=_start_worker))) as iterator:
                with _without_main():
                    first = list(itertools.islice(iterator, 1))  # which starts the workers
                for result in itertools.chain(first, iterator):
                    done += 1
                    yield result
            return
        except RuntimeError as error:
            if "terminated unexpectedly" not in str(error):
                raise
            # A scheduler signals every process of a job, and the trainer needs a few more batches before it can save.
            log.warning("A process that reads the data was stopped. Going on with threads, which are slower.")
    threads = 0 if dataset.storage == "memory" else max(min(cores, 4), ahead)
    rest = grain.MapDataset.source(jobs[done:]).map(read)
    with contextlib.closing(iter(rest.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))) as iterator:
        yield from iterator


def _close(reference: weakref.ref) -> None:
    """An endless stream is often abandoned, and Grain cannot stop its workers once Python is tearing down."""
    if (stream := reference()) and not stream.gi_running:
        stream.close()


class _Epochs:
    """0 … size − 1 over and over, in a new order each time. Only the latest order is kept."""

    def __init__(self, size: int, seed: list[int]) -> None:
        self.size, self.seed, self.latest = size, seed, (-1, np.arange(0))

    def _order(self, epoch: int) -> np.ndarray:
        if (latest := self.latest)[0] != epoch:  # read once, as threads share it
            self.latest = latest = epoch, np.random.default_rng([*self.seed, epoch]).permutation(self.size)
        return latest[1]

    def at(self, positions: np.ndarray) -> np.ndarray:
        epochs, within = np.divmod(positions, self.size)
        return np.concatenate([self._order(epoch)[within[epochs == epoch]] for epoch in np.unique(epochs)])


def train_batches(
    dataset: Dataset,
    *,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    multiple: int = 1,
    process_index: int = 0,
    process_count: int = 1,
) -> Generator[Batch, None, None]:
    """This process's rows of every step's batch, which depends on the seed and the step alone."""
    require(len(dataset), "There are no examples to train on. Check data.source.")
    require(batch_size > 0 and seed >= 0, "batch_size must be positive, and seed must not be negative.")
    shapes, members = zip(*dataset.indices_by_shape().items(), strict=True)
    base = (dataset.spec.height, dataset.spec.width)
    sizes = [
        scaled_batch_size(batch_size, base, shape, multiple) if dataset.buckets else batch_size for shape in shapes
    ]
    for size in sizes:
        require(size % process_count == 0, f"{process_count} processes cannot share {size} rows. Change batch_size.")
    steps_per_epoch = [Fraction(len(indices), size) for indices, size in zip(members, sizes, strict=True)]
    epochs = [_Epochs(len(indices), [seed, _ORDER, bucket]) for bucket, indices in enumerate(members)]

    def read(step: int) -> tuple[Batch, dict[int, str]]:
        bucket, earlier = bucket_at(step, steps_per_epoch, seed)
        size = sizes[bucket]
        mine = np.arange(size).reshape(process_count, -1)[process_index]
        rows = members[bucket][epochs[bucket].at(earlier * size + mine)]
        draws = np.random.default_rng([seed, _AUGMENTATION, step]).random((size, 3))[mine]
        flips = (draws[:, 2] < 0.5) & dataset.flip
        if dataset.fetch_flipped:
            return dataset.finish(dataset.fetch_flipped(rows, flips)), {}
        batch, bad = bad_files.fetch_with_stand_ins(
            dataset,
            members[bucket],
            rows,
            shapes[bucket],
            draws[:, :2],
            lambda i: (seed, _STAND_INS, step, int(mine[i])),
        )
        return dataset.finish(batch, flips if dataset.flip else None), bad

    def batches() -> Generator[Batch, None, None]:
        report = bad_files.reporter()
        ahead = min(3 * READS_AT_ONCE * process_count // batch_size, 32) if dataset.storage == "shards" else 0
        for batch, bad in _in_parallel(read, range(start_step, ENDLESS), dataset, ahead):
            report(bad)
            yield batch

    stream = batches()
    atexit.register(_close, weakref.ref(stream))
    return stream


def read_chunks(dataset: Dataset, chunks: Sequence[tuple[Shape, np.ndarray]]) -> Iterator[tuple[Batch, dict[int, str]]]:
    """For each (shape, indices), the good examples with their `name` and without augmentation, and the bad ones."""

    def read(chunk: tuple[Shape, np.ndarray]) -> tuple[Batch, dict[int, str]]:
        shape, indices = chunk
        batch, bad = dataset.fetch(indices, shape, np.full((len(indices), 2), CENTRE))
        names = [dataset.name(index) for index in indices if index not in bad]
        return dataset.finish(batch) | {"name": names} if names else {}, bad

    return _in_parallel(read, chunks, dataset)


def chunk(dataset: Dataset, indices: np.ndarray, size: Callable[[Shape], int]) -> list[tuple[Shape, np.ndarray]]:
    """The sorted indices, one shape after another, in runs of `size`."""
    chunks = []
    for shape, members in dataset.indices_by_shape().items():
        # Unlike np.isin, this does not read all the members again for each shard.
        inside = indices[np.searchsorted(members, indices, "right") > np.searchsorted(members, indices)]
        chunks += [(shape, inside[first : first + size(shape)]) for first in range(0, len(inside), size(shape))]
    return chunks


def evenly_spaced(dataset: Dataset, count: int | None) -> np.ndarray:
    return np.linspace(0, len(dataset), min(count or len(dataset), len(dataset)), endpoint=False).astype(int)


def ordered_batches(dataset: Dataset, batch_size: int, count: int | None = None) -> Iterator[Batch]:
    """All examples once, with their `name`, or `count` evenly spaced ones. The first would not do: names sort by class.

    A batch is short where it ends a shape or has lost a bad file.
    """
    report = bad_files.reporter()
    for batch, bad in read_chunks(dataset, chunk(dataset, evenly_spaced(dataset, count), lambda shape: batch_size)):
        report(bad)
        if batch:
            yield batch
