"""Layers that the networks share. Weights and results are float32; `dtype` is the precision of the work between."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from common.arrays import Params, Shapes
from common.networks.backend import arithmetic
from common.networks.backend.arithmetic import doubled as doubled
from common.networks.backend.arithmetic import feature_map as feature_map
from common.networks.backend.arithmetic import operand as operand
from common.networks.backend.arithmetic import stream as stream
from common.networks.backend.attention import attention as attention
from common.networks.backend.compiler import materialised
from common.networks.backend.norms import group_norm
from common.networks.backend.norms import standardise as standardise
from common.networks.backend.selection import on_cpu

INTERVAL_SPAN = 20.0  # what an import's embedder of t − r sees of the longest jump

xavier = nnx.initializers.xavier_uniform()
zeros = nnx.initializers.zeros_init()


class Linear(nnx.Module):
    """`per_image` marks a layer that sees one vector for each image, and not one for each token or pixel."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        init: nnx.Initializer = xavier,
        bias: bool = True,
        per_image: bool = False,
    ):
        self.dtype, self.per_image = dtype, per_image
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    @property
    def kernel_dtype(self) -> DTypeLike:
        return arithmetic.delicate_dtype(self.dtype) if self.per_image else self.dtype

    def __call__(self, x: Array, offset: ArrayLike = 0.0) -> Array:
        """`offset` is a second bias, which may differ between images."""
        bias = offset if self.bias is None else offset + self.bias[...]
        return arithmetic.add_bias(arithmetic.matmul(x, self.kernel[...], self.kernel_dtype), bias)


