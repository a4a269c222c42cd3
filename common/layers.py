"""Layers that the networks share. Weights are float32; `dtype` is what the matmuls read."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

xavier = nnx.initializers.xavier_uniform()
zeros = nnx.initializers.zeros_init()


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        init: nnx.Initializer = xavier,
        bias: bool = True,
    ):
        self.dtype = dtype
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Array) -> Array:
        y = jnp.matmul(x.astype(self.dtype), self.kernel[...].astype(self.dtype), preferred_element_type=jnp.float32)
        return y if self.bias is None else y + self.bias[...]


def sinusoids(t: Array, width: int) -> Array:
    """[B] → [B, width]: cosines, then sines."""
    frequencies = jnp.exp(-math.log(10_000) * jnp.arange(width // 2) / (width // 2))
    angles = t[:, None] * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def attention(q: Array, k: Array, v: Array, dtype: DTypeLike = jnp.float32, mask: Array | None = None) -> Array:
    """q [B, N, heads, D] attends to k, v [B, M, heads, D] where `mask` [B, M] is true."""
    mask = None if mask is None else mask[:, None, None]
    return jax.nn.dot_product_attention(q.astype(dtype), k.astype(dtype), v.astype(dtype), mask=mask)
