"""A trained bridge, for use from Python."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bridge import likeness, shared, whole
from bridge.method import like_target
from bridge.pipeline import MEAN, BridgePipeline
from bridge.residual import UNFINISHED
from bridge.tiles import Job, Tiles, ahead
from bridge.windows import Picture, Size, Window, all_of, mirrored
from common import runtime
from common.arrays import Images
from common.data import Batch
from common.errors import at_most, require
from common.log import log
from common.pipeline import Knobs
from common.sampling import model
from common.storage.scratch import Scratch
from common.values import FARTHEST, mostly_far
from configs import limits

HELD_PIXELS = 2**24  # of the sources that wait in a whole-image model's batches
GLANCE = 256  # pixels a side, by which a tiled source is compared with those of training


class Source(NamedTuple):
    picture: Picture
    size: Size  # of its result
    seen: np.ndarray  # what a whole-image network is given; of a source that is tiled, a sample of its pixels
    inside: Window | None  # where the source is in `seen`, unless it is tiled
    noise: np.ndarray | None = None


class Settings(NamedTuple):
    knobs: Knobs
    seed: int
    sampler: str | None
    tile: int | None
    tiled: bool


class Model(model.Model[BridgePipeline]):
    pipeline_class = BridgePipeline

    def translate(
        self,
        sources: Iterable[ArrayLike],
        *,
        steps: int | None = None,
        seed: int = 0,
        mean: bool = False,
        size: Size | None = None,
        tile: int | None = None,
        sampler: str | None = None,
        noise: ArrayLike | None = None,
        own_units: bool = False,
    ) -> np.ndarray | list[np.ndarray]:
        """Sources [N, H, W, C] in [−1, 1] → images of their size times the run's scale. Mixed sizes give a list.

        `mean` gives the expected image in place of a draw: in one call, whatever the steps and the seed.

        A patch model works at each source's own resolution, in tiles of `tile` pixels a side. A whole-image model
        works at the scale of its training, or at `size`.

        With `own_units`, both are in the data's units, and the images have the targets' type. Sources of whole
        numbers are always in their own units.

        `noise` is the sampler's first standard normal draw, at the size that the network works at, which for a patch
        model is the result's. Any later draws still come from `seed`.

            images = model.translate(sources, steps=1, seed=0)
        """
        settings = self.settings(steps, seed, size, sampler, tile=tile, mean=mean)
        given = self._sources(sources, size, own_units)
        if noise is not None:
            noise = np.asarray(noise, np.float32)
            sizes = {x.size if settings.tiled else x.seen.shape[:2] for x in given}
            wanted = [(len(given), *size, self.run.data.channels) for size in sizes]
            require([noise.shape] == wanted, f"noise must have the shape {wanted[0]}, not {noise.shape}.")
            given = [source._replace(noise=x) for source, x in zip(given, noise, strict=True)]
        with runtime.cached_compilation():
            return _stacked(list(self.results(given, settings, own_units)))

    def spread(
        self,
        sources: Iterable[ArrayLike],
        draws: int = 8,
        *,
        steps: int | None = None,
        seed: int = 0,
        size: Size | None = None,
        tile: int | None = None,
        sampler: str | None = None,
        own_units: bool = False,
    ) -> np.ndarray | list[np.ndarray]:
        """The standard deviation of each value over so many `draws` of `translate`, as float32: an uncertainty map.

        It is on the scale of [−1, 1], or with `own_units` in the data's units.

            uncertainty = model.spread(sources, 8, steps=1)
        """
        settings, given = self.settings(steps, seed, size, sampler, tile=tile), self._sources(sources, size, own_units)
        with runtime.cached_compilation():
            return _stacked([self.spread_of(x, number, draws, settings, own_units) for number, x in enumerate(given)])

    def untouched(self, source: ArrayLike, own_units: bool = False) -> np.ndarray:
        """What doing nothing gives: a source [H, W, C] in [−1, 1], with its result's size and channels."""
        picture = self._picture(np.asarray(source), own_units)
        return self.enlarged(picture, self._result_size(picture))

    def denoise(self, x: ArrayLike, t: ArrayLike, source: ArrayLike) -> Images:
        """The preconditioned, unclipped estimate of x₀ from x = α x₀ + β source + γ z at time t, all [B, H, W, C].

        x0 = model.denoise(x, 0.5, sources)
        """
        x, source = jnp.asarray(x, jnp.float32), jnp.asarray(source, jnp.float32)
        with runtime.cached_compilation():
            return self._denoise(self.params, x, jnp.broadcast_to(jnp.asarray(t, jnp.float32), len(x)), source)

    # The same in parts, for a stream of sources.

    def settings(
        self,
        steps: int | None,
        seed: int,
        size: Size | None,
        sampler: str | None,
        guidance: float | None = None,
        tile: int | None = None,
        mean: bool = False,
    ) -> Settings:
        tiled = self._is_tiled(size)
        require(not (tiled and size), "A patch model works at each source's own resolution. Leave out the size.")
        require(tiled or tile is None, "Only a patch model works in tiles. Leave out the tile, or give a size instead.")
        valid = tile is None or isinstance(tile, numbers.Integral) and tile > 0
        require(valid, f"tile must be a positive number of pixels, not {tile}.")
        steps = self.pipeline.chosen_sampling(sampler).default_steps if steps is None else steps
        steps, sampler = (1, MEAN) if mean else (steps, sampler)
        return Settings(self.knobs(steps, seed, size, sampler, guidance), seed, sampler, tile, tiled)

    def source(self, picture: Picture, size: Size | None, enlarged: bool = False) -> Source:
        """`enlarged` says that it has its target's size already, as in a batch."""
        result = picture.size if enlarged else self._result_size(picture)
        if not self._is_tiled(size):
            return Source(picture, result, *whole.fitted(self.run, self.pipeline.stride, picture, size))
        rows, columns = (slice(0, side, -(-side // GLANCE)) for side in picture.size)
        return Source(picture, result, picture.read((rows, columns)), None)

    def enlarged(self, picture: Picture, size: Size) -> np.ndarray:
        """All of a source at its result's `size`, with the target's channels."""
        return like_target(picture.resized(size, all_of(size)), self.run.data.channels)

    def warn_if_unlike(self, source: Source, name: str, warned: set[str]) -> None:
        """Once for each way of differing from the training sources, which it adds to `warned`."""
        found = likeness.difference(source.seen, self.run.data.source_statistics, self.run.data.source_values)
        if found and found[0] not in warned:
            warned.add(found[0])
            log.warning("Source %s is unlike those of training (%s): %s", name, *found)

    def request(self, source: Source) -> Batch:
        """For `generate`. Of a source that is tiled, it is the patch in the middle."""
        if source.inside:
            return {"source": source.seen} | ({} if source.noise is None else {"noise": source.noise})
        top, left = (max(0, (length - side) // 2) for length, side in zip(source.size, self.size, strict=True))
        middle = slice(top, top + self.size[0]), slice(left, left + self.size[1])
        return {"source": mirrored(functools.partial(source.picture.resized, source.size), middle, source.size)}

    def results(
        self, sources: Iterable[Source], settings: Settings, own_units: bool, first: int = 0
    ) -> Iterator[np.ndarray]:
        """One for each source, numbered from `first`. With `own_units`, only a part at a time is ever in floats."""
        values, channels = self.run.data.values, self.run.data.channels

        def converted(made: tuple[Job, Window, np.ndarray]) -> tuple[Job, Window, np.ndarray]:
            return made[0], made[1], values.restore(made[2]) if own_units else made[2]

        image, missing = np.empty(0), 0
        for job, window, part in ahead(converted, self._parts(sources, first, settings)):
            if not missing:
                image = np.empty((*job.size, channels), part.dtype)
                missing = image.size
            image[window] = part
            if not (missing := missing - part.size):
                yield image

    def spread_of(self, source: Source, number: int, draws: int, settings: Settings, own_units: bool) -> np.ndarray:
        """Its draws are the images from `number` × `draws` on: those that so many for each source would be."""
        valid = isinstance(draws, numbers.Integral) and draws > 1
        require(valid, f"A spread needs at least 2 draws, not {draws}.")
        at_most(limits.IMAGES, "The number of draws", (number + 1) * draws)
        if self.run.config.method == "residual":  # its finish keeps a small part of what is uncertain
            settings = settings._replace(sampler=UNFINISHED)
        channels, first = self.run.data.channels, number * draws
        squares = np.zeros((*source.size, channels), np.float32)
        with Scratch(source.size[1], channels) as means:  # Welford's method
            for job, window, part in self._parts(itertools.repeat(source, draws), first, settings):
                count, mean = job.number - first + 1, means[window]
                squares[window] += np.square(part - mean) * (1 - 1 / count)
                means[window] = mean + (part - mean) / count
        half_range = np.ptp(self.run.data.values.bounds(channels), axis=1) / 2 if own_units else 1
        return np.multiply(np.sqrt(squares, out=squares), half_range / math.sqrt(draws - 1), out=squares)

    def _parts(
        self, sources: Iterable[Source], first: int, settings: Settings
    ) -> Iterator[tuple[Job, Window, np.ndarray]]:
        knobs, seed, sampler, tile, tiled = settings
        jobs = ((Job(number, x.picture, x.size, x.noise), x) for number, x in enumerate(sources, first))
        if tiled:
            yield from Tiles(self, sampler, knobs, seed, tile).parts(job for job, _ in jobs)
            return
        pixels = 0

        def share(pair: tuple[Job, Source]) -> int:
            nonlocal pixels
            pixels += math.prod(pair[1].picture.size)
            return pixels // HELD_PIXELS

        for _, group in itertools.groupby(jobs, share):
            requests = (self.request(source) | {"job": (job, source)} for job, source in group)
            for batch in self.generate(requests, steps=knobs.steps, seed=seed, sampler=sampler, first=first):
                for made, (job, x) in zip(batch["generated"], batch["job"], strict=True):
                    parts = whole.enlarged(self.run, made[x.inside], x.seen[x.inside], x.picture, x.size)
                    yield from ((job, *part) for part in parts)
                    first += 1

    def _finished(self, batch: Batch) -> Batch:
        """So that previews and scores show what `translate` gives."""
        data, size = self.run.data, batch["source"].shape[1:3]
        pairs = zip(batch["generated"], (Picture(x, data.source_values) for x in batch["source"]), strict=True)
        return batch | {"generated": np.stack([shared.kept(data.shared, *x, size, all_of(size)) for x in pairs])}

    def _is_tiled(self, size: Size | None) -> bool:
        """A whole-image model of a degradation that is measured in pixels needs the source's own pixels too."""
        return self.run.config.data.fit == "patches" or not size and whole.degradations(self.run) <= whole.IN_PIXELS

    def _result_size(self, picture: Picture) -> Size:
        height, width = (max(1, round(side * self.run.data.scale)) for side in picture.size)
        return height, width

    def _sources(self, arrays: Iterable[ArrayLike], size: Size | None, own_units: bool) -> list[Source]:
        sources = [self.source(self._picture(np.asarray(array), own_units), size) for array in arrays]
        require(sources, "Give at least one source.")
        warned: set[str] = set()
        for number, source in enumerate(sources):
            self.warn_if_unlike(source, str(number), warned)
        return sources

    def _picture(self, source: np.ndarray, own_units: bool) -> Picture:
        channels, values = self.run.data.sides["source"]
        if source.ndim == 2 and source.shape[1] > 4:  # a narrower one is a row of a single image
            source = source[..., None]
        valid = source.ndim == 3 and source.shape[-1] == channels and source.size
        require(valid, f"Sources must be [count, height, width, {channels}], not each of shape {source.shape}.")
        low, high = source.min(), source.max()
        require(
            np.isfinite([low, high]).all(), "A source has nan or inf. Fill those with a number, as np.nan_to_num does."
        )
        source = source * np.uint8(255) if source.dtype == bool else source
        if own_units or source.dtype.kind in "iu":
            fault = values.other_scale(source)
            require(not fault, f"A source {fault}. Convert it to those units, or pass floats in [−1, 1] as they are.")
            return Picture(source, values, own_units=True)
        found = f"A source runs from {low:g} to {high:g}, and floats are taken to be in [−1, 1]."
        fix = "Pass sources / 127.5 - 1, or uint8, or add own_units=True." if values.is_bytes else "Add own_units=True."
        require(max(-low, high) < FARTHEST or not mostly_far(source, source), f"{found} {fix}")
        if values.is_bytes and self.run.data.scale != 1:  # 8 bits are enlarged in 8 bits, in whatever form they come
            pixels = values.restore(source)
            if np.abs(values.scale(pixels) - source).max() < 1e-5:
                return Picture(pixels, values, own_units=True)
        return Picture(source, values)

    @functools.cached_property
    def _denoise(self) -> Callable[..., Images]:
        return jax.jit(self.pipeline.denoise)


def _stacked(images: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    if len(images) == 1:
        return images[0][None]  # which may be large
    return np.stack(images) if len({image.shape for image in images}) == 1 else images