class Conv(nnx.Module):
    """3 × 3, keeping the size."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs, dtype: DTypeLike, init: nnx.Initializer):
        self.dtype = dtype
        self.kernel = nnx.Param(init(rngs.params(), (3, 3, inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs))

    @property
    def kernel_dtype(self) -> DTypeLike:
        return arithmetic.operand_dtype(self.dtype)

    def __call__(self, x: Array) -> Array:
        return arithmetic.add_bias(arithmetic.convolve(x, self.kernel[...], self.dtype), self.bias[...])

    def halving(self, x: Array, padding: int) -> Array:
        y = arithmetic.convolve_halving(x, self.kernel[...], self.dtype, padding)
        return arithmetic.add_bias(y, self.bias[...])

    def doubling(self, x: Array) -> Array:
        return arithmetic.add_bias(arithmetic.convolve_doubled(x, self.kernel[...], self.dtype), self.bias[...])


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
        per_image: bool = False,
    ):
        linear = functools.partial(Linear, rngs=rngs, dtype=dtype, per_image=per_image)
        self.gate, self.value = linear(inputs, hidden), linear(inputs, hidden)
        self.out = linear(hidden, outputs, init=out_init)

    def __call__(self, x: Array) -> Array:
        x = operand(x, self.gate.kernel_dtype)
        return self.out(jax.nn.silu(self.gate(x)) * self.value(x))


class TimeEmbedder(nnx.Module):
    def __init__(
        self, frequencies: int, width: int, *, rngs: nnx.Rngs, init: nnx.Initializer = xavier, shift: float = 0
    ):
        self.frequencies, self.shift = frequencies, shift
        self.first = Linear(frequencies, width, rngs=rngs, init=init)
        self.second = Linear(width, width, rngs=rngs, init=init)

    def __call__(self, t: Array) -> Array:
        return self.second(jax.nn.silu(self.first(sinusoids(t, self.frequencies, self.shift))))


class LayerNorm(nnx.Module):
    def __init__(self, width: int, dtype: DTypeLike = jnp.float32):
        self.dtype = dtype
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return standardise(materialised(x), self.dtype, 1e-5) * self.scale[...] + self.bias[...]


class GroupNorm(nnx.Module):
    def __init__(self, channels: int, groups: int, dtype: DTypeLike = jnp.float32, epsilon: float = 1e-5):
        self.groups, self.dtype, self.epsilon = math.gcd(channels, groups), dtype, epsilon
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: Array) -> Array:
        return group_norm(x, 0.0, self.scale[...], self.bias[...], self.groups, self.dtype, self.epsilon)

    def after(self, conv: Conv, x: Array, scale: Array, shift: Array) -> Array:
        """norm(conv(x)) · (1 + scale) + shift, with those two [B, 1, 1, C]."""
        y = arithmetic.convolve(x, conv.kernel[...], conv.dtype)
        scale, shift = self.scale[...] * (1 + scale), self.bias[...] * (1 + scale) + shift
        return group_norm(y, conv.bias[...], scale, shift, self.groups, self.dtype, self.epsilon)

    def after_sum(self, conv: Conv, x: Array, offset: Array) -> Array:
        """norm(conv(x) + offset), with that [B, C]."""
        y, bias = arithmetic.convolve(x, conv.kernel[...], conv.dtype), conv.bias[...] + offset
        return group_norm(y, bias, self.scale[...], self.bias[...], self.groups, self.dtype, self.epsilon)


def self_attention(x: Array, qkv: Linear, out: Linear, head_width: int) -> Array:
    """Among the pixels of x [B, H, W, C]."""
    channels, by_head = x.shape[-1], (len(x), x.shape[1] * x.shape[2], -1, head_width)
    if on_cpu() and out.dtype == jnp.float32 and head_width == channels and x.size > 2 * channels**2:
        return _one_head(x.reshape(by_head), qkv, out).reshape(x.shape)
    q, k, v = jnp.unstack(qkv(x).reshape(*by_head[:2], 3, *by_head[2:]), axis=2)
    return out(attention(q, k, v, out.dtype).reshape(x.shape))


def _one_head(x: Array, qkv: Linear, out: Linear) -> Array:
    """With the keys' kernel moved into the queries', and the values' into the output's: two products for four."""
    assert qkv.bias is not None and out.bias is not None
    (query, key, value), (query_bias, _, value_bias) = (jnp.split(part[...], 3, -1) for part in (qkv.kernel, qkv.bias))
    queries = arithmetic.matmul(x, query @ key.T, jnp.float32) + key @ query_bias  # a softmax ignores the keys' bias
    return arithmetic.matmul(attention(queries, x, x), value @ out.kernel[...], jnp.float32) + out(value_bias)


def relabelled(params: Params, old_labels: Sequence[int], table: str, bias: str) -> Params:
    """`Network.with_classes` for an embedding `table` that is added to a `bias`. Its last row is "no label"."""
    params = dict(params)
    rows = params.pop(table)
    return params | ({table: rows[np.array([*old_labels, -1])]} if old_labels else {bias: params[bias] + rows[-1]})


def held_at_zero(params: Params, embedder: str = "interval") -> Params:
    """`Network.ignoring_interval` for a `TimeEmbedder` of t − r: it gives for any input what it gave for 0."""
    if f"{embedder}.first.kernel" not in params:
        return params
    first, second = (params[f"{embedder}.{layer}.kernel"] for layer in ("first", "second"))
    # As sums, since an accelerator rounds the operands of a product. At 0, the cosines are 1 and the sines 0.
    hidden = jax.nn.silu(first[: len(first) // 2].sum(0) + params[f"{embedder}.first.bias"])
    value = (hidden[:, None] * second).sum(0) + params[f"{embedder}.second.bias"]
    return params | {f"{embedder}.second.kernel": jnp.zeros_like(second), f"{embedder}.second.bias": value}


def silent_embedder(shapes: Shapes, embedder: str = "interval") -> Params:
    """The weights of a `TimeEmbedder` that an imported network lacks. It gives 0, and can learn."""
    own: dict = {name: np.zeros(x.shape, np.float32) for name, x in shapes.items() if name.startswith(f"{embedder}.")}
    first = own[f"{embedder}.first.kernel"]
    first += np.random.default_rng(0).uniform(-1, 1, first.shape) / math.sqrt(len(first))
    return own


def rotate(x: Array, angles: np.ndarray) -> Array:
    """Turns each pair of neighbouring channels of x [B, tokens, heads, D] by `angles` [tokens, D]."""
    cos, sin = (f(angles)[:, None].astype(np.float32) for f in (np.cos, np.sin))
    return x * cos + arithmetic.swap_pairs(x) * (sin * np.resize(np.array([-1, 1], np.float32), x.shape[-1]))


def sinusoids(t: Array, width: int, shift: float = 0) -> Array:
    """[B] → [B, width]: cosines, then sines. With a `shift` of 1, the frequencies end at exactly 1 / 10,000."""
    frequencies = jnp.exp(-math.log(10_000) * jnp.arange(width // 2) / (width // 2 - shift))
    angles = t[:, None] * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
