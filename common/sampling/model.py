"""A trained model: turns a stream of requests into images, in batches, on every device."""

import copy
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath

from common import runtime
from common.arrays import padded_indices
from common.choices import parse
from common.config import override
from common.data import Batch
from common.devices.parallel import Layout, mesh, put
from common.errors import at_most, require
from common.log import log
from common.networks.backend import allocator
from common.networks.backend.selection import on_cpu
from common.networks.blueprint import Params
from common.pipeline import Knobs, Pipeline, Sampling, load_all
from common.sampling.sampler import Sampler
from common.storage import exports
from common.storage.files import configure_buckets
from common.storage.workdir import RELOCATABLE, RESUMABLE, Run, locate, read_run
from configs import limits

LARGEST_SIDE = 4096
LARGEST_BATCH = 256  # for each device
PIXELS_PER_BATCH = {"cpu": 2**16, "accelerator": 2**21}  # for each device
CONDITIONS = ("label", "text", "text_mask", "source")
NEEDED_FOR_GUIDANCE = "Guidance needs a model trained with labels or captions, and some condition_dropout."

Self = TypeVar("Self", bound="Model")


class Model:
    def __init__(self, run: Run, pipeline: Pipeline, params: Params, step: int, layout: Layout | None = None):
        self.run, self.pipeline, self.params, self.step = run, pipeline, params, step
        self._layout = Layout(layout.mesh) if layout else mesh()
        self._compiled = functools.cache(self._compile)
        self._frozen = functools.cache(lambda: put(load_all(pipeline.frozen_for_sampling), self._layout.replicated))
        self._cast: tuple[Params, Params] = {}, {}  # some weights, and their copy as the layers read it

    @classmethod
    def load(cls: type[Self], workdir: epath.PathLike, build: Callable[[Run], Pipeline], **overrides: Any) -> Self:
        runtime.enable_compilation_cache()
        runtime.skip_idle_plugins()
        configure_buckets()
        folder = locate(workdir)
        stored = read_run(folder)
        run = Run(override(stored.config, overrides), stored.data)
        for field in overrides.keys() - RESUMABLE - RELOCATABLE:
            require(field.startswith("data."), f"The config field {field} is part of the trained model. Leave it out.")
        for field in overrides.keys() & RELOCATABLE:
            alike = parse(overrides[field], field).name == parse(stored.config[field], field).name
            require(alike, f"The model's {field} is {stored.config[field]}. Give another copy of it, or leave it out.")
        require(run.config.get("guidance") in (run.guidance, stored.config.get("guidance")), NEEDED_FOR_GUIDANCE)
        pipeline = build(run)
        return cls(run, pipeline, *exports.read_weights(folder, pipeline.blueprint.shapes))

    def with_weights(self: Self, params: Params, step: int) -> Self:
        """Shares what this model has compiled and loaded."""
        other = copy.copy(self)
        other.params, other.step = params, step
        return other

    @property
    def size(self) -> tuple[int, int]:
        """Of the training images."""
        return self.run.data.height, self.run.data.width

    def sampling(self, sampler: str | None = None, size: tuple[int, int] | None = None) -> Sampling:
        size = size or self.size
        stride = self.pipeline.stride
        require(
            all(0 < side <= LARGEST_SIDE and side % stride == 0 for side in size),
            f"The size {size[0]}x{size[1]} must have sides that are multiples of {stride}, up to {LARGEST_SIDE}.",
        )
        return self.pipeline.sampling(sampler or self.run.config.sampler, size)

    def generate(
        self,
        rows: Iterable[Batch],
        *,
        steps: int,
        seed: int = 0,
        size: tuple[int, int] | None = None,
        sampler: str | None = None,
        guidance: float | None = None,
        progress: float = 1.0,
    ) -> Iterator[Batch]:
        """Yields the rows in batches, with `generated` added: floats in [−1, 1].

        A row is one image's request: a `label`, a `caption`, a `source` of the size to generate, or nothing. Other keys
        pass through. The noise of image i depends on `seed` and i alone.
        """
        guidance = self.run.guidance if guidance is None else guidance
        require(isinstance(steps, numbers.Integral) and steps > 0, f"steps must be a positive integer, not {steps}.")
        at_most(limits.SAMPLING_STEPS, "steps", steps)
        require(isinstance(seed, numbers.Integral) and 0 <= seed < 2**32, f"seed must be in [0, 2**32), not {seed}.")
        require(math.isfinite(guidance), f"guidance must be finite, not {guidance}.")
        require(guidance == 1 or self.run.guidable, NEEDED_FOR_GUIDANCE)
        if (calls := self.sampling(sampler, size).calls(steps)) != steps:
            log.warning("This sampler cannot make exactly %d network calls, and makes %d.", steps, calls)
        knobs = Knobs(np.int32(calls), np.float32(guidance), np.float32(0), np.float32(progress))
        launched = self._launched(rows, knobs, np.uint32(seed), size or self.size, sampler)
        # One batch ahead, so that an accelerator works while the caller does.
        return (_fetched(*current) for current, _ in itertools.pairwise(itertools.chain(launched, [()])))

    def images(self, rows: Iterable[Batch], **options: Any) -> list[np.ndarray]:
        return [image for batch in self.generate(rows, **options) for image in batch["generated"]]

    def _cast_weights(self) -> Params:
        if self._cast[0] is not self.params:
            self._cast = self.params, self.pipeline.blueprint.as_read(self.params)
        return self._cast[1]

    def _launched(self, rows: Iterable[Batch], knobs: Knobs, seed: Any, size: Any, sampler: Any) -> Iterator[Any]:
        """Each batch with its length and its padded images, which the devices may still be making."""
        first, images, weights = 0, None, (self._cast_weights(), self._frozen())
        for shape, group in itertools.groupby(rows, lambda row: row["source"].shape[:2] if "source" in row else size):
            generate, padded = self._compiled(sampler, tuple(shape)), 0
            while chunk := list(itertools.islice(group, self._batch_size(shape))):
                batch = {name: _stacked([row[name] for row in chunk]) for name in chunk[0]}
                # Few sizes are ever compiled, and a short last batch reuses the one before it.
                padded = padded or self._layout.mesh.size * _power_of_two(len(chunk) / self._layout.mesh.size)
                encoded = self.pipeline.on_host(batch)
                take = padded_indices(len(chunk), padded)
                inputs = {name: encoded[name][take] for name in CONDITIONS if name in encoded}, first + take
                jax.block_until_ready(images)  # or two batches' working memory would be held at once
                conditions, indices = put(inputs, self._layout.by_row)
                images = generate(*weights, conditions, indices, seed, knobs)
                yield batch, len(chunk), images
                first += len(chunk)

    def _batch_size(self, size: tuple[int, int]) -> int:
        pixels = PIXELS_PER_BATCH["cpu" if on_cpu() else "accelerator"]
        return self._layout.mesh.size * min(_power_of_two(pixels / math.prod(size)), LARGEST_BATCH)

    def _compile(self, sampler: str | None, size: tuple[int, int]) -> Sampler:
        allocator.make_room()
        return Sampler(self.sampling(sampler, size), self._layout)


def _fetched(batch: Batch, count: int, padded: jax.Array) -> Batch:
    images = np.asarray(padded)[:count]
    require(np.isfinite(images).all(), "The samples are not finite. Try less guidance or another sampler.")
    return batch | {"generated": images.clip(-1, 1)}


def _power_of_two(least: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(least)))


def _stacked(values: list[Any]) -> Any:
    return np.stack(values) if isinstance(values[0], np.ndarray | np.generic) else values
