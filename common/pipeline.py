"""All that the one trainer knows of a method: a few pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from common.arrays import Loop
from common.data import Batch, DataSpec
from common.networks.blueprint import Blueprint, Params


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
    begin: Any = 0.0  # the shares of the steps between which this call goes
    end: Any = 1.0


class Sampling(NamedTuple):
    # Weights, frozen, rows, their keys, knobs, and what runs the sampler's steps → the last state, as images or latents
    generate: Callable[[Params, dict[str, Any], Batch, Array, Knobs, Loop], Array]
    calls: Callable[[int], int]  # the network calls that it makes when asked for so many
    name: str
    state: Any  # the shapes of what the steps carry for one image
    decode: Callable[[Any, Array], Array] | None = None  # the frozen `decoder` and latents → images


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


def with_stored(pipeline: Pipeline, stored: dict[str, Any]) -> Pipeline:
    """Frozen arrays that prepared data holds are taken from it, so that their encoder is never loaded."""

    def replaced(frozen: dict[str, Frozen]) -> dict[str, Frozen]:
        known = frozen.keys() & stored.keys()
        return frozen | {name: frozen[name]._replace(load=functools.partial(stored.get, name)) for name in known}

    return dataclasses.replace(
        pipeline,
        frozen_for_training=lambda batch: replaced(pipeline.frozen_for_training(batch)),
        frozen_for_sampling=replaced(pipeline.frozen_for_sampling),
    )


def load_all(frozen: dict[str, Frozen]) -> dict[str, Any]:
    return {name: part.load() for name, part in frozen.items()}
