"""A patch model's way: each source at its own resolution, in tiles that the devices share.

Every step needs more context. So where that would make the margins wide, all tiles take one step before any takes the
next, and the sampler's state waits on disk.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import tqdm
from jax.experimental import multihost_utils

from bridge import shared, tiling
from bridge.pipeline import BridgePipeline
from bridge.windows import Picture, Size, Window, all_of, mirrored, overlap, size_of, within
from common.arrays import padded_indices
from common.data import Batch
from common.devices.parallel import put
from common.pipeline import Knobs
from common.sampling.model import Model, finite
from common.storage.scratch import Scratch

STATE_COST = 1.2  # times the work, for keeping the state between steps
CALLS_AT_ONCE = 16  # so that a method need not redo what comes before and after its steps; Ctrl-C waits for them


class Job(NamedTuple):
    """One image to make."""

    number: int
    source: Picture
    size: Size
    noise: np.ndarray | None = None


class _Image(NamedTuple):
    job: Job
    tiling: tiling.Tiling
    passes: int


def ahead[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with each item's work done in a thread while the caller is busy with its neighbour."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting: collections.deque[concurrent.futures.Future[R]] = collections.deque()
        for item in items:
            waiting.append(thread.submit(work, item))
            if len(waiting) > 1:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


class Tiles:
    def __init__(self, model: Model[BridgePipeline], sampler: str | None, knobs: Knobs, seed: int, tile: int | None):
        self._model, self._sampler, self._knobs, self._seed, self._tile = model, sampler, knobs, np.uint32(seed), tile
        self._sampling = model.pipeline.chosen_sampling(sampler)

    def parts(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Window, np.ndarray]]:
        """Parts in [−1, 1] that cover each image once, one image after another."""
        for (_, passes), images in itertools.groupby(map(self._planned, jobs), lambda x: (x.tiling.shape, x.passes)):
            for job, window, part in (self._pass if passes == 1 else self._by_steps)(images):
                if min(size_of(inside := overlap(window, all_of(job.size)))) > 0:
                    part = finite(part[within(inside, window)])
                    yield job, inside, shared.kept(self._model.run.data.shared, part, job.source, job.size, inside)

    def _planned(self, job: Job) -> _Image:
        pipeline, calls, per_step = self._model.pipeline, self._knobs.steps, self._sampling.calls_per_step
        geometry = job.size, self._model.size, pipeline.stride
        reach, step_reach = pipeline.reach(calls), pipeline.reach(min(calls, per_step))
        if reach is None or step_reach is None:
            return _Image(job, tiling.blended(*geometry, self._tile), 1)
        narrow = tiling.MARGINS * reach <= (self._tile or tiling.TILE_SIDES[0])
        together = _Image(job, tiling.exact(*geometry, reach, self._tile), 1) if narrow else None
        tiles = tiling.exact(*geometry, step_reach, self._tile)
        passes = -(-calls // per_step) if tiles.total > 1 else 1
        # A network's work on a pixel goes about as its reach does.
        if together and together.tiling.pixels * reach <= STATE_COST * passes * tiles.pixels * step_reach:
            return together
        return _Image(job, tiles, passes)

    def _by_steps(self, images: Iterable[_Image]) -> Iterator[tuple[Job, Window, np.ndarray]]:
        channels = sum(x.shape[-1] for x in jax.tree.leaves(self._sampling.state))
        for image in images:
            with Scratch(image.tiling.canvas[1], channels) as old, Scratch(image.tiling.canvas[1], channels) as new:
                for step in range(image.passes - 1):
                    for _, window, state in self._pass([image], step, old):
                        new[window] = state
                    old, new = new, old
                yield from self._pass([image], image.passes - 1, old)

    def _pass(
        self, images: Iterable[_Image], step: int = 0, state: Scratch | None = None
    ) -> Iterator[tuple[Job, Window, np.ndarray]]:
        """Over images with tiles of one shape. Any pass but the last gives the state, joined along the channels."""
        first = next(images := iter(images))
        tiles = ((x, window) for x in itertools.chain([first], images) for window in x.tiling.windows())
        size = self._model.batch_size(first.tiling.shape)
        batches = ahead(partial(_inputs, size, state), itertools.batched(tiles, size))
        launched = ((owners, self._launch(first, step, inputs)) for owners, inputs in batches)
        # One batch ahead, so that an accelerator works while the host does.
        done = (current for current, _ in itertools.pairwise(itertools.chain(launched, [((), None)])))
        results = (pair for owners, made in done for pair in zip(owners, np.asarray(made), strict=False))
        for image, tile in results:
            own = itertools.chain([tile], (tile for _, tile in itertools.islice(results, image.tiling.total - 1)))
            title = f"Step {step + 1} of {image.passes}" if image.passes > 1 else None
            hidden = image.tiling.total == 1 or jax.process_index() > 0 or None
            bar = tqdm.tqdm(own, title, image.tiling.total, leave=False, unit="tile", delay=0.5, disable=hidden)
            yield from ((image.job, *part) for part in image.tiling.joined(bar))

    def _launch(self, image: _Image, step: int, inputs: Batch) -> jax.Array | np.ndarray:
        samplers = self._model.samplers
        sampler, weights = samplers.compiled(self._sampler, image.tiling.shape), self._model.weights()
        state = inputs.pop("state", None)
        rows, numbers = put((inputs, inputs.pop("number")), samplers.layout.by_row)
        arguments = *weights, rows, numbers, self._seed
        if state is None:
            return sampler(*arguments, self._knobs, CALLS_AT_ONCE)
        shapes, structure = jax.tree.flatten(self._sampling.state)
        leaves = np.split(state, np.cumsum([x.shape[-1] for x in shapes[:-1]], dtype=int), -1)
        knobs = self._knobs._replace(begin=step / image.passes, end=(step + 1) / image.passes)
        made, state = sampler.leg(*arguments, knobs, put(jax.tree.unflatten(structure, leaves), samplers.layout.by_row))
        if step + 1 == image.passes:
            return made
        return np.concatenate(multihost_utils.process_allgather(jax.tree.leaves(state), tiled=True), -1)


def _inputs(size: int, state: Scratch | None, tiles: tuple[tuple[_Image, Window], ...]) -> tuple[list[_Image], Batch]:
    """Each tile's image, and a batch of `size` for them."""

    def row(job: Job, window: Window) -> Batch:
        source = mirrored(partial(job.source.resized, job.size), window, job.size)
        inputs = {"source": source, "corner": np.array([span.start for span in window], np.int32)}
        inputs |= {} if job.noise is None else {"noise": mirrored(job.noise.__getitem__, window, job.size)}
        return inputs | {"number": np.array(job.number)} | ({} if state is None else {"state": state[window]})

    rows, take = [row(image.job, window) for image, window in tiles], padded_indices(len(tiles), size)
    return [image for image, _ in tiles], {name: np.stack([rows[i][name] for i in take]) for name in rows[0]}
