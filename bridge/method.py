"""What SDB and the any-step bridge are both given, and what they give back to sample with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from common.arrays import Images, Keys, Loop


class Given(NamedTuple):
    network: Callable[..., tuple[Images, Array | None]]  # (x, t, r, condition) → its output and its features
    condition: object  # holds the clean source, with its own channels
    source: Images  # the path's y, with the target's channels


class Translator(NamedTuple):
    calls: Callable[[int], int]  # the network calls that it makes when asked for so many
    translate: Callable[[Given, Images | None, Keys, int, Loop], Images]  # from this noise, in so many calls


def like_target[Pixels: (Array, np.ndarray)](source: Pixels, channels: int) -> Pixels:
    return source if source.shape[-1] == channels else source.mean(-1, keepdims=True).repeat(channels, -1)
