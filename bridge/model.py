"""A trained bridge, for use from Python."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from bridge import likeness
from bridge.pipeline import BridgePipeline
from common import runtime
from common.arrays import Images
from common.data import Batch
from common.errors import require
from common.log import log
from common.pipeline import LARGEST_SIDE
from common.sampling import model
from common.values import Values, mostly_far


class Model(model.Model[BridgePipeline]):
    pipeline_class = BridgePipeline

    def translate(
        self,
        sources: Iterable[ArrayLike],
        *,
        steps: int = 4,
        seed: int = 0,
        size: tuple[int, int] | None = None,
        sampler: str | None = None,
        noise: ArrayLike | None = None,
        own_units: bool = False,
    ) -> np.ndarray | list[np.ndarray]:
        """Sources [N, H, W, C] in [−1, 1] → images of the same size. A list of mixed sizes gives a list.

        With `own_units`, both are in the data's units, and the images have the targets' type. Sources of whole
        numbers are always in their own units.

        `noise` is the sampler's first standard normal draw, at the size that the network works at. Any later draws
        still come from `seed`.

            images = model.translate(sources, steps=1, seed=0)
        """
        requests = [self.request(self._scaled(np.asarray(source), own_units), size) for source in sources]
        warned: set[str] = set()
        for number, request in enumerate(requests):
            self.warn_if_unlike(request["source"], str(number), warned)
        require(requests, "Give at least one source.")
        options: model.Options = {"steps": steps, "seed": seed, "size": size, "sampler": sampler}
        with runtime.cached_compilation():
            batches = self.generate(self._with_noise(requests, noise, size), **options)
            images = [image for batch in batches for image in self.results(batch)]
        images = list(map(self.run.data.values.restore, images)) if own_units else images
        return np.stack(images) if len({image.shape for image in images}) == 1 else images

    def denoise(self, x: ArrayLike, t: ArrayLike, source: ArrayLike) -> Images:
        """The preconditioned, unclipped estimate of x₀ from x = α x₀ + β source + γ z at time t, all [B, H, W, C].

        x0 = model.denoise(x, 0.5, sources)
        """
        x, source = jnp.asarray(x, jnp.float32), jnp.asarray(source, jnp.float32)
        with runtime.cached_compilation():
            return self._denoise(self.params, x, jnp.broadcast_to(jnp.asarray(t, jnp.float32), len(x)), source)

    def request(self, source: np.ndarray, size: tuple[int, int] | None) -> Batch:
        """The network works at `size`, or else at the scale it was trained at, and `results` restores the source's."""
        working = size or self._working_size(*source.shape[:2])
        too_long = f"A source of {source.shape[0]}x{source.shape[1]} would be translated at {working[0]}x{working[1]}"
        require(max(working) <= LARGEST_SIDE, f"{too_long}, past {LARGEST_SIDE} a side. Crop it, or give --size.")
        return {"source": _resized(source, working, self.run.data.source_values), "original_size": source.shape[:2]}

    def results(self, batch: Batch) -> list[np.ndarray]:
        images = zip(batch["generated"], batch["original_size"], strict=True)
        return [_resized(image, size, self.run.data.values) for image, size in images]

    def warn_if_unlike(self, source: np.ndarray, name: str, warned: set[str]) -> None:
        """Once for each way of differing from the training sources, which it adds to `warned`."""
        found = likeness.difference(source, self.run.data.source_statistics, self.run.data.source_values)
        if found and found[0] not in warned:
            warned.add(found[0])
            log.warning("Source %s is unlike those of training (%s): %s", name, *found)

    def _scaled(self, source: np.ndarray, own_units: bool) -> np.ndarray:
        channels, values = self.run.data.sides["source"]
        if source.ndim == 2 and source.shape[1] > 4:  # a narrower one is a row of a single image
            source = source[..., None]
        valid = source.ndim == 3 and source.shape[-1] == channels and source.size
        require(valid, f"Sources must be [count, height, width, {channels}], not each of shape {source.shape}.")
        require(np.isfinite(source).all(), "A source has nan or inf. Fill those with a number, as np.nan_to_num does.")
        source = source * np.uint8(255) if source.dtype == bool else source
        if own_units or source.dtype.kind in "iu":
            fault = values.other_scale(source)
            require(not fault, f"A source {fault}. Convert it to those units, or pass floats in [−1, 1] as they are.")
            return values.scale(source)
        found = f"A source runs from {source.min():g} to {source.max():g}, and floats are taken to be in [−1, 1]."
        fix = "Pass sources / 127.5 - 1, or uint8, or add own_units=True." if values.is_bytes else "Add own_units=True."
        require(not mostly_far(source, source), f"{found} {fix}")
        return source.astype(np.float32)

    def _working_size(self, height: int, width: int) -> tuple[int, int]:
        if (height, width) == self.size or (height, width) in map(tuple, self.run.config.data.buckets):
            return height, width
        if self.run.config.data.fit == "stretch":
            return self.size
        scale = max(self.size[0] / height, self.size[1] / width)
        # Each shape compiles once, so they come from a coarse grid.
        grain = self.pipeline.stride * max(1, min(self.size) // (8 * self.pipeline.stride))
        return grain * max(1, round(height * scale / grain)), grain * max(1, round(width * scale / grain))

    @functools.cached_property
    def _denoise(self) -> Callable[..., Images]:
        return jax.jit(self.pipeline.denoise)


def _resized(image: np.ndarray, size: tuple[int, int], values: Values) -> np.ndarray:
    if image.shape[:2] == tuple(size):
        return image
    how = Image.Resampling.NEAREST if values.kind == "ids" else Image.Resampling.BICUBIC
    planes = [np.asarray(Image.fromarray(plane).resize(size[::-1], how)) for plane in image.transpose(2, 0, 1)]
    return np.stack(planes, -1).clip(min(image.min(), -1), max(image.max(), 1))
