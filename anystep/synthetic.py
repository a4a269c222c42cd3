"""A run and its batches without reading its data, for `benchmark` and `plan`."""

import math
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from common.arrays import Shapes
from common.choices import parse_sum
from common.config import override, sides
from common.data import DataSpec
from common.pipeline import Frozen, Pipeline
from common.sampling.model import CONDITIONS
from common.storage.workdir import Run
from input_pipeline import chains, opening


def assumed_run(config: ConfigDict) -> Run:
    """Only a built-in source with a size of its own is opened. For the rest, the config implies the shapes."""
    config = override(config, {"paths": "none"}) if "paths" in config else config  # the batches are images
    if not config.data.image_size:
        return Run(config, opening.open_dataset(config.data).spec)
    size, channels = sides(config.data.image_size), config.data.channels or 3
    if config.pipeline == "bridge":
        return Run(config, DataSpec(*size, channels, source_channels=channels, scale=_scale(config.data.degrade)))
    captioned = bool(config.data.buckets)  # of the shipped configs, those for text have buckets
    return Run(config, DataSpec(*size, channels, () if captioned else tuple(map(str, range(1000))), 0, captioned))


def _scale(degrade: str) -> float:
    shrinking = (str(choice) for choice in parse_sum(degrade, "data.degrade") if choice.name == "downsample")
    return float(math.prod(link.scale for text in shrinking for link in chains.links(text)))


def batch_shapes(data: DataSpec, pipeline: Pipeline, count: int, size: tuple[int, int] | None = None) -> Shapes:
    """Of a batch as prepared data would give it."""
    size = size or (data.height, data.width)
    example = dict(pipeline.encoded_shapes(size))
    for key, (channels, values) in data.sides.items():
        example[key] = jax.ShapeDtypeStruct((*size, channels), np.uint8 if values.is_bytes else np.float32)
    if data.class_names:
        example["label"] = jax.ShapeDtypeStruct((), np.int32)
    return {name: x.update(shape=(count, *x.shape)) for name, x in example.items()}


def request_shapes(data: DataSpec, pipeline: Pipeline, count: int) -> Shapes:
    """Of the rows that a sampler takes."""
    shapes = {name: x for name, x in batch_shapes(data, pipeline, count).items() if name in CONDITIONS}
    return {name: x.update(dtype=np.float32) if name in ("source", "text") else x for name, x in shapes.items()}


def frozen_shapes(frozen: dict[str, Frozen]) -> dict[str, object]:
    """Without an autoencoder's decoder, which neither command runs."""
    return {name: part.shapes or jax.eval_shape(part.load) for name, part in frozen.items() if name != "decoder"}


def made_up(shapes: object) -> Any:
    random = np.random.default_rng(0)

    def array(x: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(0), x.shape)
        if x.dtype == np.uint8:
            return random.integers(256, size=x.shape, dtype=np.uint8)
        return (0.02 * random.standard_normal(x.shape, np.float32)).astype(x.dtype)  # label 0, and no padding

    return jax.tree.map(array, shapes)
