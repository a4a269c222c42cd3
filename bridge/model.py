"""A trained bridge, for use from Python."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from bridge.pipeline import BridgePipeline
from common import runtime
from common.arrays import Images
from common.data import Batch
from common.errors import require
from common.sampling import model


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
    ) -> np.ndarray | list[np.ndarray]:
        """Sources [N, H, W, C] in [−1, 1] → images of the same size. A list of mixed sizes gives a list.

        `noise` is the sampler's first standard normal draw, at the size that the network works at. Any later draws
        still come from `seed`.

            images = model.translate(sources, steps=1, seed=0)
        """
        requests = [self.request(np.asarray(source), size) for source in sources]
        require(requests, "Give at least one source.")
        options: model.Options = {"steps": steps, "seed": seed, "size": size, "sampler": sampler}
        with runtime.cached_compilation():
            batches = self.generate(self._with_noise(requests, noise, size), **options)
            images = [image for batch in batches for image in self.results(batch)]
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
        channels = self.run.data.source_channels
        valid = source.ndim == 3 and source.shape[-1] == channels and source.size
        require(valid, f"Sources must be [count, height, width, {channels}], not each of shape {source.shape}.")
        require(
            source.dtype.kind not in "iub", "Sources must be floats in [−1, 1]. For uint8, pass pixels / 127.5 − 1."
        )
        working = size or self._working_size(*source.shape[:2])
        return {"source": _resized(source.astype(np.float32), working), "original_size": source.shape[:2]}

    def results(self, batch: Batch) -> list[np.ndarray]:
        return [_resized(image, size) for image, size in zip(batch["generated"], batch["original_size"], strict=True)]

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


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == tuple(size):
        return image
    planes = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BICUBIC) for plane in image.transpose(2, 0, 1)]
    return np.stack([np.asarray(plane) for plane in planes], -1).clip(-1, 1)
