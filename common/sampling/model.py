"""A trained model: turns a stream of requests into images, in batches, on every device."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Self, TypedDict, Unpack

import jax
import numpy as np
from etils import epath
from jax.typing import ArrayLike

import common.plugins
from common import runtime
from common.arrays import Params, padded_indices
from common.choices import parse
from common.config import fields_where, flatten
from common.data import Batch
from common.devices.parallel import mesh, put
from common.errors import at_most, require
from common.log import log
from common.networks.backend.selection import on_cpu
from common.pipeline import Knobs, Loaded, Pipeline
from common.sampling.sampler import Samplers
from common.storage import exports
from common.storage.workdir import locate, read_run
from configs import limits

LARGEST_BATCH = 256  # for each device
PIXELS_PER_BATCH = {"cpu": 2**16, "accelerator": 2**21}  # for each device
CONDITIONS = ("label", "text", "text_mask", "source", "noise", "corner")
NEEDED_FOR_GUIDANCE = "Guidance needs a model trained with labels or captions, and some condition_dropout."

Size = tuple[int, int]


class Options(TypedDict, total=False):
    """Of `Model.generate`."""

    steps: int
    seed: int
    size: Size | None
    sampler: str | None
    guidance: float | None
    until: float


class Model[P: Pipeline]:
    pipeline_class: type[P]

    def __init__(self, samplers: Samplers, params: Params, step: int):
        self.pipeline: P = samplers.pipeline  # type: ignore[assignment]
        self.run, self.params, self.step = self.pipeline.run, params, step
        self.size = self.run.data.height, self.run.data.width  # of the training images
        self.samplers, self._layout = samplers, samplers.layout
        self._cast: tuple[Params, Params] = {}, {}  # some weights, and their copy as the layers read it

    @classmethod
    def load(cls, workdir: epath.PathLike, plugins: common.plugins.Plugins = (), /, **fields: object) -> Self:
        with runtime.own_settings():
            common.plugins.load(plugins)
            stored = read_run(folder := locate(workdir))
            run, kind = stored.with_fields(**fields), stored.config.pipeline
            require(kind == cls.pipeline_class.kind, f"This is a {kind} model. Load it with anystep.load.")
            movable = fields_where(run.config, lambda field: field.movable)
            for field in flatten(fields).keys() - fields_where(run.config, lambda field: field.resumable) - movable:
                message = f"The config field {field} is part of the trained model. Leave it out."
                gives_meaning = field.endswith(("pixels", "value_range")) and run.config[field] != stored.config[field]
                require(field.startswith("data.") and not gives_meaning, message)
            for field in fields.keys() & movable:
                alike = parse(run.config[field], field).name == parse(stored.config[field], field).name
                message = f"The model's {field} is {stored.config[field]}. Give another copy of it, or leave it out."
                require(alike, message)
            require(run.config.get("guidance") in (run.guidance, stored.config.get("guidance")), NEEDED_FOR_GUIDANCE)
            run.require_plugins(cls.pipeline_class.tables(run.config))
            pipeline = cls.pipeline_class(run)
            return cls(Samplers(pipeline, mesh()), *exports.read_weights(folder, pipeline.blueprint.shapes))

    def generate(
        self,
        requests: Iterable[Batch],
        *,
        steps: int = 4,
        seed: int = 0,
        size: Size | None = None,
        sampler: str | None = None,
        guidance: float | None = None,
        until: float = 1.0,
        first: int = 0,
    ) -> Iterator[Batch]:
        """Yields the requests in batches, with `generated` added: floats in [−1, 1].

        A request is for one image: a `label`, a `caption`, a `source` of the size to generate, or nothing; and perhaps
        the `noise` to start from. Other keys pass through. The noise of image i depends on `seed` and i alone.
        The sampler stops after the share `until` of its steps. `first` is the first request's i.
        """
        knobs = self.knobs(steps, seed, size, sampler, guidance)._replace(end=float(until))
        launched = self._launched(requests, knobs, np.uint32(seed), size or self.size, sampler, first)
        # One batch ahead, so that an accelerator works while the caller does.
        batches = (_fetched(*current) for current, _ in itertools.pairwise(itertools.chain(launched, [()])))
        return map(self._finished, batches) if until == 1 else batches

    def knobs(self, steps: int, seed: int, size: Size | None, sampler: str | None, guidance: float | None) -> Knobs:
        """Checks the options of `generate`."""
        guidance = self.run.guidance if guidance is None else guidance
        require(isinstance(steps, numbers.Integral) and steps > 0, f"steps must be a positive integer, not {steps}.")
        at_most(limits.SAMPLING_STEPS, "steps", steps)
        require(isinstance(seed, numbers.Integral) and 0 <= seed < 2**32, f"seed must be in [0, 2**32), not {seed}.")
        require(math.isfinite(guidance), f"guidance must be finite, not {guidance}.")
        require(guidance == 1 or self.run.guidable, NEEDED_FOR_GUIDANCE)
        if (calls := self.pipeline.chosen_sampling(sampler, size).calls(steps)) != steps:
            log.warning("This sampler cannot make exactly %d network calls, and makes %d.", steps, calls)
        return Knobs(int(calls), float(guidance))

    def images(self, requests: Iterable[Batch], **options: Unpack[Options]) -> list[np.ndarray]:
        with runtime.cached_compilation():
            return [image for batch in self.generate(requests, **options) for image in batch["generated"]]

    def weights(self) -> tuple[Params, Loaded]:
        """As a compiled sampler takes them."""
        if self._cast[0] is not self.params:
            self._cast = self.params, self.pipeline.blueprint.as_read(self.params)
        return self._cast[1], self.samplers.frozen

    def _finished(self, batch: Batch) -> Batch:
        return batch

    def _launched(
        self, requests: Iterable[Batch], knobs: Knobs, seed: np.uint32, size: Size, sampler: str | None, first: int
    ) -> Iterator[tuple]:
        """Each batch with its length and its padded images, which the devices may still be making."""
        images, weights = None, self.weights()
        for shape, group in itertools.groupby(requests, lambda x: x["source"].shape[:2] if "source" in x else size):
            generate, padded = self.samplers.compiled(sampler, tuple(shape)), 0
            for chunk in itertools.batched(group, self.batch_size(shape)):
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

    def batch_size(self, size: Size) -> int:
        pixels = PIXELS_PER_BATCH["cpu" if on_cpu() else "accelerator"]
        return self._layout.mesh.size * min(_power_of_two(pixels / math.prod(size)), LARGEST_BATCH)

    def _with_noise(self, requests: Iterable[Batch], noise: ArrayLike | None, size: Size | None) -> Iterable[Batch]:
        if noise is None:
            return requests
        requests, given = list(requests), np.asarray(noise, np.float32)
        sizes = {x["source"].shape[:2] if "source" in x else size or self.size for x in requests}
        shapes = {jax.tree.leaves(self.pipeline.chosen_sampling(None, size).state)[0].shape for size in sizes}
        wanted = [(len(requests), *shape) for shape in shapes]
        require([given.shape] == wanted, f"noise must have the shape {wanted[0]}, not {given.shape}.")
        return [request | {"noise": x} for request, x in zip(requests, given, strict=True)]


def _fetched(batch: Batch, count: int, padded: jax.Array) -> Batch:
    return batch | {"generated": finite(np.asarray(padded)[:count])}


def finite(images: np.ndarray) -> np.ndarray:
    """In [−1, 1]."""
    require(np.isfinite(images).all(), "The samples are not finite. Try less guidance or another sampler.")
    return images.clip(-1, 1)


def _power_of_two(least: float) -> int:
    return 2 ** max(0, math.ceil(math.log2(least)))


def _stacked(values: list) -> np.ndarray | list:
    return np.stack(values) if isinstance(values[0], np.ndarray | np.generic) else values
