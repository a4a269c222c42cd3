"""The paper's diffusion transformer, f(x, t, r, condition). The embedders, the stem and the head are always float32."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, PerRow
from common.errors import at_most, require
from common.networks.dit_parts import GeluMLP, Modulation, Places
from common.networks.layers import (
    LayerNorm,
    Linear,
    SwiGLU,
    TimeEmbedder,
    attention,
    held_at_zero,
    operand,
    relabelled,
    rotate,
    standardise,
    stream,
    zeros,
)
from common.networks.protocol import Condition, Features, Network, Task
from common.networks.remat import block_call
from configs import limits

POSITION_WAVES = 8  # along each side

small_normal = nnx.initializers.normal(0.02)


class Size(NamedTuple):
    """Of a block."""

    width: int
    heads: int
    rank: int
    official_rope: bool
    mlp_width: int
    original: bool


class Context(NamedTuple):
    tokens: Array  # [B, L, D]
    lengths: Array | None = None  # [B]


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


def _packed(text: Array, mask: Array | None) -> Context:
    """With the padding last. Attention to a text does not depend on its order."""
    if mask is None:
        return Context(text)
    order = jnp.argsort(~mask, stable=True)
    return Context(jnp.take_along_axis(text, order[..., None], 1), mask.sum(-1, jnp.int32).clip(1))


class Attention(nnx.Module):
    """Self-attention, or attention to a text. Unless it is the original, q and k are normalised and images get RoPE."""

    def __init__(self, size: Size, dtype: DTypeLike, rngs: nnx.Rngs):
        self.heads, self.dtype = size.heads, dtype
        linear = partial(Linear, size.width, size.width, rngs=rngs, dtype=dtype)
        self.q, self.k, self.v, self.out = linear(), linear(), linear(), linear()
        self.q_norm, self.k_norm = (
            None if size.original else LayerNorm(size.width // size.heads, dtype) for _ in range(2)
        )

    def __call__(
        self, x: Array, angles: np.ndarray, offsets: Sequence = (0, 0, 0), text: Context | None = None
    ) -> Array:
        x = operand(x, self.dtype)
        context, lengths = text or (x, None)
        q, k, v = (
            layer(source, offset).reshape(*source.shape[:2], self.heads, -1)
            for layer, source, offset in zip((self.q, self.k, self.v), (x, context, context), offsets, strict=True)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = rotate(self.q_norm(q), angles), self.k_norm(k)
            k = k if text else rotate(k, angles)
        return self.out(attention(q, k, v, self.dtype, lengths).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, size: Size, has_text: bool, dtype: DTypeLike, rngs: nnx.Rngs):
        self.size, self.dtype = size, dtype
        width, original, modulations = size.width, size.original, (9 if has_text else 6) * size.width
        per_image: dict = {"per_image": True, "dtype": dtype, "rngs": rngs}
        self.modulation = (
            Modulation(width, modulations, rngs=rngs, dtype=dtype)
            if original
            else SwiGLU(width, size.rank, modulations, out_init=zeros, **per_image)
        )
        self.interval_qkv = None if original else Linear(width, 3 * width, bias=False, **per_image)
        self.attention = Attention(size, dtype, rngs)
        self.cross_attention = Attention(size, dtype, rngs) if has_text else None
        self.mlp = (
            GeluMLP(width, size.mlp_width or 4 * width, rngs=rngs, dtype=dtype)
            if original
            else SwiGLU(width, size.mlp_width or 8 * width // 3, width, rngs=rngs, dtype=dtype)
        )

    def __call__(self, x: Array, c: Array, interval: Array, text: Context | None, grid: tuple[int, int]) -> Array:
        angles = rope_angles(*grid, self.size.width // self.size.heads, self.size.official_rope)
        offsets = (0, 0, 0) if self.interval_qkv is None else jnp.split(self.interval_qkv(interval), 3, -1)
        layers = [partial(self.attention, angles=angles, offsets=offsets)]
        if self.cross_attention is not None:
            layers.append(partial(self.cross_attention, angles=angles, text=text))
        layers.append(partial(self.mlp))
        modulations = jnp.split(self.modulation(c), 3 * len(layers), -1)
        for i, layer in enumerate(layers):
            shift, scale, gate = modulations[3 * i : 3 * i + 3]
            x = stream(x + gate * layer(modulate(x, shift, scale, self.dtype)), self.dtype)
        return x


class DiT(Network):
    """`rank` is the adaLN SwiGLU's, by default a third of the width. `positions` tells each token its place in the
    image, since RoPE gives only offsets.

    The rest serves imported weights. `official_rope` is their token layout, which is wrong unless the grid is square.
    `channels` and `text_width` take the place of the task's. `original` has the first DiT's blocks, without RoPE, and
    `grid` is the side of its table of places. `interval_scale` multiplies t − r.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        patch: int = 2,
        rank: int = 0,
        official_rope: bool = False,
        channels: int = 0,
        text_width: int = 0,
        positions: bool = False,
        original: bool = False,
        grid: int = 0,
        mlp_width: int = 0,
        interval_scale: float = 1.0,
        *,
        task: Task,
        rngs: nnx.Rngs,
    ):
        optional = rank, channels, text_width, grid, mlp_width
        require(min(width, depth, heads, patch) > 0 <= min(optional), "A DiT's sizes must be positive.")
        require(grid or positions or not original, "The original DiT has no RoPE. Give it a grid, or positions=True.")
        at_most(limits.DEPTH, "The network's depth", depth)
        at_most(limits.WIDTH, "A size in network", width, patch, *optional, grid**2)
        require(width % (4 * heads) == 0, f"The network's width ({width}) must be a multiple of 4 × heads ({heads}).")
        require(task.feature_layer <= depth, f"repa_layer must be at most the depth, {depth}.")
        require(not task.dropout, "The DiT has no dropout. Set --config.dropout=0.")
        self.stride, self.feature_width, self.feature_layer = patch, width, task.feature_layer or max(1, depth // 3)
        self.dtype, self.remat, dtype = task.dtype, task.remat, task.dtype
        self.takes = channels or task.in_channels, (text_width := text_width or task.text_width)
        size = Size(width, heads, rank or width // 3, official_rope, mlp_width, original)
        self.interval_scale = interval_scale

        self.stem = Linear(patch**2 * (channels or task.in_channels), width, rngs=rngs)
        self.time = TimeEmbedder(256, width, rngs=rngs, init=small_normal)
        self.interval = TimeEmbedder(256, width, rngs=rngs)
        self.labels = (
            nnx.Embed(task.classes + 1, width, embedding_init=small_normal, rngs=rngs) if task.classes else None
        )
        self.text_norm = LayerNorm(text_width) if text_width else None
        self.text_mlp = SwiGLU(text_width, 4 * width, width, rngs=rngs, dtype=dtype) if text_width else None
        self.blocks = nnx.List(Block(size, bool(text_width), dtype, rngs) for _ in range(depth))
        self.head_modulation = (
            Modulation(width, 2 * width, rngs=rngs)
            if original
            else SwiGLU(width, width // 2, 2 * width, rngs=rngs, out_init=zeros)
        )
        self.head = Linear(width, patch**2 * (channels or task.out_channels), rngs=rngs, init=zeros)
        self.positions = Linear(POSITION_WAVES**2, width, rngs=rngs, init=zeros, bias=False) if positions else None
        self.places = Places(grid, width) if grid else None

    def with_features(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        given = x.shape[-1], 0 if condition.text is None else condition.text.shape[-1]
        fix = "Change --config.autoencoder or --config.text_encoder."
        require(
            given == self.takes, f"The network takes channels and text features of {self.takes}, not {given}. {fix}"
        )
        patch, batch = self.stride, len(x)
        rows, columns = x.shape[1] // patch, x.shape[2] // patch
        x = x.reshape(batch, rows, patch, columns, patch, -1).swapaxes(2, 3).reshape(batch, rows * columns, -1)
        x = self.stem(x)
        if self.positions is not None:
            x += self.positions(jnp.asarray(position_features(rows, columns)))
        if self.places is not None:
            x += self.places(rows, columns)

        interval = self.interval(self.interval_scale * (t - r))[:, None]
        c, text = self.time(t)[:, None] + interval, None
        if self.labels is not None and condition.label is not None:
            c += self.labels(condition.label)[:, None]
        if self.text_mlp is not None and self.text_norm is not None and condition.text is not None:
            words, lengths = _packed(condition.text, condition.text_mask)
            text = Context(operand(standardise(self.text_mlp(self.text_norm(words))), self.dtype), lengths)

        x = stream(x, self.dtype)
        for depth, block in enumerate(self.blocks, 1):
            x = block_call(Block.__call__, self.remat, static=5)(block, x, c, interval, text, (rows, columns))
            if depth == self.feature_layer:
                features = x.reshape(batch, rows, columns, -1)

        shift, scale = jnp.split(self.head_modulation(c), 2, -1)
        x = self.head(modulate(x, shift, scale, self.dtype))
        x = x.reshape(batch, rows, columns, patch, patch, -1).swapaxes(2, 3)
        return x.reshape(batch, rows * patch, columns * patch, -1), features

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        """Not the conditioning's, which see one vector for each image and gain nothing from Muon."""
        return self.text_mlp, *(layer for x in self.blocks for layer in (x.attention, x.cross_attention, x.mlp))

    def ignoring_interval(self, params: Params) -> Params:
        return held_at_zero(params)

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:
        return relabelled(params, old_labels, "labels.embedding", "time.second.bias")
