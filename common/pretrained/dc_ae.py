"""The Deep Compression Autoencoder (arXiv 2410.10733) in its SANA variant, laid out as diffusers' AutoencoderDC."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from common.arrays import Params, Shapes
from common.networks.layers import zeros
from common.pretrained.convolution import Common, conv, upsample
from common.pretrained.hub import Config
from common.storage.weights import Tensors, from_torch, renamer

DEFAULT_NAME = "mit-han-lab/dc-ae-f32c32-sana-1.1-diffusers"
DEFAULT_CONFIG: Config = {
    "latent_channels": 32,
    "attention_head_dim": 32,
    "encoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "decoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "encoder_block_out_channels": [128, 256, 512, 512, 1024, 1024],
    "decoder_block_out_channels": [128, 256, 512, 512, 1024, 1024],
    "encoder_layers_per_block": [2, 2, 2, 3, 3, 3],
    "decoder_layers_per_block": [3, 3, 3, 3, 3, 3],
    "encoder_qkv_multiscales": [[], [], [], [5], [5], [5]],
    "decoder_qkv_multiscales": [[], [], [], [5], [5], [5]],
    "scaling_factor": 0.41407,
}
SUPPORTED: Config = {
    "upsample_block_type": "interpolate",
    "decoder_norm_types": "rms_norm",
    "decoder_act_fns": "silu",
    "decoder_conv_act_fn": "relu",
    "encoder_out_shortcut": True,
    "decoder_in_shortcut": True,
}

_torch_name = renamer(
    (r"\.layers\.", "."),
    (r"\.(proj_in|proj_out)\.(\d+)", r".to_qkv_multiscale.\2.\1"),
    (r"\.(conv_inverted|conv_depth|conv_point)", r".conv_out.\1"),
    (r"\.conv_norm", ".conv_out.norm"),
)


def _average_channels(x: Array, channels: int) -> Array:
    return x.reshape(*x.shape[:-1], channels, -1).mean(-1)


def _repeat_channels(x: Array, channels: int) -> Array:
    return x.repeat(channels // x.shape[-1], -1)


class RMSNorm(nnx.Module):
    """Unlike Flax's, it has a bias."""

    def __init__(self, width: int):
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        x32 = x.astype(jnp.float32)
        normalised = x32 * jax.lax.rsqrt(jnp.square(x32).mean(-1, keepdims=True) + 1e-5)
        return (normalised * self.scale[...] + self.bias[...]).astype(x.dtype)


class ResBlock(nnx.Module):
    def __init__(self, width: int, **common: Unpack[Common]):
        self.conv1, self.conv2 = conv(width, width, **common), conv(width, width, use_bias=False, **common)
        self.norm = RMSNorm(width)

    def __call__(self, x: Array) -> Array:
        return x + self.norm(self.conv2(jax.nn.silu(self.conv1(x))))


