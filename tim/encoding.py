"""What `prepare` computes once for each example: latents and text features."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.data import Batch, images_per_encoding, to_float
from common.networks.backend import allocator, compiler
from common.networks.backend.selection import on_cpu
from common.storage.workdir import Run
from tim.parts import Parts


def encoder(run: Run) -> Callable[[Batch], Batch]:
    """A function from a batch to the keys to store beside it."""
    parts = Parts(run)
    autoencoder: Any = parts.autoencoder
    by_row = NamedSharding(Mesh(np.array(jax.local_devices()), ("data",)), PartitionSpec("data"))
    latents = compiler.jit(lambda params, pixels: autoencoder.encode(params, to_float(pixels), parts.autoencoder_dtype))

    @functools.cache
    def weights() -> Any:
        params = jax.device_put(autoencoder.load_encoder(), by_row.update(spec=PartitionSpec()))
        allocator.make_room()
        return params

    def encode(batch: Batch) -> Batch:
        encoded = parts.encode_captions(batch) if "caption" in batch else batch
        added = {name: value for name, value in encoded.items() if name not in batch}
        if autoencoder and "image" in batch:
            pixels = batch["image"]
            # Chunks of one size compile once for each shape.
            chunk = by_row.num_devices * (1 if on_cpu() else images_per_encoding(pixels.shape[1:3]))
            padded = np.resize(pixels, (-(-len(pixels) // chunk), chunk, *pixels.shape[1:]))
            results = [jax.device_get(latents(weights(), jax.device_put(part, by_row))) for part in padded]
            mean, std = jax.tree.map(lambda *xs: np.concatenate(xs)[: len(pixels)].astype(np.float16), *results)
            added |= {"latent": mean} | ({} if std is None else {"latent_std": std})
        return added

    return encode
