"""TiM for the trainer: its loss on a batch, and its images from noise."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.arrays import Loop, normal_rows, per_row, split_rows, uniform_rows
from common.choices import choose
from common.data import Batch, DataSpec, to_float
from common.errors import require
from common.log import log
from common.networks.blueprint import Params
from common.pipeline import Context, Frozen, Knobs, Pipeline, Sampling
from common.storage.workdir import Run
from tim import samplers
from tim.derivatives import Rows
from tim.losses import cosine_distance, transition_loss
from tim.outputs import as_transition
from tim.parts import Parts


def fit_to_data(run: Run, examples: Iterator[Batch], workdir: Any) -> Run:
    require(not run.data.source_channels, "This data has pairs. Use a bridge config, such as bridge_folder.")
    return run


def build(run: Run) -> Pipeline:
    require(run.config.pipeline == "tim", "This is a bridge model. Load it with bridge.load.")
    parts = Parts(run)
    autoencoder, text_encoder = parts.autoencoder, parts.text_encoder
    shared, encoded = {}, {}
    if text_encoder:
        shape = (1, text_encoder.length, text_encoder.width)
        shapes = {"text": jax.ShapeDtypeStruct(shape, np.float32), "text_mask": jax.ShapeDtypeStruct(shape[:2], bool)}
        encoded = {name: x.update(shape=x.shape[1:]) for name, x in shapes.items()}
        empty = functools.cache(lambda: parts.encode_captions({"caption": [""]}))
        shared["empty_caption"] = Frozen(shapes, lambda: {name: empty()[name] for name in shapes})

    def encoded_shapes(size: tuple[int, int]) -> Batch:
        latent = size[0] // parts.downscale, size[1] // parts.downscale, parts.channels
        return encoded | ({"latent": jax.ShapeDtypeStruct(latent, np.float16)} if autoencoder else {})

    def frozen_for_training(batch: Batch) -> dict[str, Frozen]:
        frozen = dict(shared)
        if autoencoder and "latent" not in batch:
            frozen["encoder"] = Frozen(autoencoder.encoder_shapes, autoencoder.load_encoder)
        if parts.repa:
            require("image" in batch, "repa needs pixels, which this prepared data lacks. Prepare it with repa set.")
            frozen["repa"] = Frozen(parts.repa.shapes, parts.repa.load)
        return frozen

    decoder = {"decoder": Frozen(autoencoder.decoder_shapes, autoencoder.load_decoder)} if autoencoder else {}
    return Pipeline(
        parts.blueprint,
        functools.partial(_loss, parts),
        functools.partial(_sampling, parts),
        stride=parts.size.patch * parts.downscale,
        period=parts.method.objective.pattern.denominator,
        milestones=(parts.model_guidance.start,) if parts.model_guidance else (),
        frozen_for_training=frozen_for_training,
        frozen_for_sampling=shared | decoder,
        encoded_shapes=encoded_shapes,
        on_host=parts.encode_captions,
        inherit=functools.partial(_inherit, run.data),
    )


def _loss(parts: Parts, params: Params, batch: Batch, keys: Array, context: Context) -> tuple[Array, dict[str, Array]]:
    config = parts.run.config
    latent_keys, dropout_keys, loss_keys = split_rows(keys, 3)
    x = _data(parts, batch, latent_keys, context.frozen)
    transport, null = parts.transport(x.shape[1:3]), parts.no_condition(context.frozen, batch, len(x))
    dropped = uniform_rows(dropout_keys) < config.condition_dropout
    condition = jax.tree.map(lambda a, b: jnp.where(per_row(dropped, a), b, a), parts.condition(batch), null)

    guided = parts.model_guidance and context.since >= parts.model_guidance.start
    value, metrics, projection = transition_loss(
        parts.method._replace(transport=transport),
        as_transition(parts.blueprint.bind(params).with_projection, transport, parts.output),
        x,
        condition,
        loss_keys,
        has_extras=True,
        progress=context.step / config.steps,
        guidance=functools.partial(_model_guidance, parts, context, null) if guided else None,
    )
    if parts.repa:
        grid = x.shape[1] // parts.size.patch, x.shape[2] // parts.size.patch
        features = parts.repa.patch_features(context.frozen["repa"], to_float(batch["image"]), grid, parts.dtype)
        metrics["repa"] = cosine_distance(projection.astype(jnp.float32), features.astype(jnp.float32)).mean()
        value += config.repa_weight * metrics["repa"]
    return value, metrics


def flow(run: Run, params: Params, batch: Batch, keys: Array, frozen: dict[str, Any]) -> tuple[Any, ...]:
    """The network, transport, data and condition that the loss would use, for studying a checkpoint."""
    parts = Parts(run)
    x = _data(parts, batch, keys, frozen)
    return parts.network(params), parts.transport(x.shape[1:3]), x, parts.condition(batch)


def _data(parts: Parts, batch: Batch, keys: Array, frozen: dict[str, Any]) -> Array:
    """Pixels, or a draw from the autoencoder's posterior."""
    if not parts.autoencoder:
        return to_float(batch["image"])
    if "latent" in batch:
        mean, std = batch["latent"], batch.get("latent_std")
    else:
        mean, std = parts.autoencoder.encode(frozen["encoder"], to_float(batch["image"]), parts.autoencoder_dtype)
    return mean.astype(jnp.float32) + (0 if std is None else std * normal_rows(keys, mean.shape[1:]))


