"""What SDB and the any-step bridge are both given, and what they give back to sample with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from common.arrays import Images, Keys, Loop, Normal, normal_rows


class Given(NamedTuple):
    network: Callable[..., tuple[Images, Array | None]]  # (x, t, r, condition) → its output and its features
    condition: object  # holds the clean source, with its own channels
    source: Images  # the path's y, with the target's channels
    part: Callable[[str, int], Callable]  # a network inside that one, by its name and its number of outputs
    normal: Normal = normal_rows  # draws all of sampling's noise, so that a tile gets its part of the image's


class Translator(NamedTuple):
    """`translate` is run anew for each step of its loop. Between steps, tiles trade the loop's state: [B, H, W, C]s."""

    calls: Callable[[int], int]  # the network calls that it makes when asked for so many
    translate: Callable[[Given, Images | None, Keys, int, Loop], Images]  # from this noise, in so many calls
    calls_per_step: int = 1  # of the loop, at most
    carried: int = 1  # the arrays in the loop's state
    default_steps: int = 4


def like_target[Pixels: (Array, np.ndarray)](source: Pixels, channels: int) -> Pixels:
    return source if source.shape[-1] == channels else source.mean(-1, keepdims=True).repeat(channels, -1)
