"""DINOv2 (arXiv 2304.07193): patch features for REPA, and image features for evaluation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, Shapes
from common.choices import Table
from common.errors import require
from common.networks.blueprint import Blueprint
from common.networks.layers import Linear, attention, zeros
from common.pretrained import hub
from common.storage.weights import from_torch, read_tensors, renamer

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

_torch_name = renamer(
    (r"^(cls_token|position_embeddings)", r"embeddings.\1"),
    (r"^projection", "embeddings.patch_embeddings.projection"),
    (r"^blocks", "encoder.layer"),
    (r"\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.out\.", ".attention.output.dense."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"(layer_scale\d)$", r"\1.lambda1"),
)


@dataclasses.dataclass(frozen=True)
class Dinov2:
    """Images are [B, H, W, 1 or 3] in [−1, 1], of any size."""

    name: str
    width: int
    depth: int
    heads: int
    patch: int = 14
    trained_size: int = 518

    @functools.cached_property
    def shapes(self) -> Shapes:
        return self._blueprint(jnp.float32).shapes

    def load(self) -> Params:
        tensors = read_tensors(hub.fetch(self.name, "model.safetensors"))
        tensors.pop("embeddings.mask_token", None)  # only pretraining uses it
        return from_torch(self.shapes, tensors, _torch_name)

    def patch_features(
        self, params: Params, images: Images, grid: tuple[int, int], dtype: DTypeLike = jnp.float32
    ) -> Array:
        """[B, rows · columns, width], row by row, of the images resized to a `grid` of patches."""
        return self._tokens(params, images, grid, dtype)[:, 1:]

    def image_features(self, params: Params, images: Images) -> Array:
        """[B, width]: the class token at 224 px."""
        with jax.default_matmul_precision("float32"):  # so that a score is the same on every kind of device
            return self._tokens(params, images, (224 // self.patch, 224 // self.patch), jnp.float32)[:, 0]

    def _tokens(self, params: Params, images: Images, grid: tuple[int, int], dtype: DTypeLike) -> Array:
        batch, _, _, channels = images.shape
        require(channels in (1, 3), f"DINOv2 reads grey or RGB images, not {channels} channels.")
        shape = (batch, grid[0] * self.patch, grid[1] * self.patch, channels)
        pixels = jax.image.resize((images.astype(jnp.float32) + 1) / 2, shape, "bicubic").clip(0, 1)  # as Pillow does
        return self._blueprint(dtype).bind(params)((pixels - _IMAGENET_MEAN) / _IMAGENET_STD)  # grey broadcasts

    def _blueprint(self, dtype: DTypeLike) -> Blueprint["VisionTransformer"]:
        return Blueprint(lambda rngs: VisionTransformer(self, dtype, rngs))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, dtype: DTypeLike, rngs: nnx.Rngs):
        linear = functools.partial(Linear, rngs=rngs, dtype=dtype, init=zeros)
        self.heads, self.dtype = heads, dtype
        self.norm1, self.norm2 = (nnx.LayerNorm(width, epsilon=1e-6, rngs=rngs) for _ in range(2))
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = linear(width, 4 * width), linear(4 * width, width)
        self.layer_scale1, self.layer_scale2 = (nnx.Param(jnp.ones(width)) for _ in range(2))

    def __call__(self, x: Array) -> Array:
        h = self.norm1(x)
        q, k, v = (layer(h).reshape(*x.shape[:2], self.heads, -1) for layer in (self.query, self.key, self.value))
        x += self.layer_scale1[...] * self.out(attention(q, k, v, self.dtype).reshape(x.shape))
        return x + self.layer_scale2[...] * self.fc2(jax.nn.gelu(self.fc1(self.norm2(x)), approximate=False))


class VisionTransformer(nnx.Module):
    def __init__(self, model: Dinov2, dtype: DTypeLike, rngs: nnx.Rngs):
        self.patch, self.trained_grid = model.patch, model.trained_size // model.patch
        self.projection = Linear(model.patch**2 * 3, model.width, rngs=rngs, dtype=dtype, init=zeros)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, model.width)))
        self.position_embeddings = nnx.Param(jnp.zeros((1, 1 + self.trained_grid**2, model.width)))
        self.blocks = nnx.List([Block(model.width, model.heads, dtype, rngs) for _ in range(model.depth)])
        self.layernorm = nnx.LayerNorm(model.width, epsilon=1e-6, rngs=rngs)

    def __call__(self, pixels: Array) -> Array:
        batch, rows, columns = len(pixels), pixels.shape[1] // self.patch, pixels.shape[2] // self.patch
        patches = pixels.reshape(batch, rows, self.patch, columns, self.patch, 3).swapaxes(2, 3)
        x = self.projection(patches.reshape(batch, rows * columns, -1))
        x = jnp.concatenate([self.cls_token[...].repeat(batch, 0), x], 1) + self._positions(rows, columns)
        for block in self.blocks:
            x = block(x)
        return self.layernorm(x)

    def _positions(self, rows: int, columns: int) -> Array:
        table, side = self.position_embeddings[...][0], self.trained_grid
        down, across = _torch_bicubic(side, rows), _torch_bicubic(side, columns)
        grid = jnp.einsum("ia,jb,abd->ijd", down, across, table[1:].reshape(side, side, -1), precision="highest")
        return jnp.concatenate([table[:1], grid.reshape(rows * columns, -1)])


def _torch_bicubic(old: int, new: int) -> np.ndarray:
    """[new, old]. Unlike Pillow's, PyTorch's kernel has a = −3/4, repeats the edge and does not antialias."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


def dinov2(name: str = "facebook/dinov2-base") -> Dinov2:
    """The model of this Hub name or folder. Its weights are not read until `load`.

    >>> model = dinov2()
    >>> model.width, model.patch
    (768, 14)
    """
    if name == "facebook/dinov2-base":
        return Dinov2(name, width=768, depth=12, heads=12)
    config = hub.read_config(name)
    hub.require_architecture(name, config, "dinov2", use_swiglu_ffn=False, hidden_act="gelu", layer_norm_eps=1e-6)
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size")
    return Dinov2(name, *(config[size] for size in sizes))


PATCH_ENCODERS = Table[Dinov2 | None]({"none": lambda: None, "dinov2": dinov2})
