"""Stable Diffusion's variational autoencoder (arXiv 2112.10752), laid out as diffusers' AutoencoderKL."""

from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from common.arrays import Params, Shapes
from common.networks.layers import GroupNorm, attention, zeros
from common.pretrained.convolution import Common, conv, upsample
from common.pretrained.hub import Config
from common.storage.weights import Tensors, from_torch, renamer

DEFAULT_NAME = "stabilityai/sd-vae-ft-ema"
DEFAULT_CONFIG: Config = {
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 4,
    "norm_num_groups": 32,
    "scaling_factor": 0.18215,
}
SUPPORTED: Config = {"act_fn": "silu", "shift_factor": None, "latents_mean": None, "latents_std": None}


def _norm(width: int, config: Config) -> GroupNorm:
    return GroupNorm(width, config["norm_num_groups"], epsilon=1e-6)


class ResBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, config: Config, **common: Unpack[Common]):
        self.norm1, self.conv1 = _norm(inputs, config), conv(inputs, outputs, **common)
        self.norm2, self.conv2 = _norm(outputs, config), conv(outputs, outputs, **common)
        self.conv_shortcut = conv(inputs, outputs, 1, **common) if inputs != outputs else None

    def __call__(self, x: Array) -> Array:
        h = self.conv1(jax.nn.silu(self.norm1(x)))
        h = self.conv2(jax.nn.silu(self.norm2(h)))
        return h + (x if self.conv_shortcut is None else self.conv_shortcut(x))


class Middle(nnx.Module):
    """One head of attention between two residual blocks."""

    def __init__(self, width: int, config: Config, **common: Unpack[Common]):
        self.resnets = nnx.List([ResBlock(width, width, config, **common) for _ in range(2)])
        self.group_norm = _norm(width, config)
        projections = (nnx.Linear(width, width, kernel_init=zeros, **common) for _ in range(4))
        self.query, self.key, self.value, self.proj_attn = projections

    def __call__(self, x: Array) -> Array:
        x = self.resnets[0](x)
        tokens = self.group_norm(x).reshape(len(x), -1, 1, x.shape[-1])
        attended = attention(self.query(tokens), self.key(tokens), self.value(tokens), x.dtype)
        return self.resnets[1](x + self.proj_attn(attended).reshape(x.shape))


class Stage(nnx.Module):
    """The blocks at one resolution, and then the change to the next, if there is one."""

    def __init__(self, inputs: int, width: int, depth: int, config: Config, resample: str, **common: Unpack[Common]):
        self.resnets = nnx.List([ResBlock(width if i else inputs, width, config, **common) for i in range(depth)])
        self.down = conv(width, width, strides=2, padding=((0, 1), (0, 1)), **common) if resample == "down" else None
        self.up = conv(width, width, **common) if resample == "up" else None

    def __call__(self, x: Array) -> Array:
        for block in self.resnets:
            x = block(x)
        if self.down is not None:
            return self.down(x)
        return x if self.up is None else self.up(upsample(x))


def _stages(widths: list[int], depth: int, config: Config, resample: str, **common: Unpack[Common]) -> nnx.List:
    return nnx.List(
        Stage(widths[max(i - 1, 0)], width, depth, config, resample if i < len(widths) - 1 else "", **common)
        for i, width in enumerate(widths)
    )


class Encoder(nnx.Module):
    """Images → the posterior's mean and standard deviation, joined along the channels."""

    def __init__(self, config: Config, **common: Unpack[Common]):
        widths, moments = config["block_out_channels"], 2 * config["latent_channels"]
        self.conv_in = conv(3, widths[0], **common)
        self.down_blocks = _stages(widths, config["layers_per_block"], config, "down", **common)
        self.mid_block = Middle(widths[-1], config, **common)
        self.conv_norm_out = _norm(widths[-1], config)
        self.conv_out, self.quant_conv = conv(widths[-1], moments, **common), conv(moments, moments, 1, **common)

    def __call__(self, images: Array) -> Array:
        x = self.conv_in(images)
        for stage in self.down_blocks:
            x = stage(x)
        x = self.conv_out(jax.nn.silu(self.conv_norm_out(self.mid_block(x))))
        mean, log_variance = jnp.split(self.quant_conv(x).astype(jnp.float32), 2, -1)
        return jnp.concatenate([mean, jnp.exp(log_variance.clip(-30, 20) / 2)], -1)


class Decoder(nnx.Module):
    def __init__(self, config: Config, **common: Unpack[Common]):
        widths, channels = config["block_out_channels"][::-1], config["latent_channels"]
        self.post_quant_conv, self.conv_in = conv(channels, channels, 1, **common), conv(channels, widths[0], **common)
        self.mid_block = Middle(widths[0], config, **common)
        self.up_blocks = _stages(widths, config["layers_per_block"] + 1, config, "up", **common)
        self.conv_norm_out, self.conv_out = _norm(widths[-1], config), conv(widths[-1], 3, **common)

    def __call__(self, latents: Array) -> Array:
        x = self.mid_block(self.conv_in(self.post_quant_conv(latents)))
        for stage in self.up_blocks:
            x = stage(x)
        return self.conv_out(jax.nn.silu(self.conv_norm_out(x)))


def convert(shapes: Shapes, tensors: Tensors, half: str) -> Params:
    """The parameters of one `half`, "encoder" or "decoder", from the whole model's tensors."""
    rules = [
        (r"^(?!(post_)?quant_conv)", f"{half}."),
        (r"\.(down|up)\.", r".\1samplers.0.conv."),
        (r"mid_block\.(?!resnets)", "mid_block.attentions.0."),
    ]
    if any(".to_q." in name for name in tensors):  # diffusers has renamed these since the first models came out
        rules += [(r"\.(q|k|v)(uery|ey|alue)\.", r".to_\1."), ("proj_attn", "to_out.0")]
    prefixes = (half, "quant_conv" if half == "encoder" else "post_quant_conv")
    return from_torch(shapes, {name: tensors[name] for name in tensors if name.startswith(prefixes)}, renamer(*rules))
