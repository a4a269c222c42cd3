"""TiM for the trainer: its loss on a batch, and its images from noise."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from common.arrays import (
    Images,
    Keys,
    Loop,
    Matrices,
    Normal,
    Params,
    Shapes,
    normal_rows,
    per_row,
    split_rows,
    uniform_rows,
)
from common.choices import Tables, choose
from common.data import Batch, DataSpec, to_float
from common.errors import require
from common.log import log
from common.networks import table as networks
from common.networks.blueprint import Blueprint
from common.networks.protocol import Condition, Network, Task
from common.pipeline import Context, Frozen, Knobs, Loaded, Pipeline, Sampling
from common.pretrained.autoencoders import AUTOENCODERS
from common.pretrained.dinov2 import PATCH_ENCODERS
from common.pretrained.lpips import STRIDE
from common.pretrained.text import TEXT_ENCODERS
from common.storage.workdir import Run
from common.terms import Loss, Term, lpips
from tim import conversion, encoding, own_paths, repa, samplers
from tim.derivatives import Transition
from tim.guidance import MODEL_GUIDANCES
from tim.losses import METHOD_TABLES, Method, transition_loss
from tim.outputs import OUTPUTS, as_transition, without_features
from tim.transports import Transport


class TimPipeline(Pipeline):
    kind = "tim"

    def __init__(self, run: Run):
        super().__init__(run)
        config, data = run.config, run.data
        require(not data.source_channels, "This data has pairs. Use a bridge config, such as bridge_folder.")
        self.method = Method.of(config)
        self.autoencoder = choose(AUTOENCODERS, config.autoencoder, "autoencoder")
        unbounded = {"bounded": OUTPUTS["image"]} if self.autoencoder else {}  # latents have no range
        self.output = choose({**OUTPUTS, **unbounded}, config.output, "output")
        self.repa = choose(PATCH_ENCODERS, config.repa, "repa")
        self.text_encoder = choose(TEXT_ENCODERS, config.text_encoder, "text_encoder") if data.captioned else None
        self.model_guidance = choose(MODEL_GUIDANCES, config.model_guidance, "model_guidance")
        self.paths = None if config.data.source else choose(own_paths.PATHS, config.paths, "paths")
        message = "model_guidance needs labels or captions, and condition_dropout above 0."
        require(run.guidable or not self.model_guidance, message)

        self.dtype, self.autoencoder_dtype = jnp.dtype(config.precision), jnp.dtype(config.autoencoder_precision)
        self.downscale = self.autoencoder.stride if self.autoencoder else 1
        self.period, self.default_sampler = self.method.objective.pattern.denominator, self.method.objective.sampler
        self.period = 1 if self.paths else self.period
        self.milestones = (self.model_guidance.start,) if self.model_guidance else ()
        self.channels = self.autoencoder.channels if self.autoencoder else data.channels
        self.classes = 0 if self.text_encoder else len(data.class_names)
        self.training_shape = self._shape((data.height, data.width))
        self.blueprint = Blueprint(self._network)

    @staticmethod
    def tables(config: ConfigDict) -> Tables:
        own = {"network": networks.NETWORKS, "output": OUTPUTS, "sampler": samplers.SAMPLERS, "paths": own_paths.PATHS}
        frozen = {"autoencoder": AUTOENCODERS, "repa": PATCH_ENCODERS, "text_encoder": TEXT_ENCODERS}
        return {**METHOD_TABLES, **own, **frozen, "model_guidance": MODEL_GUIDANCES}  # type: ignore[dict-item]

    @staticmethod
    def fitted(run: Run, examples: Iterator[Batch], earlier: Run | None) -> Run:
        return conversion.fitted(run, earlier)

    def own_loss(self, params: Params, batch: Batch, keys: Keys, context: Context) -> Loss:
        config = self.run.config
        latent_keys, dropout_keys, loss_keys, network_keys = split_rows(keys, 4)
        if "x_t" in batch:
            transport, network = self.transport(self.training_shape[:2]), networks.as_function(self.blueprint, params)
            condition = self._condition(batch)._replace(keys=network_keys)
            return own_paths.loss(transport, self.output, network, batch, condition)
        x = self._data(batch, latent_keys, context.frozen)
        transport, null = self.transport(x.shape[1:3]), self._no_condition(context.frozen, batch, len(x))
        dropped = uniform_rows(dropout_keys) < config.condition_dropout
        condition = jax.tree.map(lambda a, b: jnp.where(per_row(dropped, a), b, a), self._condition(batch), null)

        guidance = None
        if self.model_guidance and context.since >= self.model_guidance.start:
            guidance = functools.partial(self.model_guidance.shift, transport, self.transition(context.ema), null)
        return transition_loss(
            self.method._replace(transport=transport),
            as_transition(networks.as_function(self.blueprint, params), transport, self.output),
            x,
            condition._replace(keys=network_keys),
            loss_keys,
            has_extras=True,
            progress=context.step / config.steps,
            guidance=guidance,
        )

    @functools.cached_property
    def terms(self) -> dict[str, Term]:
        aligned = {"repa": repa.term(self.repa, self.run.config.repa_weight, self.dtype)} if self.repa else {}
        pictures = not self.autoencoder and self.run.data.values.is_bytes and min(self.training_shape[:2]) >= STRIDE
        weight = self.paths.perceptual if self.paths and pictures else 0
        return aligned | ({"lpips": lpips(weight)} if weight else {}) | super().terms

    def path_examples(self, teacher: Params, keys: Keys) -> Batch:
        """The jumps on one path for each key: arrays [jumps, B, ...]."""
        assert self.paths
        config, transport = self.run.config, self.transport(self.training_shape[:2])
        noise_keys, label_keys, dropout_keys, jump_keys = split_rows(keys, 4)
        drawn = (uniform_rows(label_keys) * self.classes).astype(jnp.int32)
        labels = {"label": jnp.where(uniform_rows(dropout_keys) < config.condition_dropout, self.classes, drawn)}
        conditions = self._condition(labels), self._no_condition({}, labels, len(keys))
        scale = self.paths.guidance or 1.0
        f = samplers.guided(self.transition(teacher), transport.clock, *conditions, scale, config.guidance_interval)
        examples = self.paths.examples(transport, f, normal_rows(noise_keys, self.training_shape), jump_keys)
        return examples | {"label": jnp.broadcast_to(labels["label"], examples["t"].shape)}

    def hidden_matrices(self) -> Matrices:
        projector = getattr(self.blueprint.abstract, repa.PROJECTOR) if self.repa else ()
        return super().hidden_matrices() | self.blueprint.matrices_in(projector)

    def sampling(self, sampler: str, size: tuple[int, int]) -> Sampling:
        chosen, shape = choose(samplers.SAMPLERS, sampler, "sampler"), self._shape(size)
        transport, interval = self.transport(shape[:2]), self.run.config.guidance_interval

        def generate(
            params: Params, frozen: Loaded, requests: Batch, keys: Keys, knobs: Knobs, loop: Loop, normal: Normal
        ) -> Images:
            conditions = self._condition(requests), self._no_condition(frozen, requests, len(keys))
            f = samplers.guided(self.transition(params), transport.clock, *conditions, knobs.guidance, interval)
            start_keys, step_keys = split_rows(keys, 2)
            noise = requests["noise"] if "noise" in requests else normal(start_keys, shape)
            return samplers.sample(chosen, transport, f, noise, step_keys, knobs.steps, loop, normal)

        def decode(decoder: Params, latents: Images) -> Images:
            assert self.autoencoder
            images = self.autoencoder.decode(decoder, latents, self.autoencoder_dtype)
            return images if self.run.data.channels == 3 else images.mean(-1, keepdims=True)

        state = chosen.state(jax.ShapeDtypeStruct(shape, np.float32))
        return Sampling(generate, chosen.calls, state, decode if self.autoencoder else None, 1, chosen.default_steps)

    def flow(
        self, params: Params, batch: Batch, keys: Keys, frozen: Loaded
    ) -> tuple[Transition, Transport, Images, Condition]:
        x = self._data(batch, keys, frozen)
        return self.transition(params), self.transport(x.shape[1:3]), x, self._condition(batch)

    def transition(self, params: Params) -> Transition:
        network = networks.as_function(self.blueprint, params)
        return without_features(as_transition(network, self.method.transport, self.output))

    def transport(self, shape: tuple[int, ...]) -> Transport:
        """For latents of this height and width: larger images get noisier times (Eq. 48)."""
        base = self.run.config.time_shift_base
        return self.method.transport.with_shift(math.sqrt(math.prod(shape)) * self.downscale / base if base else 1.0)

    def inherit(self, params: Params, data: DataSpec) -> Params:
        """A class keeps the embedding of its name. A new one starts as "no label", which is the unconditional model."""
        params = {name: value for name, value in params.items() if not name.startswith(f"{repa.PROJECTOR}.")}
        names, old_label = self.run.data.class_names, {name: label for label, name in enumerate(data.class_names)}
        if not old_label:  # a condition that the weights never had begins by changing nothing
            shapes = self.blueprint.shapes
            added = (name for name in shapes if name.endswith((".embedding", "text.kernel")))
            return {name: jnp.zeros(shapes[name].shape) for name in added} | params
        if data.class_names == tuple(map(str, range(len(names)))):  # as in imported weights
            return params
        params = self.blueprint.abstract.with_classes(params, [old_label.get(name, -1) for name in names])
        if names:
            log.info("%d of %d classes keep their embeddings.", len(old_label.keys() & names), len(names))
        return params

    def frozen_for_data(self, batch: Batch) -> dict[str, Frozen]:
        if not self.autoencoder or "latent" in batch or "x_t" in batch:
            return self._empty_caption()
        return self._empty_caption() | {
            "encoder": Frozen(self.autoencoder.load_encoder, self.autoencoder.encoder_shapes)
        }

    def frozen_for_sampling(self) -> dict[str, Frozen]:
        if not self.autoencoder:
            return self._empty_caption()
        return self._empty_caption() | {
            "decoder": Frozen(self.autoencoder.load_decoder, self.autoencoder.decoder_shapes)
        }

    def on_host(self, batch: Batch) -> Batch:
        return batch if "text" in batch else batch | encoding.captions(self.text_encoder, batch)

    def encoder(self) -> Callable[[Batch], Batch]:
        latents = (
            encoding.latent_encoder(self.autoencoder, self.autoencoder_dtype) if self.autoencoder else lambda _: {}
        )
        return lambda batch: encoding.captions(self.text_encoder, batch) | latents(batch)

    def encoded_shapes(self, size: tuple[int, int]) -> Shapes:
        latent = {"latent": jax.ShapeDtypeStruct(self._shape(size), np.float16)} if self.autoencoder else {}
        return latent | encoding.caption_shapes(self.text_encoder)

    def _network(self, rngs: nnx.Rngs) -> Network:
        config, text_width = self.run.config, self.text_encoder.width if self.text_encoder else 0
        size, layer = self.training_shape[:2], config.repa_layer if self.repa else 0
        task = Task(self.channels, self.channels, size, self.classes, text_width, feature_layer=layer)
        network = networks.build(config.network, task._replace(dtype=self.dtype, remat=config.remat), rngs)
        if self.repa:
            repa.add_projector(network, config.repa_hidden, self.repa, self.dtype, rngs)
        return network

    def _shape(self, size: tuple[int, int]) -> tuple[int, int, int]:
        return size[0] // self.downscale, size[1] // self.downscale, self.channels

    def _data(self, batch: Batch, keys: Keys, frozen: Loaded) -> Images:
        """Pixels, or a draw from the autoencoder's posterior."""
        if not self.autoencoder:
            return to_float(batch["image"])
        if "latent" in batch:
            mean, std = batch["latent"], batch.get("latent_std")
        else:
            mean, std = self.autoencoder.encode(frozen["encoder"], to_float(batch["image"]), self.autoencoder_dtype)
        return mean.astype(jnp.float32) + (0 if std is None else std * normal_rows(keys, mean.shape[1:]))

    def _condition(self, batch: Batch) -> Condition:
        if self.text_encoder:
            return Condition(text=batch["text"].astype(jnp.float32), text_mask=batch["text_mask"])
        return Condition(batch["label"] if self.classes else None)

    def _no_condition(self, frozen: Loaded, batch: Batch, count: int) -> Condition:
        empty = frozen.get("empty_caption", {"label": jnp.array([self.classes])})
        null = jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), self._condition(empty))
        return null._replace(text_mask=batch.get("text_mask")) if self.run.config.pad_empty_caption else null

    def _empty_caption(self) -> dict[str, Frozen]:
        def load() -> Batch:
            return self.stored.get("empty_caption") or encoding.captions(self.text_encoder, {"caption": [""]})

        shapes = encoding.caption_shapes(self.text_encoder, 1)
        return {"empty_caption": Frozen(load, shapes)} if shapes else {}
