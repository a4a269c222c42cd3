"""Residual convolutions on small squares of pixels. With no attention or normalisation, it sees only so far."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, PerRow
from common.errors import at_most, require
from common.networks.backend.compiler import materialised
from common.networks.layers import Conv, Linear, TimeEmbedder, feature_map, held_at_zero, relabelled, zeros
from common.networks.protocol import Condition, Features, Network, Task
from common.networks.remat import block_call
from configs import limits

lecun = nnx.initializers.lecun_normal()


def _folded(x: Array, patch: int) -> Array:
    """[B, H, W, C] → [B, H / patch, W / patch, patch² C]."""
    count, height, width, _ = x.shape
    squares = x.reshape(count, height // patch, patch, width // patch, -1).swapaxes(2, 3)
    return materialised(squares.reshape(*squares.shape[:3], -1))


def _unfolded(x: Array, patch: int) -> Array:
    count, rows, columns, _ = x.shape
    lines = materialised(x).reshape(count, rows, columns, patch, -1).swapaxes(2, 3)
    return materialised(lines.reshape(count, rows * patch, columns * patch, -1))


def patch_for(scale: float) -> int:
    return 4 if scale >= 4 else 2


class Block(nnx.Module):
    def __init__(self, channels: int, task: Task, rngs: nnx.Rngs):
        self.first = Conv(channels, channels, rngs=rngs, dtype=task.dtype, init=lecun)
        self.second = Conv(channels, channels, rngs=rngs, dtype=task.dtype, init=zeros)
        self.modulation = Linear(channels, 2 * channels, rngs=rngs, init=zeros) if task.has_time else None

    def __call__(self, x: Array, embedding: Array | None, dtype: DTypeLike) -> Array:
        h = self.first(x)
        if self.modulation is not None and embedding is not None:
            scale, shift = jnp.split(self.modulation(embedding)[:, None, None], 2, -1)
            h = h * (1 + scale) + shift
        return feature_map(x + self.second(jax.nn.silu(h)), dtype)


class Local(Network):
    """Its cost is linear in the pixels, and tiles of an image give what the whole does.

    It works on squares of `patch` pixels a side. 0 is 4 where sources are enlarged at least four times, or else 2.
    """

    def __init__(self, channels: int = 32, blocks: int = 4, patch: int = 0, *, task: Task, rngs: nnx.Rngs):
        valid = min(channels, blocks) > 0 and channels % 2 == 0 and patch >= 0
        require(valid, "The local network's channels and blocks must be positive, and its channels even.")
        at_most(limits.DEPTH, "The local network's blocks", blocks)
        at_most(limits.WIDTH, "The local network's width", channels, patch**2)
        require(not task.text_width, "The local network takes no captions. Use a DiT or a UNet.")
        require(not task.feature_layer, "REPA aligns the local network at its end. Set --config.repa_layer=0.")
        self.stride = patch or patch_for(task.scale)
        self.reach, self.feature_width = (2 * blocks + 1) * self.stride - 1, channels
        self.dtype, self.remat = task.dtype, task.remat
        self.time = TimeEmbedder(channels, channels, rngs=rngs) if task.has_time else None
        self.interval = TimeEmbedder(channels, channels, rngs=rngs) if task.has_time and task.has_interval else None
        self.labels = nnx.Embed(task.classes + 1, channels, rngs=rngs) if task.classes else None
        self.stem = Linear(self.stride**2 * task.in_channels, channels, rngs=rngs, init=lecun)
        self.blocks = nnx.List(Block(channels, task, rngs) for _ in range(blocks))
        self.head = Linear(channels, self.stride**2 * task.out_channels, rngs=rngs, init=zeros)

    def with_features(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        x, embedding = feature_map(self.stem(_folded(x, self.stride)), self.dtype), self._embedding(t, r, condition)
        for block in self.blocks:
            x = block_call(Block.__call__, self.remat, static=3)(block, x, embedding, self.dtype)
        return _unfolded(self.head(x), self.stride), x

    def _embedding(self, t: PerRow, r: PerRow, condition: Condition) -> Array | None:
        if self.time is None:
            return None
        embedding = self.time(t) + (0 if self.interval is None else self.interval(t - r))
        if self.labels is not None and condition.label is not None:
            embedding += self.labels(condition.label)
        return jax.nn.silu(embedding)

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        return (layer for block in self.blocks for layer in (block.first, block.second))

    def ignoring_interval(self, params: Params) -> Params:
        return held_at_zero(params)

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:
        return relabelled(params, old_labels, "labels.embedding", "time.second.bias")
