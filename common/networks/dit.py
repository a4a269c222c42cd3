"""The paper's diffusion transformer, f(x, t, r, condition). The embedders, the stem and the head are always float32."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.errors import at_most, require
from common.networks.layers import (
    LayerNorm,
    Linear,
    SwiGLU,
    TimeEmbedder,
    attention,
    operand,
    rotate,
    standardise,
    stream,
    zeros,
)
from common.networks.remat import Remat, block_call
from configs import limits

POSITION_WAVES = 8  # along each side

small_normal = nnx.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int
    patch: int = 2
    rank: int = 0  # of the adaLN SwiGLU; 0 is a third of the width
    official_rope: bool = False  # the released weights' token positions, which are wrong unless the grid is square
    channels: int = 0  # these two follow from the data and the encoders, unless imported weights differ
    text_width: int = 0
    positions: bool = False  # tells each token its place in the image; the paper's RoPE gives only offsets

    def __post_init__(self) -> None:
        require(min(self.width, self.depth, self.heads, self.patch) > 0, "The sizes in network must be positive.")
        at_most(limits.DEPTH, "The network's depth", self.depth)
        sizes = self.width, self.patch, self.rank, self.channels, self.text_width
        require(min(sizes) >= 0, "The sizes in network must not be negative.")
        at_most(limits.WIDTH, "A size in network", *sizes)
        message = f"The network's width ({self.width}) must be a multiple of 4 × heads ({self.heads})."
        require(self.width % (4 * self.heads) == 0, message)

    @property
    def stride(self) -> int:
        return self.patch


DITS: dict[str, Callable[..., Size]] = {
    "dit": Size,
    "dit_tiny": partial(Size, width=128, depth=4, heads=4),
    "dit_s": partial(Size, width=384, depth=12, heads=6),
    "dit_b": partial(Size, width=768, depth=12, heads=12),
    "dit_l": partial(Size, width=1024, depth=24, heads=16),
    "dit_xl": partial(Size, width=1152, depth=28, heads=16),
}


class Text(NamedTuple):
    features: Array  # [B, L, D]
    mask: Array | None = None  # [B, L]; None attends to the padding too


class Context(NamedTuple):
    tokens: Array  # [B, L, D]
    lengths: Array | None = None  # [B]


class Alignment(NamedTuple):
    """REPA's projector: from the tokens after `layer` blocks to features of `width`."""

    layer: int
    hidden: int
    width: int


