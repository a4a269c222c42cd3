"""What the input pipeline and the models agree on.

A batch is a dict of arrays with one row for each example:

    image         uint8 [H, W, C]       the target; for measurements float32, with their range at ±1
    label         int32 []              if the data has classes
    source        uint8 [H, W, C']      if it has pairs; or float32 likewise
    caption       str                   if it has captions (a list; never sent to a device)
    latent        float16 [h, w, c]     in prepared data, in place of or beside `image`
    latent_std    float16 [h, w, c]     if the autoencoder has a posterior
    text          float16 [L, D]        a caption's features, padded with zeros
    text_mask     bool [L]              true where `text` is not padding
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from common.errors import at_most, require
from common.values import Rows, Values, rows_from_json
from configs import limits

Batch = dict[str, Any]

LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
# What a source has of its target, exactly. `luminance`: each of its channels is the LUMA of a three-channel target.
# `unmasked`: it is the target outside its holes, which are mid-grey in every channel: 128, or for measurements 0 at ±1.
SHARED = ("", "luminance", "unmasked")


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """What a model takes from its data. It is stored with the run, so sampling needs no data."""

    height: int
    width: int
    channels: int
    class_names: tuple[str, ...] = ()
    source_channels: int = 0
    captioned: bool = False
    # Left out of the repr, from which the fingerprints of released runs were made
    values: Values = dataclasses.field(default=Values(), repr=False)
    source_values: Values = dataclasses.field(default=Values(), repr=False)
    source_statistics: Rows = dataclasses.field(default=(), repr=False)  # see bridge/likeness.py
    scale: float = dataclasses.field(default=1.0, repr=False)  # the targets' side over the sources', in their files
    shared: str = dataclasses.field(default="", repr=False)  # one of SHARED

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataSpec":
        like: dict = dataclasses.asdict(cls(1, 1, 1)) | {"class_names": [], "source_statistics": []}
        stored = stored | {"scale": float(stored["scale"])} if stored.get("scale") in range(limits.SIDE) else stored
        for name in sorted(stored.keys() | like.keys()):
            fits = name in stored and name in like and type(stored[name]) is type(like[name])
            require(fits, f"data.{name} is missing or unknown, or has the wrong type.")
        spec = dataclasses.replace(cls(**stored), class_names=tuple(stored["class_names"]))
        at_most(limits.SIDE, "the data's size", spec.height, spec.width, spec.channels, spec.source_channels)
        positive = min(spec.height, spec.width, spec.channels, spec.source_channels + 1) > 0
        require(positive and all(isinstance(name, str) for name in spec.class_names), "data has a wrong value.")
        require(1 / limits.SCALE <= spec.scale <= limits.SCALE, "data.scale is out of range.")
        require(spec.shared in SHARED, f"data.shared is not one of {SHARED}.")
        statistics = rows_from_json(stored["source_statistics"], 4)
        require(len(statistics) in (0, spec.source_channels), "data.source_statistics has the wrong length.")
        return dataclasses.replace(
            spec,
            values=Values.from_json(stored["values"], spec.channels),
            source_values=Values.from_json(stored["source_values"], spec.source_channels),
            source_statistics=statistics,
        )

    @property
    def sides(self) -> dict[str, tuple[int, Values]]:
        """The channels and values of a batch's `image`, and of its `source` if it has one."""
        sides = {"image": (self.channels, self.values), "source": (self.source_channels, self.source_values)}
        return {key: side for key, side in sides.items() if side[0]}

    def with_values(self, values: Mapping[str, Values]) -> "DataSpec":
        """Those that are given, by the keys of `sides`."""
        return dataclasses.replace(
            self, values=values.get("image", self.values), source_values=values.get("source", self.source_values)
        )


def to_float[Pixels: (Array, np.ndarray)](pixels: Pixels) -> Pixels:
    """uint8 → [−1, 1]. Floats are that already."""
    return pixels.astype(np.float32) / 127.5 - 1 if pixels.dtype == np.uint8 else pixels.astype(np.float32)


def to_uint8[Pixels: (Array, np.ndarray)](images: Pixels) -> Pixels:
    return images if images.dtype == np.uint8 else ((images.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)


def images_per_encoding(shape: tuple[int, ...]) -> int:
    """For one device: 32 at 256 px and below, and fewer above, so that an autoencoder's activations fit."""
    return max(1, min(32, 2**21 // math.prod(shape)))
