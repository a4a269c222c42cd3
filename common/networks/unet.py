"""The ADM UNet, with scale-shift norm and residual resampling."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, PerRow, fold_rows, uniform_rows
from common.errors import at_most, require
from common.networks.layers import (
    Conv,
    GroupNorm,
    Linear,
    TimeEmbedder,
    attention,
    feature_map,
    relabelled,
    standardise,
    zeros,
)
from common.networks.protocol import Condition, Features, Network, Task
from common.networks.remat import block_call
from configs import limits

fan_in = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default, which ADM trains with


class Size(NamedTuple):
    """What the blocks share."""

    channels: int
    head_width: int
    groups: int


def _halve(x: Array) -> Array:
    return (x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]) / 4


def _double(x: Array) -> Array:
    return x.repeat(2, 1).repeat(2, 2)


class Residual(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        resample: Callable[[Array], Array] | None = None,
        *,
        size: Size,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ):
        self.resample, self.dtype = resample, dtype
        conv = partial(Conv, rngs=rngs, dtype=dtype, init=fan_in)
        linear = partial(Linear, rngs=rngs, dtype=dtype, init=fan_in)
        self.in_norm, self.in_conv = GroupNorm(inputs, size.groups, dtype), conv(inputs, outputs)
        self.modulation = linear(4 * size.channels, 2 * outputs, per_image=True)
        self.out_norm, self.out_conv = GroupNorm(outputs, size.groups, dtype), conv(outputs, outputs, init=zeros)
        self.skip = linear(inputs, outputs) if inputs != outputs else None

    def __call__(self, x: Array, embedding: Array, keys: Array | None, dropout: float) -> Array:
        h = jax.nn.silu(self.in_norm(x))
        if self.resample:
            h, x = self.resample(h), self.resample(x)
        scale, shift = jnp.split(self.modulation(jax.nn.silu(embedding))[:, None, None], 2, -1)
        h = jax.nn.silu(self.out_norm.after(self.in_conv, h, scale, shift))
        if keys is not None and dropout:
            h = jnp.where(uniform_rows(keys, h.shape[1:]) < dropout, 0, h / (1 - dropout))
        return feature_map((x if self.skip is None else self.skip(x)) + self.out_conv(h), self.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, channels: int, size: Size, dtype: DTypeLike, rngs: nnx.Rngs):
        self.head_width, self.dtype = math.gcd(channels, size.head_width), dtype
        self.norm = GroupNorm(channels, size.groups, dtype)
        self.qkv = Linear(channels, 3 * channels, rngs=rngs, dtype=dtype, init=fan_in)
        self.out = Linear(channels, channels, rngs=rngs, dtype=dtype, init=zeros)

    def __call__(self, x: Array) -> Array:
        qkv = self.qkv(self.norm(x)).reshape(len(x), x.shape[1] * x.shape[2], 3, -1, self.head_width)
        q, k, v = jnp.unstack(qkv, axis=2)
        return feature_map(x + self.out(attention(q, k, v, self.dtype).reshape(x.shape)), self.dtype)


class Stage(nnx.Module):
    """A residual block, then attention and a second block where the level has them."""

    def __init__(self, first: Residual, attend: SelfAttention | None = None, second: Residual | None = None):
        self.first, self.attend, self.second = first, attend, second

    def __call__(self, x: Array, embedding: Array, keys: Array | None, dropout: float) -> Array:
        x = self.first(x, embedding, keys, dropout)
        x = x if self.attend is None else self.attend(x)
        return x if self.second is None else self.second(x, embedding, _fold(keys, 1), dropout)


def _fold(keys: Array | None, number: int) -> Array | None:
    return None if keys is None else fold_rows(keys, number)


class UNet(Network):
    """Each of `multipliers` is a level, which halves the image. `attention_levels` count from 0 at full size; the
    middle always has attention.

    The interval t − r, the label and the mean of the text's features are added to the time's embedding.
    """

    def __init__(
        self,
        channels: int = 64,
        multipliers: tuple[int, ...] = (1, 2, 2),
        blocks: int = 2,
        attention_levels: tuple[int, ...] = (),
        head_width: int = 64,
        groups: int = 32,
        *,
        task: Task,
        rngs: nnx.Rngs,
    ):
        tuples = all(isinstance(value, tuple | list) for value in (multipliers, attention_levels))
        whole = tuples and multipliers and all(isinstance(value, int) for value in (*multipliers, *attention_levels))
        require(whole, "The UNet's multipliers and attention_levels are tuples of whole numbers, such as (1, 2).")
        at_most(limits.DEPTH, "The UNet's blocks × levels", blocks * len(multipliers))
        at_most(limits.WIDTH, "The UNet's width", channels * max(multipliers))
        positive = min(channels, blocks, head_width, groups, *multipliers) > 0
        require(positive and channels % 2 == 0, "The UNet's sizes must be positive, and its channels even.")
        last = len(multipliers) - 1
        require(all(0 <= x <= last for x in attention_levels), f"The UNet's attention_levels run from 0 to {last}.")
        require(not task.feature_layer, "REPA aligns a UNet at its middle. Set --config.repa_layer=0.")
        self.stride, self.feature_width = 2**last, channels * multipliers[-1]
        self.dropout, self.dtype, self.remat, dtype = task.dropout, task.dtype, task.remat, task.dtype
        size = Size(channels, head_width, groups)

        residual = partial(Residual, size=size, dtype=dtype, rngs=rngs)
        embedder = partial(TimeEmbedder, channels, 4 * channels, rngs=rngs, init=fan_in)
        levels = [(level, channels * multiplier) for level, multiplier in enumerate(multipliers)]

        def attend(level: int, width: int) -> SelfAttention | None:
            return SelfAttention(width, size, dtype, rngs) if level in attention_levels else None

        self.time, self.interval = embedder(), embedder() if task.has_interval else None
        skips = [levels[0][1]]
        self.stem = Conv(task.in_channels, skips[0], rngs=rngs, dtype=jnp.float32, init=fan_in)
        self.down = nnx.List[Stage]()
        for level, width in levels:
            for _ in range(blocks):
                self.down.append(Stage(residual(skips[-1], width), attend(level, width)))
                skips.append(width)
            if level < last:
                self.down.append(Stage(residual(width, width, _halve)))
                skips.append(width)
        self.middle = Stage(residual(width, width), SelfAttention(width, size, dtype, rngs), residual(width, width))
        self.up, previous = nnx.List[Stage](), width
        for (level, width), block in itertools.product(reversed(levels), range(blocks + 1)):
            upsample = residual(width, width, _double) if level and block == blocks else None
            self.up.append(Stage(residual(previous + skips.pop(), width), attend(level, width), upsample))
            previous = width
        self.head_norm = GroupNorm(previous, groups, dtype)
        self.head = Conv(previous, task.out_channels, rngs=rngs, dtype=jnp.float32, init=zeros)
        self.labels = nnx.Embed(task.classes + 1, 4 * channels, rngs=rngs) if task.classes else None
        self.text = Linear(task.text_width, 4 * channels, rngs=rngs, init=fan_in) if task.text_width else None

    def with_features(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        embedding = self.time(t) + (0 if self.interval is None else self.interval(t - r))
        if self.labels is not None and condition.label is not None:
            embedding += self.labels(condition.label)
        if self.text is not None and condition.text is not None:
            words = None if condition.text_mask is None else condition.text_mask[..., None]
            embedding += self.text(standardise(condition.text.sum(1, where=words)))
        numbers = itertools.count()

        def run(stage: Stage, x: Array) -> Array:
            call = block_call(Stage.__call__, self.remat, static=4)
            return call(stage, x, embedding, _fold(condition.keys, next(numbers)), self.dropout)

        skips = [feature_map(self.stem(x), self.dtype)]
        for stage in self.down:
            skips.append(run(stage, skips[-1]))
        x = middle = run(self.middle, skips[-1])
        for stage in self.up:
            x = run(stage, jnp.concatenate([x, skips.pop()], -1))
        return self.head(jax.nn.silu(self.head_norm(x))), middle

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        stages = *self.down, self.middle, *self.up
        residuals = [block for stage in stages for block in (stage.first, stage.second) if block is not None]
        return *(x.attend for x in stages), *(layer for x in residuals for layer in (x.in_conv, x.out_conv, x.skip))

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:
        return relabelled(params, old_labels, "labels.embedding", "time.second.bias")
