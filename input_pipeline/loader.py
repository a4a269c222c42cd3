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
from input_pipeline.dataset import Dataset, orient, recolour
from input_pipeline.images import CENTRE, BadFile, Shape
from input_pipeline.patches import Example
from input_pipeline.pool import Pool
from input_pipeline.records import READS_AT_ONCE
from input_pipeline.sources.held_out import name_hash

ENDLESS = 2**40  # steps
MOST_PATCHES = 5000  # that stand for a whole split, unless it has more images
PATCHES_OF_ONE = 8  # that a sample takes at least from an image which has to be decoded for it
_ORDER, _AUGMENTATION, _STAND_INS, _TURNS, _DEGRADATION, _POOL, _FIXED, _COLOURS = range(1, 9)  # random streams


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
    workers, done = 0 if dataset.patches else dataset.workers, 0  # each process would hold the images again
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

    patches, pool = dataset.patches, None
    if patches and not patches.kept:
        pool = Pool(patches, lambda visit: epochs[0].at(np.array([visit])).item(), (seed, _POOL), dataset.workers)

    def read(step: int) -> tuple[Batch, dict[int, str]]:
        bucket, earlier = bucket_at(step, steps_per_epoch, seed)
        size, shape = sizes[bucket], shapes[bucket]
        mine = np.arange(size).reshape(process_count, -1)[process_index]
        draws = np.random.default_rng([seed, _AUGMENTATION, step]).random((size, 3))[mine]
        flips, turns = (draws[:, 2] < 0.5) & dataset.flip, np.zeros(len(mine), int)
        if dataset.turn:  # an oblong keeps its shape only under half turns
            turns = np.random.default_rng([seed, _TURNS, step]).integers(4, size=size)[mine]
            turns = turns if shape[0] == shape[1] else turns // 2 * 2
        if pool:
            batch, bad = pool.fetch(earlier * size + mine, draws[:, :2])
        else:
            rows = members[bucket][epochs[bucket].at(earlier * size + mine)]
            if dataset.fetch_flipped:
                batch, bad, flips = dataset.fetch_flipped(rows, flips), {}, np.zeros_like(flips)
            else:
                batch, bad = bad_files.fetch_with_stand_ins(
                    dataset,
                    members[bucket],
                    rows,
                    shape,
                    draws[:, :2],
                    lambda i: (seed, _STAND_INS, step, int(mine[i])),
                )
        orient(batch, flips, turns)
        if dataset.recolour:
            colours = np.random.default_rng([seed, _COLOURS, step]).random((size, 1 + dataset.spec.channels))
            recolour(batch, colours[mine])
        return dataset.finish(batch, ((seed, _DEGRADATION, step, row) for row in mine.tolist())), bad

    def batches() -> Generator[Batch, None, None]:
        report, steps = bad_files.reporter(), range(start_step, ENDLESS)
        ahead = min(3 * READS_AT_ONCE * process_count // batch_size, 32) if dataset.storage == "shards" else 0
        with contextlib.closing(pool) if pool else contextlib.nullcontext():
            for batch, bad in map(read, steps) if pool else _in_parallel(read, steps, dataset, ahead):
                report(bad)
                yield batch

    stream = batches()
    atexit.register(_close, weakref.ref(stream))
    return stream


def _fixed_seed(name: str, number: int = 0) -> tuple[int, ...]:
    """For what is random in an example outside training, whatever else is read with it."""
    return _FIXED, name_hash(name), number


def read_chunks(dataset: Dataset, chunks: Sequence[tuple[Shape, np.ndarray]]) -> Iterator[tuple[Batch, dict[int, str]]]:
    """For each (shape, indices), the good examples with their `name` and without augmentation, and the bad ones.

    For patches, index + n × len(dataset) is that example's nth, at a random place that never changes.
    """

    def read(chunk: tuple[Shape, np.ndarray]) -> tuple[Batch, dict[int, str]]:
        shape, (numbers, rows) = chunk[0], np.divmod(chunk[1], len(dataset))
        names, places = [dataset.name(row) for row in rows], np.full((len(rows), 2), CENTRE)
        seeds = list(map(_fixed_seed, names, numbers.tolist()))
        if dataset.patches:
            places = np.array([np.random.default_rng([_AUGMENTATION, *seed]).random(2) for seed in seeds])
        batch, bad = dataset.fetch(rows, shape, places)
        if not (good := [n for n, row in enumerate(rows) if row not in bad]):
            return {}, bad
        return dataset.finish(batch, (seeds[n] for n in good)) | {"name": [names[n] for n in good]}, bad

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


def _spread_patches(dataset: Dataset, batch_size: int, count: int | None) -> list[tuple[Shape, np.ndarray]]:
    """Chunks of `count` patches, or of enough to cover the images."""
    patches, size = dataset.patches, len(dataset)
    assert patches
    count = count or max(size, min(int(size * patches.area), MOST_PATCHES))
    rows = evenly_spaced(dataset, count if patches.kept or count >= size else -(-count // PATCHES_OF_ONE))
    which, numbers = np.divmod(np.arange(count) * len(rows), count)
    indices = rows[which] + numbers // len(rows) * size
    shape = dataset.spec.height, dataset.spec.width
    return [(shape, indices[first : first + batch_size]) for first in range(0, count, batch_size)]


def ordered_batches(dataset: Dataset, batch_size: int, count: int | None = None) -> Iterator[Batch]:
    """All examples once, with their `name`, or `count` evenly spaced ones. The first would not do: names sort by class.

    A batch is short where it ends a shape or has lost a bad file. An image may give several patches.
    """
    report = bad_files.reporter()
    if dataset.patches and len(dataset):
        chunks = _spread_patches(dataset, batch_size, count)
    else:
        chunks = chunk(dataset, evenly_spaced(dataset, count), lambda shape: batch_size)
    for batch, bad in read_chunks(dataset, chunks):
        report(bad)
        if batch:
            yield batch


def read_whole(dataset: Dataset, rows: np.ndarray) -> Iterator[tuple[Example, dict[int, str]]]:
    """For each of these rows of a data set of patches, the whole example with its `name`, or what is wrong with it."""

    def read(row: int) -> tuple[Example, dict[int, str]]:
        assert dataset.patches
        try:
            return dataset.patches.whole(row, _fixed_seed(name := dataset.name(row))) | {"name": name}, {}
        except BadFile as error:
            return {}, {row: str(error)}

    return _in_parallel(read, rows.tolist(), dataset) if len(rows) else iter(())


def whole_pairs(dataset: Dataset, count: int | None = None) -> Iterator[Example]:
    """The `name`, `image` and `source` of each example of a data set of patches, or of `count` evenly spaced ones.

    Each is [H, W, C] in batch form. The source has its own size, and the image is `scale` times that.
    """
    report = bad_files.reporter()
    for example, bad in read_whole(dataset, evenly_spaced(dataset, count)):
        report(bad)
        if example:
            yield example