def _model_guidance(parts: Parts, context: Context, null: Any, rows: Rows) -> Array:
    assert parts.model_guidance
    scale, _, low, high = parts.model_guidance
    transport, ema = parts.method.transport, parts.network(context.ema)
    x_t, unit = transport.noised(rows.x, rows.noise, rows.t), transport.clock.unit(rows.t)
    weight = jnp.where((low <= unit) & (unit <= high), scale - 1, 0)
    return per_row(weight, x_t) * (ema(x_t, rows.t, rows.t, rows.condition) - ema(x_t, rows.t, rows.t, null))


def _sampling(parts: Parts, name: str, size: tuple[int, int]) -> Sampling:
    name = parts.method.objective.sampler if name == "auto" else name
    sampler = choose(samplers.SAMPLERS, name, "sampler")
    shape = (size[0] // parts.downscale, size[1] // parts.downscale, parts.channels)
    transport, interval = parts.transport(shape[:2]), parts.run.config.guidance_interval
    require(
        parts.size.channels in (0, parts.channels),
        f"The network has {parts.size.channels} channels, not the {parts.channels} of --config.autoencoder.",
    )
    require(
        not parts.text_encoder or parts.size.text_width in (0, parts.text_encoder.width),
        f"The network takes text features of width {parts.size.text_width}. Change --config.text_encoder.",
    )

    def generate(params: Params, frozen: dict[str, Any], rows: Batch, keys: Array, knobs: Knobs, loop: Loop) -> Array:
        conditions = parts.condition(rows), parts.no_condition(frozen, rows, len(keys))
        f = samplers.guided(parts.network(params), transport.clock, *conditions, knobs.guidance, interval)
        start_keys, step_keys = split_rows(keys, 2)
        return samplers.sample(sampler, transport, f, normal_rows(start_keys, shape), step_keys, knobs.steps, loop)

    def decode(decoder: Params, latents: Array) -> Array:
        assert parts.autoencoder
        images = parts.autoencoder.decode(decoder, latents, parts.autoencoder_dtype)
        return images if parts.run.data.channels == 3 else images.mean(-1, keepdims=True)

    state = jax.ShapeDtypeStruct(shape, np.float32)
    return Sampling(generate, sampler.calls, name, state, decode if parts.autoencoder else None)


def _inherit(data: DataSpec, params: Params, old_data: DataSpec) -> Params:
    """A class keeps the embedding of its name. A new one starts as "no label", which is the unconditional model."""
    params = {name: value for name, value in params.items() if not name.startswith("projector.")}
    old_names, names = old_data.class_names, data.class_names
    unnamed = old_names == tuple(map(str, range(len(names))))  # as in imported weights
    if "labels.embedding" not in params or unnamed:
        return params
    table, row_of = params.pop("labels.embedding"), {name: row for row, name in enumerate(old_names)}
    if names:
        params["labels.embedding"] = table[[row_of.get(name, -1) for name in names] + [-1]]
        log.info("%d of %d classes keep their embeddings.", len(row_of.keys() & names), len(names))
    else:
        params["time.second.bias"] = params["time.second.bias"] + table[-1]
    return params
