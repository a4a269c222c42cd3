"""The ADM UNet, with scale-shift norm and residual resampling. Its options make it DDPM's, or another of diffusers."""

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
from common.errors import at_most, require, unknown
from common.networks.layers import (
    Conv,
    GroupNorm,
    Linear,
    TimeEmbedder,
    doubled,
    feature_map,
    held_at_zero,
    relabelled,
    self_attention,
    standardise,
    zeros,
)
from common.networks.protocol import Condition, Features, Network, Task
from common.networks.remat import block_call
from configs import limits

fan_in = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default, which ADM trains with
MIDDLES = ("attention", "plain", "none")


class Size(NamedTuple):
    """What the blocks share."""

    embedding_width: int
    head_width: int
    groups: int
    epsilon: float
    additive: bool


def _halve(x: Array) -> Array:
    return (x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]) / 4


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
        self.resample, self.additive, self.dtype = resample, size.additive, dtype
        conv = partial(Conv, rngs=rngs, dtype=dtype, init=fan_in)
        linear = partial(Linear, rngs=rngs, dtype=dtype, init=fan_in)
        norm = partial(GroupNorm, groups=size.groups, dtype=dtype, epsilon=size.epsilon)
        self.in_norm, self.in_conv = norm(inputs), conv(inputs, outputs)
        self.modulation = linear(size.embedding_width, outputs if size.additive else 2 * outputs, per_image=True)
        self.out_norm, self.out_conv = norm(outputs), conv(outputs, outputs, init=zeros)
        self.skip = linear(inputs, outputs) if inputs != outputs else None

    def __call__(self, x: Array, embedding: Array, keys: Array | None, dropout: float) -> Array:
        h = jax.nn.silu(self.in_norm(x))
        if self.resample:
            h, x = self.resample(h), self.resample(x)
        modulation = self.modulation(jax.nn.silu(embedding))
        if self.additive:
            h = jax.nn.silu(self.out_norm.after_sum(self.in_conv, h, modulation))
        else:
            h = jax.nn.silu(self.out_norm.after(self.in_conv, h, *jnp.split(modulation[:, None, None], 2, -1)))
        if keys is not None and dropout:
            h = jnp.where(uniform_rows(keys, h.shape[1:]) < dropout, 0, h / (1 - dropout))
        return feature_map((x if self.skip is None else self.skip(x)) + self.out_conv(h), self.dtype)

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        return self.in_conv, self.out_conv, self.skip


class Resampler(nnx.Module):
    """One convolution in place of a block that resamples. With a `padding` it halves the image, or else doubles it."""

    def __init__(self, channels: int, padding: int | None = None, *, dtype: DTypeLike, rngs: nnx.Rngs):
        self.padding, self.dtype = padding, dtype
        self.conv = Conv(channels, channels, rngs=rngs, dtype=dtype, init=fan_in)

    def __call__(self, x: Array, embedding: Array, keys: Array | None, dropout: float) -> Array:
        y = self.conv.doubling(x) if self.padding is None else self.conv.halving(x, self.padding)
        return feature_map(y, self.dtype)

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        return (self.conv,)


Block = Residual | Resampler


class SelfAttention(nnx.Module):
    def __init__(self, channels: int, size: Size, dtype: DTypeLike, rngs: nnx.Rngs):
        self.head_width, self.dtype = math.gcd(channels, size.head_width), dtype
        self.norm = GroupNorm(channels, size.groups, dtype, size.epsilon) if size.groups else None
        self.qkv = Linear(channels, 3 * channels, rngs=rngs, dtype=dtype, init=fan_in)
        self.out = Linear(channels, channels, rngs=rngs, dtype=dtype, init=zeros)

    def __call__(self, x: Array) -> Array:
        h = x if self.norm is None else self.norm(x)
        return feature_map(x + self_attention(h, self.qkv, self.out, self.head_width), self.dtype)