class LinearAttention(nnx.Module):
    """ReLU attention, with further heads whose queries, keys and values are pooled over windows of `scales`."""

    def __init__(self, width: int, head_width: int, scales: list[int], **common: Unpack[Common]):
        self.head_width, qkv = head_width, 3 * width
        linear = partial(nnx.Linear, use_bias=False, kernel_init=zeros, **common)
        grouped = partial(conv, qkv, qkv, use_bias=False, **common)
        self.to_q, self.to_k, self.to_v = (linear(width, width) for _ in range(3))
        self.proj_in = nnx.List(grouped(scale, feature_group_count=qkv) for scale in scales)
        self.proj_out = nnx.List(grouped(1, feature_group_count=qkv // head_width) for _ in scales)
        self.to_out = linear(width * (1 + len(scales)), width)
        self.norm_out = RMSNorm(width)

    def __call__(self, x: Array) -> Array:
        batch, height, width, _ = x.shape
        qkv = jnp.concatenate([self.to_q(x), self.to_k(x), self.to_v(x)], -1)
        pooled = [mix(pool(qkv)) for pool, mix in zip(self.proj_in, self.proj_out, strict=True)]
        # Despite the layers' names, each head takes its q, k and v from consecutive channels.
        heads = jnp.concatenate([qkv, *pooled], -1).reshape(batch, height * width, -1, 3 * self.head_width)
        q, k, v = jnp.split(heads.astype(jnp.float32), 3, -1)
        q, k = jax.nn.relu(q), jax.nn.relu(k)
        sums = jnp.einsum("bnhd,bhde->bnhe", q, jnp.einsum("bnhd,bnhe->bhde", k, v))
        attended = sums / ((q * k.sum(1, keepdims=True)).sum(-1, keepdims=True) + 1e-15)
        return x + self.norm_out(self.to_out(attended.reshape(batch, height, width, -1)))


class EfficientViTBlock(nnx.Module):
    def __init__(self, width: int, head_width: int, scales: list[int], **common: Unpack[Common]):
        self.attn = LinearAttention(width, head_width, scales, **common)
        self.conv_inverted = conv(width, 8 * width, 1, **common)
        self.conv_depth = conv(8 * width, 8 * width, feature_group_count=8 * width, **common)
        self.conv_point = conv(4 * width, width, 1, use_bias=False, **common)
        self.conv_norm = RMSNorm(width)

    def __call__(self, x: Array) -> Array:
        x = self.attn(x)
        h, gate = jnp.split(self.conv_depth(jax.nn.silu(self.conv_inverted(x))), 2, -1)
        return x + self.conv_norm(self.conv_point(h * jax.nn.silu(gate)))


class Down(nnx.Module):
    """The shortcut moves each 2 × 2 square into the channels."""

    def __init__(self, inputs: int, outputs: int, **common: Unpack[Common]):
        self.conv = conv(inputs, outputs, strides=2, **common)

    def __call__(self, x: Array) -> Array:
        y = self.conv(x)
        batch, height, width, channels = y.shape
        squares = x.reshape(batch, height, 2, width, 2, -1).transpose(0, 1, 3, 5, 2, 4)
        return y + _average_channels(squares.reshape(batch, height, width, -1), channels)


class Up(nnx.Module):
    """The shortcut spreads the channels over 2 × 2 squares."""

    def __init__(self, inputs: int, outputs: int, **common: Unpack[Common]):
        self.conv = conv(inputs, outputs, **common)

    def __call__(self, x: Array) -> Array:
        y = self.conv(upsample(x))
        squares = _repeat_channels(x, 4 * y.shape[-1]).reshape(*x.shape[:-1], -1, 2, 2)
        return y + squares.transpose(0, 1, 4, 2, 5, 3).reshape(y.shape)


def _stages(config: Config, half: str, **common: Unpack[Common]) -> nnx.List:
    """The blocks at each resolution, finest first, with the link to the next coarser one."""
    keys = ("block_types", "block_out_channels", "layers_per_block", "qkv_multiscales")
    kinds, widths, depths, scales = (config[f"{half}_{key}"] for key in keys)
    stages = []
    for i, width in enumerate(widths):
        blocks: list[Callable[[Array], Array]] = [
            ResBlock(width, **common)
            if kinds[i] == "ResBlock"
            else EfficientViTBlock(width, config["attention_head_dim"], scales[i], **common)
            for _ in range(depths[i])
        ]
        if i + 1 < len(widths) and half == "encoder":
            blocks.append(Down(width, widths[i + 1], **common))
        elif i + 1 < len(widths):
            blocks.insert(0, Up(widths[i + 1], width, **common))
        stages.append(nnx.Sequential(*blocks))
    return nnx.List(stages)


class Encoder(nnx.Module):
    def __init__(self, config: Config, **common: Unpack[Common]):
        widths = config["encoder_block_out_channels"]
        self.conv_in = conv(3, widths[0], **common)
        self.down_blocks = _stages(config, "encoder", **common)
        self.conv_out = conv(widths[-1], config["latent_channels"], **common)

    def __call__(self, images: Array) -> Array:
        x = self.conv_in(images)
        for stage in self.down_blocks:
            x = stage(x)
        return self.conv_out(x) + _average_channels(x, self.conv_out.out_features)


class Decoder(nnx.Module):
    def __init__(self, config: Config, **common: Unpack[Common]):
        widths = config["decoder_block_out_channels"]
        self.conv_in = conv(config["latent_channels"], widths[-1], **common)
        self.up_blocks = _stages(config, "decoder", **common)
        self.norm_out, self.conv_out = RMSNorm(widths[0]), conv(widths[0], 3, **common)

    def __call__(self, latents: Array) -> Array:
        x = self.conv_in(latents)
        x += _repeat_channels(latents.astype(x.dtype), x.shape[-1])
        for stage in reversed(self.up_blocks):
            x = stage(x)
        return self.conv_out(jax.nn.relu(self.norm_out(x)))


def convert(shapes: Shapes, tensors: Tensors, half: str) -> Params:
    """The parameters of one `half`, "encoder" or "decoder", from the whole model's tensors."""
    own = {name: tensors[name] for name in tensors if name.startswith(half)}
    return from_torch(shapes, own, lambda name: _torch_name(f"{half}.{name}"))
