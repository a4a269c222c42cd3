"""What is computed once for each example, and what `prepare` stores: text features and latents."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from common.arrays import Params, Shapes
from common.data import Batch, images_per_encoding, to_float
from common.networks.backend import allocator, compiler
from common.networks.backend.selection import on_cpu
from common.pretrained.autoencoders import Autoencoder
from common.pretrained.text import TextEncoder


def captions(encoder: TextEncoder | None, batch: Batch) -> Batch:
    if not encoder or "caption" not in batch:
        return {}
    return dict(zip(("text", "text_mask"), encoder.encode(list(batch["caption"])), strict=True))


def caption_shapes(encoder: TextEncoder | None, *count: int) -> Shapes:
    if not encoder:
        return {}
    shape = *count, encoder.length, encoder.width
    return {"text": jax.ShapeDtypeStruct(shape, np.float32), "text_mask": jax.ShapeDtypeStruct(shape[:-1], bool)}


def latent_encoder(autoencoder: Autoencoder, dtype: DTypeLike) -> Callable[[Batch], Batch]:
    """A batch's `image` → `latent` and perhaps `latent_std`, on all of this host's devices."""
    by_row = NamedSharding(Mesh(np.array(jax.local_devices()), ("data",)), PartitionSpec("data"))
    latents = compiler.jit(lambda params, pixels: autoencoder.encode(params, to_float(pixels), dtype))

    @functools.cache
    def weights() -> Params:
        params = jax.device_put(autoencoder.load_encoder(), by_row.update(spec=PartitionSpec()))
        allocator.make_room()
        return params

    def encode(batch: Batch) -> Batch:
        if (pixels := batch.get("image")) is None:
            return {}
        # Chunks of one size compile once for each shape.
        chunk = by_row.num_devices * (1 if on_cpu() else images_per_encoding(pixels.shape[1:3]))
        padded = np.resize(pixels, (-(-len(pixels) // chunk), chunk, *pixels.shape[1:]))
        results = [jax.device_get(latents(weights(), jax.device_put(part, by_row))) for part in padded]
        mean, std = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(pixels)].astype(np.float16), *results)
        return {"latent": mean} | ({} if std is None else {"latent_std": std})

    return encode