def rope_angles(rows: int, columns: int, head_width: int, official: bool) -> np.ndarray:
    """[tokens, head_width]: half of each head turns with the token's column and half with its row."""
    row, column = np.divmod(np.arange(rows * columns), rows if official else columns)
    frequencies = np.repeat(10_000.0 ** -np.linspace(0, 1, head_width // 4, endpoint=False), 2)
    return np.concatenate([np.outer(column, frequencies), np.outer(row, frequencies)], -1)


def position_features(rows: int, columns: int) -> np.ndarray:
    """[tokens, POSITION_WAVES²]: the image's lowest cosine waves, so a place means the same at any size."""
    waves = (np.cos(np.pi * np.outer((np.arange(n) + 0.5) / n, np.arange(POSITION_WAVES))) for n in (rows, columns))
    return np.kron(*waves).astype(np.float32) / POSITION_WAVES


def modulate(x: Array, shift: Array, scale: Array, dtype: DTypeLike) -> Array:
    return standardise(x, dtype) * (1 + scale) + shift


def _packed(text: Text) -> Context:
    """With the padding last. Attention to a text does not depend on its order."""
    if text.mask is None:
        return Context(text.features)
    order = jnp.argsort(~text.mask, stable=True)
    return Context(jnp.take_along_axis(text.features, order[..., None], 1), text.mask.sum(-1, jnp.int32).clip(1))


class Attention(nnx.Module):
    """Self-attention, or attention to a text. q and k are normalised; image tokens get RoPE."""

    def __init__(self, size: Size, dtype: DTypeLike, rngs: nnx.Rngs):
        self.heads, self.dtype = size.heads, dtype
        linear = partial(Linear, size.width, size.width, rngs=rngs, dtype=dtype)
        self.q, self.k, self.v, self.out = linear(), linear(), linear(), linear()
        self.q_norm, self.k_norm = (LayerNorm(size.width // size.heads, dtype) for _ in range(2))

    def __call__(self, x: Array, angles: np.ndarray, offsets: Any = (0, 0, 0), text: Context | None = None) -> Array:
        x = operand(x, self.dtype)
        context, lengths = text or (x, None)
        q, k, v = (
            layer(source, offset).reshape(*source.shape[:2], self.heads, -1)
            for layer, source, offset in zip((self.q, self.k, self.v), (x, context, context), offsets, strict=True)
        )
        q, k = rotate(self.q_norm(q), angles), self.k_norm(k)
        k = k if text else rotate(k, angles)
        return self.out(attention(q, k, v, self.dtype, lengths).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, size: Size, has_text: bool, dtype: DTypeLike, rngs: nnx.Rngs):
        self.size, self.dtype = size, dtype
        width, rank = size.width, size.rank or size.width // 3
        per_image: dict[str, Any] = {"per_image": True, "dtype": dtype, "rngs": rngs}
        self.modulation = SwiGLU(width, rank, (9 if has_text else 6) * width, out_init=zeros, **per_image)
        self.interval_qkv = Linear(width, 3 * width, bias=False, **per_image)
        self.attention = Attention(size, dtype, rngs)
        self.cross_attention = Attention(size, dtype, rngs) if has_text else None
        self.mlp = SwiGLU(width, 8 * width // 3, width, rngs=rngs, dtype=dtype)

    def __call__(self, x: Array, c: Array, interval: Array, text: Context | None, grid: tuple[int, int]) -> Array:
        angles = rope_angles(*grid, self.size.width // self.size.heads, self.size.official_rope)
        layers = [partial(self.attention, angles=angles, offsets=jnp.split(self.interval_qkv(interval), 3, -1))]
        if self.cross_attention is not None:
            layers.append(partial(self.cross_attention, angles=angles, text=text))
        layers.append(partial(self.mlp))
        modulations = jnp.split(self.modulation(c), 3 * len(layers), -1)
        for i, layer in enumerate(layers):
            shift, scale, gate = modulations[3 * i : 3 * i + 3]
            x = stream(x + gate * layer(modulate(x, shift, scale, self.dtype)), self.dtype)
        return x


class DiT(nnx.Module):
    """The condition is None, labels [B] (the value `classes` means no label) or a `Text`."""

    def __init__(
        self,
        size: Size,
        in_channels: int,
        out_channels: int,
        *,
        classes: int = 0,
        text_width: int = 0,
        alignment: Alignment | None = None,
        dtype: DTypeLike = jnp.float32,
        remat: Remat = False,
        rngs: nnx.Rngs,
    ):
        self.size, self.dtype, self.remat = size, dtype, remat
        self.aligned_layer = alignment.layer if alignment else 0
        width = size.width
        self.stem = Linear(size.patch**2 * in_channels, width, rngs=rngs)
        self.time = TimeEmbedder(256, width, rngs=rngs, init=small_normal)
        self.interval = TimeEmbedder(256, width, rngs=rngs)
        self.labels = nnx.Embed(classes + 1, width, embedding_init=small_normal, rngs=rngs) if classes else None
        self.text_norm = LayerNorm(text_width) if text_width else None
        self.text_mlp = SwiGLU(text_width, 4 * width, width, rngs=rngs, dtype=dtype) if text_width else None
        self.blocks = nnx.List(Block(size, bool(text_width), dtype, rngs) for _ in range(size.depth))
        self.head_modulation = SwiGLU(width, width // 2, 2 * width, rngs=rngs, out_init=zeros)
        self.head = Linear(width, size.patch**2 * out_channels, rngs=rngs, init=zeros)
        widths = (width, alignment.hidden, alignment.hidden, alignment.width) if alignment else ()
        self.projector = nnx.List(Linear(*pair, rngs=rngs, dtype=dtype) for pair in itertools.pairwise(widths))
        self.positions = Linear(POSITION_WAVES**2, width, rngs=rngs, init=zeros, bias=False) if size.positions else None

    def __call__(self, x: Array, t: Array, r: Array, condition: Any = None) -> Array:
        return self.with_projection(x, t, r, condition)[0]

    def with_projection(self, x: Array, t: Array, r: Array, condition: Any = None) -> tuple[Array, Array | None]:
        """The output [B, H, W, C], and REPA's projected tokens [B, tokens, width] if there is a projector."""
        patch, batch = self.size.patch, len(x)
        rows, columns = x.shape[1] // patch, x.shape[2] // patch
        x = x.reshape(batch, rows, patch, columns, patch, -1).swapaxes(2, 3).reshape(batch, rows * columns, -1)
        x = self.stem(x)
        if self.positions is not None:
            x += self.positions(jnp.asarray(position_features(rows, columns)))

        interval = self.interval(t - r)[:, None]
        c, text = self.time(t)[:, None] + interval, None
        if self.labels is not None:
            c += self.labels(condition)[:, None]
        if self.text_mlp is not None and self.text_norm is not None:
            features, lengths = _packed(condition)
            text = Context(operand(standardise(self.text_mlp(self.text_norm(features))), self.dtype), lengths)

        x, projection = stream(x, self.dtype), None
        for depth, block in enumerate(self.blocks, 1):
            x = block_call(Block.__call__, self.remat, static=5)(block, x, c, interval, text, (rows, columns))
            if depth == self.aligned_layer:
                projection = self.projector[2](jax.nn.silu(self.projector[1](jax.nn.silu(self.projector[0](x)))))

        shift, scale = jnp.split(self.head_modulation(c), 2, -1)
        x = self.head(modulate(x, shift, scale, self.dtype))
        x = x.reshape(batch, rows, columns, patch, patch, -1).swapaxes(2, 3)
        return x.reshape(batch, rows * patch, columns * patch, -1), projection
