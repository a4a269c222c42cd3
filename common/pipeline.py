"""All that the trainer, the samplers and the commands know of a method. TiM and the bridges subclass `Pipeline`."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from common.arrays import Images, Keys, Loop, Matrices, Normal, Params, Scalar, Shapes, fold_rows
from common.choices import Tables, choose, parse_sum
from common.data import Batch, DataSpec
from common.errors import require
from common.networks.blueprint import Blueprint
from common.networks.protocol import Network
from common.storage.workdir import Run
from common.terms import LOSS_TERMS, Loss, Prediction, Term

LARGEST_SIDE = 4096  # to sample at
_TRAINERS_METRICS = "step finite gradient_norm learning_rate skipped_steps images_per_second data_wait_seconds".split()
_FIRST_TERM_KEY = 16  # a method numbers its own draws from 0

Loaded = dict[str, Any]  # each `Frozen` by its name, loaded


class Frozen(NamedTuple):
    """Arrays that are never trained, such as an autoencoder's."""

    load: Callable[[], object]
    shapes: object = None  # if they are known without loading


class Context(NamedTuple):
    step: Scalar
    ema: Params
    frozen: Loaded
    since: int = 0  # the last of the pipeline's milestones that `step` has reached


class Knobs(NamedTuple):
    """The settings of sampling that change without compiling again, since they are traced."""

    steps: int
    guidance: float = 1.0
    begin: float = 0.0  # the shares of the steps between which this call goes
    end: float = 1.0


class Sampling(NamedTuple):
    # Weights, frozen, requests, their keys, knobs, what runs the steps, and what draws their noise → images or latents
    generate: Callable[[Params, Loaded, Batch, Keys, Knobs, Loop, Normal], Images]
    calls: Callable[[int], int]  # the network calls that it makes when asked for so many
    state: tuple[jax.ShapeDtypeStruct, ...] | jax.ShapeDtypeStruct  # what the steps carry for one image
    decode: Callable[[Params, Images], Images] | None = None  # the frozen `decoder` and latents → images
    calls_per_step: int = 1  # at most
    default_steps: int = 4


class Pipeline(abc.ABC):
    """What a run's config chose. Making one checks the choices, and loads no weights."""

    kind: str  # the config's `pipeline`
    blueprint: Blueprint[Network]
    default_sampler: str  # what `auto` means
    downscale = 1  # from an image's side to the network's
    estimate_every = 1  # the terms see one row in so many
    largest_side = LARGEST_SIDE
    period = 1  # divides every device's microbatch
    milestones: tuple[int, ...] = ()  # steps where the loss is compiled anew, since a branch would make the host wait

    def __init__(self, run: Run):
        self.run = run
        self.stored: dict[str, Batch] = {}  # frozen arrays that prepared data holds, which spare their encoder

    @staticmethod
    @abc.abstractmethod
    def tables(config: ConfigDict) -> Tables:
        """Of the fields that choose this method's parts."""

    @abc.abstractmethod
    def own_loss(self, params: Params, batch: Batch, keys: Keys, context: Context) -> Loss:
        """The method's term of the loss."""

    @abc.abstractmethod
    def sampling(self, sampler: str, size: tuple[int, int]) -> Sampling:
        """For images of this height and width."""

    @abc.abstractmethod
    def flow(self, params: Params, batch: Batch, keys: Keys, frozen: Loaded) -> tuple[Any, ...]:
        """TiM's network function, transport, data and condition as the loss would use them, to study df/dt."""

    @staticmethod
    def fitted(run: Run, examples: Iterator[Batch], earlier: Run | None) -> Run:
        """The run to train, with whatever it takes from its data, or keeps from the run that it continues."""
        return run

    def inherit(self, params: Params, data: DataSpec) -> Params:
        """The weights of a run on other data, made to fit this one."""
        return params

    def frozen_for_data(self, batch: Batch) -> dict[str, Frozen]:
        """What `own_loss` needs for batches with these keys."""
        return {}

    def frozen_for_sampling(self) -> dict[str, Frozen]:
        return {}

    def on_host(self, batch: Batch) -> Batch:
        """What cannot be compiled: captions → features."""
        return batch

    def encoder(self) -> Callable[[Batch], Batch]:
        """For `prepare`: a batch → the keys to store beside it."""
        return lambda batch: {}

    def encoded_shapes(self, size: tuple[int, int]) -> Shapes:
        """Of those keys, for one image."""
        return {}

    @property
    def stride(self) -> int:
        """Divides every image's sides."""
        return self.blueprint.abstract.stride * self.downscale

    def hidden_matrices(self) -> Matrices:
        return self.blueprint.matrices_in(self.blueprint.abstract.hidden_layers())

    def chosen_sampling(self, sampler: str | None = None, size: tuple[int, int] | None = None) -> Sampling:
        """By default the config's sampler, at the training size."""
        height, width = size or (self.run.data.height, self.run.data.width)
        stride, largest = self.stride, self.largest_side
        require(
            all(0 < side <= largest and side % stride == 0 for side in (height, width)),
            f"The size {height}x{width} must have sides that are multiples of {stride}, up to {largest}.",
        )
        sampler = sampler or self.run.config.sampler
        return self.sampling(self.default_sampler if sampler == "auto" else sampler, (height, width))

    @functools.cached_property
    def terms(self) -> dict[str, Term]:
        """Only training makes them, so a model samples without their plugin."""
        choices = parse_sum(self.run.config.loss_terms, "loss_terms")
        terms = {choice.name: choose(LOSS_TERMS, str(choice), "loss_terms") for choice in choices}
        require(len(terms) == len(choices), "loss_terms names a term twice. Give the second an entry of its own.")
        for name, term in terms.items():
            require(isinstance(term, Term | None), f"The loss term {name} must return Term(loss, weight).")
        return {name: term for name, term in terms.items() if term}

    def frozen_for_training(self, batch: Batch) -> dict[str, Frozen]:
        return self.frozen_for_data(batch) | {
            f"{name} term": Frozen(x.frozen, x.shapes) for name, x in self.terms.items()
        }

    def loss(self, params: Params, batch: Batch, keys: Keys, context: Context) -> tuple[Scalar, dict[str, Scalar]]:
        """own loss + Σ weight × the mean of a term over the rows; and the metrics."""
        value, metrics, features, estimate, target, t, r = self.own_loss(params, batch, keys, context)
        batch, keys = jax.tree.map(lambda x: x[:: self.estimate_every], (batch, keys))
        for number, (name, term) in enumerate(self.terms.items(), _FIRST_TERM_KEY):
            require(
                name not in (*metrics, *_TRAINERS_METRICS),
                f"{name} is a metric already. Give the loss term another name.",
            )
            network, own_keys = self.blueprint.bind(params), fold_rows(keys, number)
            prediction = Prediction(estimate, target, t, r, features, batch, own_keys, network)
            metrics[name] = term.loss(prediction, context.frozen[f"{name} term"]).astype(jnp.float32).mean()
            value += term.weight * metrics[name]
        return value, metrics


def load_all(frozen: dict[str, Frozen]) -> Loaded:
    return {name: part.load() for name, part in frozen.items()}
