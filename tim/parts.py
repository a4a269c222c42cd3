"""What a TiM config chooses: the method, the network and the frozen encoders."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from common.choices import choose
from common.data import Batch
from common.errors import require
from common.networks.blueprint import Blueprint, Params
from common.networks.dit import DITS, Alignment, DiT, Text
from common.pretrained.autoencoders import AUTOENCODERS
from common.pretrained.dinov2 import PATCH_ENCODERS
from common.pretrained.text import TEXT_ENCODERS
from common.storage.workdir import Run
from tim.derivatives import Network
from tim.losses import Method
from tim.outputs import LATENT_OUTPUTS, OUTPUTS, as_transition
from tim.transports import Transport


class ModelGuidance(NamedTuple):
    """Eq. 49, from step `start` on, where t is in [low, high] in unit time."""

    scale: float = 1.75
    start: int = 100_000
    low: float = 0.3
    high: float = 0.8


MODEL_GUIDANCES: dict[str, Callable[..., ModelGuidance | None]] = {"none": lambda: None, "ema": ModelGuidance}


@dataclasses.dataclass
class Parts:
    """What a run's config chose. Making it checks every choice and loads no weights."""

    run: Run

    def __post_init__(self) -> None:
        config, data = self.run.config, self.run.data
        self.method = Method.of(config)
        self.size = choose(DITS, config.network, "network")
        self.autoencoder = choose(AUTOENCODERS, config.autoencoder, "autoencoder")
        self.output = choose(LATENT_OUTPUTS if self.autoencoder else OUTPUTS, config.output, "output")
        self.repa = choose(PATCH_ENCODERS, config.repa, "repa")
        self.text_encoder = choose(TEXT_ENCODERS, config.text_encoder, "text_encoder") if data.captioned else None
        self.model_guidance = choose(MODEL_GUIDANCES, config.model_guidance, "model_guidance")
        self.classes = 0 if self.text_encoder else len(data.class_names)
        self.dtype, self.autoencoder_dtype = jnp.dtype(config.precision), jnp.dtype(config.autoencoder_precision)
        self.downscale = self.autoencoder.stride if self.autoencoder else 1
        self.channels = self.autoencoder.channels if self.autoencoder else data.channels

        interval = config.guidance_interval
        require(len(interval) == 2 and 0 <= interval[0] <= interval[1] <= 1, "guidance_interval must be within (0, 1).")
        aligned = not self.repa or config.repa_layer <= self.size.depth
        require(aligned, f"repa_layer must be at most the depth, {self.size.depth}.")
        if self.model_guidance:
            require(self.model_guidance.scale < 2, "model_guidance diverges at a scale of 2 or more. Lower it.")
            guidable = config.condition_dropout and (self.classes or self.text_encoder)
            require(guidable, "model_guidance needs labels or captions, and condition_dropout above 0.")

    @functools.cached_property
    def blueprint(self) -> Blueprint[DiT]:
        config, size = self.run.config, self.size
        channels = size.channels or self.channels
        layer = config.repa_layer or max(1, size.depth // 3)
        options = {
            "classes": self.classes,
            "text_width": size.text_width or (self.text_encoder.width if self.text_encoder else 0),
            "alignment": Alignment(layer, config.repa_hidden, self.repa.width) if self.repa else None,
            "dtype": self.dtype,
            "remat": config.remat,
        }
        return Blueprint(lambda rngs: DiT(size, channels, channels, **options, rngs=rngs))

    def transport(self, shape: tuple[int, ...]) -> Transport:
        """For latents of this height and width: larger images get noisier times (Eq. 48)."""
        base = self.run.config.time_shift_base
        return self.method.transport.with_shift(math.sqrt(math.prod(shape)) * self.downscale / base if base else 1.0)

    def network(self, params: Params) -> Network:
        return as_transition(self.blueprint.bind(params), self.method.transport, self.output)

    def condition(self, batch: Batch) -> Any:
        if self.text_encoder:
            return Text(batch["text"].astype(jnp.float32), batch["text_mask"])
        return batch["label"] if self.classes else None

    def no_condition(self, frozen: dict[str, Any], batch: Batch, rows: int) -> Any:
        empty = frozen.get("empty_caption", {"label": jnp.array([self.classes])})
        null = jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), self.condition(empty))
        return (
            null._replace(mask=batch["text_mask"]) if self.text_encoder and self.run.config.pad_empty_caption else null
        )

    def encode_captions(self, batch: Batch) -> Batch:
        if not self.text_encoder or "text" in batch:
            return batch
        features, mask = self.text_encoder.encode(list(batch["caption"]))
        return batch | {"text": features, "text_mask": mask}
