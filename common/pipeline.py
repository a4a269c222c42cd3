"""All that the one trainer knows of a method: a few pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from common.data import Batch, DataSpec
from common.modules import Blueprint, Params


class Frozen(NamedTuple):
    """Arrays that are never trained, such as an autoencoder's. Their shapes are known without loading them."""

    shapes: Any
    load: Callable[[], Any]


class Context(NamedTuple):
    step: Array
    ema: Params
    frozen: dict[str, Any]
    since: int = 0  # the last of the pipeline's milestones that `step` has reached


class Knobs(NamedTuple):
    """The settings of sampling that change without compiling again."""

    steps: Any
    guidance: Any = 1.0
    progress: Any = 1.0  # the share of the steps to take; below 1, the result is a state on the way


class Sampling(NamedTuple):
    generate: Callable[[Params, dict[str, Any], Batch, Array, Knobs], Array]  # weights, frozen, rows, keys → images
    calls: Callable[[int], int]  # the network calls that it makes when asked for so many
    name: str


@dataclasses.dataclass(frozen=True)
class Pipeline:
    blueprint: Blueprint[Any]
    loss: Callable[[Params, Batch, Array, Context], tuple[Array, dict[str, Array]]]  # a mean over rows, and metrics
    sampling: Callable[[str, tuple[int, int]], Sampling]  # for a sampler's name and an image size
    stride: int  # divides every image side
    period: int = 1  # divides every device's microbatch
    milestones: tuple[int, ...] = ()  # steps where the loss is compiled anew, since a branch would make the host wait
    frozen_for_training: Callable[[Batch], dict[str, Frozen]] = lambda batch: {}
    frozen_for_sampling: dict[str, Frozen] = dataclasses.field(default_factory=dict)
    encoded_shapes: Callable[[tuple[int, int]], Batch] = lambda size: {}  # what `prepare` adds to an image of a size
    on_host: Callable[[Batch], Batch] = lambda batch: batch  # what cannot be compiled: captions → features
    inherit: Callable[[Params, DataSpec], Params] = lambda params, data: params  # another run's weights, made to fit


def load_all(frozen: dict[str, Frozen]) -> dict[str, Any]:
    return {name: part.load() for name, part in frozen.items()}
