"""Checksums of arrays, taken on their devices. They are the same under any sharding, and change with any one bit."""

import json
import zlib

import jax
import jax.numpy as jnp


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    bits = x.view(f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    place = jnp.uint32(0)
    for axis, side in enumerate(x.shape):
        place = place * side + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    return ((bits ^ bits >> 15) * (2 * place + 1)).sum(dtype=jnp.uint32)  # an odd factor loses no difference


def of_arrays(tree: object) -> list[int]:
    return [int(_checksum(x)) for x in jax.tree.leaves(tree)]  # one at a time, or CPUs deadlock in the collectives


def of_json(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
