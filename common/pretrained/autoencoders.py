"""Autoencoders between images in [−1, 1] and latents of about unit variance, both NHWC and float32."""

import dataclasses
import functools
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, Shapes
from common.choices import Table
from common.errors import require
from common.networks.backend.arithmetic import operand_dtype
from common.networks.blueprint import Blueprint
from common.pretrained import dc_ae, hub, sd_vae
from common.pretrained.tiling import tiled
from common.storage.weights import read_tensors


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """Images [B, H, W, 3] ↔ latents [B, H / stride, W / stride, channels]. It holds no weights: the `load_*` give them.

    >>> vae = AUTOENCODERS["sd_vae"]()
    >>> vae.stride, vae.channels, vae.scaling_factor
    (8, 4, 0.18215)
    """

    name: str
    stride: int
    channels: int
    scaling_factor: float
    tile: int  # an image of more than tile² pixels is processed in tiles
    port: ModuleType = dataclasses.field(repr=False)  # has Encoder, Decoder and convert
    config: hub.Config = dataclasses.field(repr=False, hash=False)

    @functools.cached_property
    def encoder_shapes(self) -> Shapes:
        return self._blueprint(self.port.Encoder).shapes

    @functools.cached_property
    def decoder_shapes(self) -> Shapes:
        return self._blueprint(self.port.Decoder).shapes

    def load_encoder(self) -> Params:
        return self._load("encoder", self.encoder_shapes)

    def load_decoder(self) -> Params:
        return self._load("decoder", self.decoder_shapes)

    def encode(self, params: Params, images: Images, dtype: DTypeLike = jnp.float32) -> tuple[Images, Images | None]:
        """The latents' mean and, if the model has a posterior, their standard deviation, both × `scaling_factor`."""
        _, height, width, channels = images.shape
        require(channels in (1, 3), f"{self.name} reads grey or RGB images, not {channels} channels.")
        message = f"{self.name} cannot encode {height}x{width} pixels. Use sizes that are multiples of {self.stride}."
        require(height % self.stride == width % self.stride == 0, message)
        rgb = images.repeat(3 // channels, -1)
        moments = self._run(self.port.Encoder, params, rgb, dtype, cell=self.stride) * self.scaling_factor
        mean, std = jnp.split(moments, [self.channels], -1)
        return mean, std if std.shape[-1] else None

    def decode(self, params: Params, latents: Images, dtype: DTypeLike = jnp.float32) -> Images:
        """decoder(latents / scaling_factor): RGB images, not clipped."""
        return self._run(self.port.Decoder, params, latents / self.scaling_factor, dtype, cell=1)

    def _run(self, network: type, params: Params, x: Array, dtype: DTypeLike, cell: int) -> Array:
        blueprint = self._blueprint(network, operand_dtype(dtype))
        # Flax's layers would take the device's default, which rounds float32 operands.
        with jax.default_matmul_precision("highest"):
            return tiled(lambda x: blueprint.bind(params)(x).astype(jnp.float32), x, self.tile // self.stride, cell)

    def _blueprint(self, network: type, dtype: DTypeLike = jnp.float32) -> Blueprint:
        return Blueprint(lambda rngs: network(self.config, dtype=dtype, rngs=rngs))

    def _load(self, half: str, shapes: Shapes) -> Params:
        tensors = read_tensors(hub.fetch(self.name, "diffusion_pytorch_model.safetensors"))
        return self.port.convert(shapes, tensors, half)


def _autoencoder(port: ModuleType, kind: str, widths_key: str, name: str, tile: int) -> Autoencoder:
    config = port.DEFAULT_CONFIG
    if name != port.DEFAULT_NAME:
        config = config | hub.read_config(name)  # the first SD-VAEs do not state their scaling factor
        hub.require_architecture(name, config, kind, **port.SUPPORTED)
    stride = 2 ** (len(config[widths_key]) - 1)
    require(tile >= 4 * stride, f"Tiles of {tile} pixels are too small to overlap. Use tile={4 * stride} or more.")
    return Autoencoder(name, stride, config["latent_channels"], config["scaling_factor"], tile, port, config)


def _sd_vae(name: str = sd_vae.DEFAULT_NAME, tile: int = 1024) -> Autoencoder:
    return _autoencoder(sd_vae, "AutoencoderKL", "block_out_channels", name, tile)


def _dc_ae(name: str = dc_ae.DEFAULT_NAME, tile: int = 1024) -> Autoencoder:
    return _autoencoder(dc_ae, "AutoencoderDC", "encoder_block_out_channels", name, tile)


AUTOENCODERS = Table[Autoencoder | None]({"none": lambda: None, "sd_vae": _sd_vae, "dc_ae": _dc_ae})
