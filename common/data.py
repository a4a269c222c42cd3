"""What the input pipeline and the models agree on.

A batch is a dict of arrays with one row for each example:

    image         uint8 [H, W, C]       the target
    label         int32 []              if the data has classes
    source        uint8 [H, W, C']      if it has pairs
    caption       str                   if it has captions (a list; never sent to a device)
    latent        float16 [h, w, c]     in prepared data, in place of or beside `image`
    latent_std    float16 [h, w, c]     if the autoencoder has a posterior
    text          float16 [L, D]        a caption's features, padded with zeros
    text_mask     bool [L]              true where `text` is not padding
"""

import dataclasses
import math
from typing import Any

import numpy as np

Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """What a model takes from its data. It is stored with the run, so sampling needs no data."""

    height: int
    width: int
    channels: int
    class_names: tuple[str, ...] = ()
    source_channels: int = 0
    captioned: bool = False


def to_float(pixels: Any) -> Any:
    """uint8 → [−1, 1], for NumPy and JAX arrays alike."""
    return pixels.astype(np.float32) / 127.5 - 1


def to_uint8(images: Any) -> Any:
    return ((images.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)


def images_per_encoding(shape: tuple[int, ...]) -> int:
    """For one device: 32 at 256 px and below, and fewer above, so that an autoencoder's activations fit."""
    return max(1, min(32, 2**21 // math.prod(shape)))