class Stage(nnx.Module):
    """A residual block, then attention and a second block where the level has them."""

    def __init__(self, first: Block, attend: SelfAttention | None = None, second: Block | None = None):
        self.first, self.attend, self.second = first, attend, second

    def __call__(self, x: Array, embedding: Array, keys: Array | None, dropout: float) -> Array:
        x = self.first(x, embedding, keys, dropout)
        x = x if self.attend is None else self.attend(x)
        return x if self.second is None else self.second(x, embedding, _fold(keys, 1), dropout)


def _fold(keys: Array | None, number: int) -> Array | None:
    return None if keys is None else fold_rows(keys, number)


class UNet(Network):
    """Each of `multipliers` is a level, which halves the image. `attention_levels` count from 0 at full size. A
    `head_width` of 0 is one head.

    The interval t − r, the label and the mean of the text's features are added to the time's embedding.
    """

    def __init__(
        self,
        channels: int = 64,
        multipliers: tuple[float, ...] = (1, 2, 2),
        blocks: int = 2,
        attention_levels: tuple[int, ...] = (),
        head_width: int = 64,
        groups: int = 32,
        interval_scale: float = 1.0,  # multiplies t − r
        additive: bool = False,  # a block adds the embedding before its norm, instead of scaling and shifting after it
        conv_down: tuple[int, ...] = (),  # the levels that a strided convolution leaves, instead of a residual block
        conv_up: tuple[int, ...] = (),  # those that are left by repeating the pixels, and a convolution
        down_padding: int = 1,  # above and to the left, for a strided convolution
        up_attention_levels: tuple[int, ...] | None = None,  # if they are not those of the way down
        middle: str = "attention",  # between its two blocks; `plain` has the blocks alone, and `none` not even those
        middle_groups: int | None = None,  # of its attention's norm, if not `groups`; 0 is no norm
        epsilon: float = 1e-5,  # of the norms
        embedding_width: int = 0,  # 0 is 4 × channels
        frequency_shift: float = 0.0,  # see `sinusoids`
        centre_input: bool = False,  # reads 2x − 1
        *,
        task: Task,
        rngs: nnx.Rngs,
    ):
        up_attention_levels = attention_levels if up_attention_levels is None else up_attention_levels
        middle_groups = groups if middle_groups is None else middle_groups
        named = {"attention_levels": attention_levels, "up_attention_levels": up_attention_levels}
        named |= {"conv_down": conv_down, "conv_up": conv_up}
        for name, values in (*named.items(), ("multipliers", multipliers or None)):
            kind = int | float if name == "multipliers" else int  # 1.5 times the channels may be whole
            whole = isinstance(values, tuple | list) and all(isinstance(value, kind) for value in values)
            require(whole, f"The UNet's {name} are tuples of whole numbers, such as (1, 2).")
        at_most(limits.DEPTH, "The UNet's blocks × levels", blocks * len(multipliers))
        at_most(limits.WIDTH, "The UNet's width", channels * max(multipliers), embedding_width / 4)
        positive = min(channels, blocks, groups, epsilon, *multipliers) > 0 and isinstance(middle_groups, int)
        positive = positive and min(head_width, middle_groups, embedding_width) >= 0
        require(positive and channels % 2 == 0, "The UNet's sizes must be positive, and its channels even.")
        last = len(multipliers) - 1
        for name, values in named.items():
            require(all(0 <= x <= last for x in values), f"The UNet's {name} run from 0 to {last}.")
        require(down_padding in (0, 1), "The UNet's down_padding is 0 or 1.")
        require(frequency_shift < channels // 2, "The UNet's frequency_shift must be below half of its channels.")
        if middle not in MIDDLES:
            raise unknown("middle", middle, MIDDLES)
        require(not task.feature_layer, "REPA aligns a UNet at its middle. Set --config.repa_layer=0.")
        levels = [(level, round(channels * multiplier)) for level, multiplier in enumerate(multipliers)]
        whole = all(math.isclose(width, channels * multipliers[level]) for level, width in levels)
        require(whole, "The UNet's channels times each of its multipliers must be whole numbers.")
        self.stride, self.feature_width = 2**last, levels[-1][1]
        self.dropout, self.dtype, self.remat, dtype = task.dropout, task.dtype, task.remat, task.dtype
        self.interval_scale, self.centre_input = interval_scale, centre_input
        size = Size(embedding_width or 4 * channels, head_width, groups, epsilon, additive)

        residual = partial(Residual, size=size, dtype=dtype, rngs=rngs)
        resampler = partial(Resampler, dtype=dtype, rngs=rngs)
        embedder = partial(TimeEmbedder, channels, size.embedding_width, rngs=rngs, init=fan_in, shift=frequency_shift)

        def attend(wanted: bool, width: int, groups: int = groups) -> SelfAttention | None:
            return SelfAttention(width, size._replace(groups=groups), dtype, rngs) if wanted else None

        self.time, self.interval = embedder(), embedder() if task.has_interval else None
        skips = [levels[0][1]]
        self.stem = Conv(task.in_channels, skips[0], rngs=rngs, dtype=jnp.float32, init=fan_in)
        self.down = nnx.List[Stage]()
        for level, width in levels:
            for _ in range(blocks):
                self.down.append(Stage(residual(skips[-1], width), attend(level in attention_levels, width)))
                skips.append(width)
            if level < last:
                halve = resampler(width, down_padding) if level in conv_down else residual(width, width, _halve)
                self.down.append(Stage(halve))
                skips.append(width)
        self.middle = (
            Stage(residual(width, width), attend(middle == "attention", width, middle_groups), residual(width, width))
            if middle != "none"
            else None
        )
        self.up, previous = nnx.List[Stage](), width
        for (level, width), block in itertools.product(reversed(levels), range(blocks + 1)):
            double = None
            if level and block == blocks:
                double = resampler(width) if level in conv_up else residual(width, width, doubled)
            first = residual(previous + skips.pop(), width)
            self.up.append(Stage(first, attend(level in up_attention_levels, width), double))
            previous = width
        self.head_norm = GroupNorm(previous, groups, dtype, epsilon)
        self.head = Conv(previous, task.out_channels, rngs=rngs, dtype=jnp.float32, init=zeros)
        self.labels = nnx.Embed(task.classes + 1, size.embedding_width, rngs=rngs) if task.classes else None
        self.text = Linear(task.text_width, size.embedding_width, rngs=rngs, init=fan_in) if task.text_width else None

    def with_features(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        embedding = self.time(t) + (0 if self.interval is None else self.interval((t - r) * self.interval_scale))
        if self.labels is not None and condition.label is not None:
            embedding += self.labels(condition.label)
        if self.text is not None and condition.text is not None:
            words = None if condition.text_mask is None else condition.text_mask[..., None]
            embedding += self.text(standardise(condition.text.sum(1, where=words)))
        numbers = itertools.count()

        def run(stage: Stage, x: Array) -> Array:
            call = block_call(Stage.__call__, self.remat, static=4)
            return call(stage, x, embedding, _fold(condition.keys, next(numbers)), self.dropout)

        skips = [feature_map(self.stem(2 * x - 1 if self.centre_input else x), self.dtype)]
        for stage in self.down:
            skips.append(run(stage, skips[-1]))
        x = middle = skips[-1] if self.middle is None else run(self.middle, skips[-1])
        for stage in self.up:
            x = run(stage, jnp.concatenate([x, skips.pop()], -1))
        return self.head(jax.nn.silu(self.head_norm(x))), middle

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        stages = [stage for stage in (*self.down, self.middle, *self.up) if stage is not None]
        blocks = [block for stage in stages for block in (stage.first, stage.second) if block is not None]
        return *(x.attend for x in stages), *(layer for block in blocks for layer in block.hidden_layers())

    def ignoring_interval(self, params: Params) -> Params:
        return held_at_zero(params)

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:
        return relabelled(params, old_labels, "labels.embedding", "time.second.bias")
