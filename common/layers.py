"""Layers that the networks share. Weights are float32; `dtype` is what the matmuls read."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.compiler import materialised, on_cpu
from common.matmul import matmul

SCORES_PER_HEAD = 2**22  # attention holds at most this much of a token × token matrix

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
        y = matmul(x, self.kernel[...], self.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class SwiGLU(nnx.Module):
    def __init__(
        self,
        inputs: int,
        hidden: int,
        outputs: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        out_init: nnx.Initializer = xavier,
    ):
        self.gate = Linear(inputs, hidden, rngs=rngs, dtype=dtype)
        self.value = Linear(inputs, hidden, rngs=rngs, dtype=dtype)
        self.out = Linear(hidden, outputs, rngs=rngs, dtype=dtype, init=out_init)

    def __call__(self, x: Array) -> Array:
        return self.out(jax.nn.silu(self.gate(x)) * self.value(x))


class TimeEmbedder(nnx.Module):
    def __init__(self, frequencies: int, width: int, *, rngs: nnx.Rngs, init: nnx.Initializer = xavier):
        self.frequencies = frequencies
        self.first = Linear(frequencies, width, rngs=rngs, init=init)
        self.second = Linear(width, width, rngs=rngs, init=init)

    def __call__(self, t: Array) -> Array:
        return self.second(jax.nn.silu(self.first(sinusoids(t, self.frequencies))))


class LayerNorm(nnx.Module):
    def __init__(self, width: int):
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return standardise(x, 1e-5) * self.scale[...] + self.bias[...]


class GroupNorm(nnx.Module):
    def __init__(self, channels: int, groups: int, epsilon: float = 1e-5):
        self.groups, self.epsilon = math.gcd(channels, groups), epsilon
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: Array) -> Array:
        def group_mean(values: Array) -> Array:
            """Over pixels first, so that the large array keeps its layout."""
            means = values.mean((1, 2), jnp.float32).reshape(len(x), self.groups, -1).mean(-1)
            return jnp.repeat(means, x.shape[-1] // self.groups, -1)[:, None, None]

        centred = x - materialised(group_mean(x))
        gain = materialised(jax.lax.rsqrt(group_mean(centred**2) + self.epsilon) * self.scale[...])
        return centred * gain + self.bias[...]


def standardise(x: Array, epsilon: float = 1e-6) -> Array:
    """Layer normalisation with no parameters, in float32."""
    x = x.astype(jnp.float32)
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def sinusoids(t: Array, width: int) -> Array:
    """[B] → [B, width]: cosines, then sines."""
    frequencies = jnp.exp(-math.log(10_000) * jnp.arange(width // 2) / (width // 2))
    angles = t[:, None] * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def attention(q: Array, k: Array, v: Array, dtype: DTypeLike = jnp.float32, mask: Array | None = None) -> Array:
    """q [B, N, heads, D] attends to k, v [B, M, heads, D] where `mask` [B, M] is true."""
    if on_cpu():
        dtype = jnp.float32  # its batched bfloat16 products are slower
    q, k, v = (x.astype(dtype).swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))

    def attend(queries: Array) -> Array:
        scores = jnp.einsum("bh...d,bhmd->bh...m", queries, k).astype(jnp.float32)
        if mask is not None:
            scores = jnp.where(mask.reshape(len(mask), *[1] * (scores.ndim - 2), -1), scores, -1e30)
        return jnp.einsum("bh...m,bhmd->bh...d", jax.nn.softmax(scores).astype(dtype), v)

    chunk = max(1, SCORES_PER_HEAD // k.shape[2])
    if q.shape[2] <= chunk:
        return attend(q).swapaxes(1, 2)
    return jax.lax.map(jax.checkpoint(attend), jnp.moveaxis(q, 2, 0), batch_size=chunk).swapaxes(0, 1)
