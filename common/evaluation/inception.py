"""The Inception network of 2015-12-05, on which FID is defined. Layers are named as in its PyTorch conversion."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from common.arrays import Params
from common.errors import UserError, require
from common.networks.blueprint import Blueprint
from common.storage.cache import cache_dir
from common.storage.weights import from_torch, read_tensors, renamer

URL = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
IMAGE_SIZE = 299


class Conv(NamedTuple):
    width: int
    window: tuple[int, int] = (1, 1)
    stride: int = 1
    padding: str = "SAME"


class Unit(nnx.Module):
    """Convolution, frozen batch normalisation and ReLU."""

    def __init__(self, inputs: int, conv: Conv):
        self.strides, self.padding = (conv.stride, conv.stride), conv.padding
        self.kernel = nnx.Param(jnp.zeros((*conv.window, inputs, conv.width)))
        self.scale, self.bias, self.running_mean, self.running_var = (nnx.Param(jnp.ones(conv.width)) for _ in range(4))

    def __call__(self, x: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, self.kernel[...], self.strides, self.padding, dimension_numbers=layout)
        gain = self.scale[...] * jax.lax.rsqrt(self.running_var[...] + 1e-3)
        return jax.nn.relu((x - self.running_mean[...]) * gain + self.bias[...])


class Mixed(nnx.Module):
    """Branches side by side, the pooled one last. A branch is a chain of stages; a list is a stage that forks."""

    def __init__(self, inputs: int, pool: Callable[[Array], Array], **branches: list[Conv | list[Conv]]):
        self.pool, plan = pool, []
        for branch, stages in branches.items():
            width, chain = inputs, []
            for number, stage in enumerate(stages, 1):
                name = f"{branch}_{number}" if len(stages) > 1 else branch
                convs = {name: stage} if isinstance(stage, Conv) else {name + "a": stage[0], name + "b": stage[1]}
                for unit, conv in convs.items():
                    setattr(self, unit, Unit(width, conv))
                chain.append(tuple(convs))
                width = sum(conv.width for conv in convs.values())
            plan.append(tuple(chain))
        self.plan = tuple(plan)

    def __call__(self, x: Array) -> Array:
        outputs = []
        for chain in self.plan:
            y = self.pool(x) if chain is self.plan[-1] else x
            for stage in chain:
                y = jnp.concatenate([getattr(self, unit)(y) for unit in stage], -1)
            outputs.append(y)
        return jnp.concatenate(outputs, -1)


_average = partial(nnx.avg_pool, window_shape=(3, 3), padding="SAME", count_include_pad=False)
_maximum = partial(nnx.max_pool, window_shape=(3, 3), padding="SAME")
_halve = partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2))
_halving = partial(Conv, window=(3, 3), stride=2, padding="VALID")


def _mixed_35(inputs: int, pooled: int) -> Mixed:
    return Mixed(
        inputs,
        _average,
        branch1x1=[Conv(64)],
        branch5x5=[Conv(48), Conv(64, (5, 5))],
        branch3x3dbl=[Conv(64), Conv(96, (3, 3)), Conv(96, (3, 3))],
        branch_pool=[Conv(pooled)],
    )


def _mixed_17(width: int) -> Mixed:
    row, column = Conv(width, (1, 7)), Conv(width, (7, 1))
    return Mixed(
        768,
        _average,
        branch1x1=[Conv(192)],
        branch7x7=[Conv(width), row, Conv(192, (7, 1))],
        branch7x7dbl=[Conv(width), column, row, column, Conv(192, (1, 7))],
        branch_pool=[Conv(192)],
    )


def _mixed_8(inputs: int, pool: Callable[[Array], Array]) -> Mixed:
    fork = [Conv(384, (1, 3)), Conv(384, (3, 1))]
    return Mixed(
        inputs,
        pool,
        branch1x1=[Conv(320)],
        branch3x3=[Conv(384), fork],
        branch3x3dbl=[Conv(448), Conv(384, (3, 3)), fork],
        branch_pool=[Conv(192)],
    )


class Inception(nnx.Module):
    def __init__(self) -> None:
        self.Conv2d_1a_3x3 = Unit(3, _halving(32))
        self.Conv2d_2a_3x3 = Unit(32, Conv(32, (3, 3), padding="VALID"))
        self.Conv2d_2b_3x3 = Unit(32, Conv(64, (3, 3)))
        self.Conv2d_3b_1x1 = Unit(64, Conv(80))
        self.Conv2d_4a_3x3 = Unit(80, Conv(192, (3, 3), padding="VALID"))
        self.Mixed_5b, self.Mixed_5c, self.Mixed_5d = _mixed_35(192, 32), _mixed_35(256, 64), _mixed_35(288, 64)
        double: list[Conv | list[Conv]] = [Conv(64), Conv(96, (3, 3)), _halving(96)]
        self.Mixed_6a = Mixed(288, _halve, branch3x3=[_halving(384)], branch3x3dbl=double, branch_pool=[])
        self.Mixed_6b, self.Mixed_6c, self.Mixed_6d, self.Mixed_6e = map(_mixed_17, (128, 160, 160, 192))
        wide: list[Conv | list[Conv]] = [Conv(192), Conv(192, (1, 7)), Conv(192, (7, 1)), _halving(192)]
        self.Mixed_7a = Mixed(768, _halve, branch3x3=[Conv(192), _halving(320)], branch7x7x3=wide, branch_pool=[])
        self.Mixed_7b = _mixed_8(1280, _average)
        self.Mixed_7c = _mixed_8(2048, _maximum)  # unlike every later Inception
        self.fc_kernel = nnx.Param(jnp.zeros((2048, 1008)))

    def __call__(self, pixels: Array) -> dict[str, Array]:
        """Grey or RGB in [0, 255], any size → `features` [B, 2048], `spatial` [B, 2023] and `logits` [B, 1008]."""
        batch, _, _, channels = pixels.shape
        require(channels in (1, 3), f"Inception reads grey or RGB images, not {channels} channels. Convert them.")
        x = jnp.broadcast_to((resize(pixels.astype(jnp.float32)) - 128) / 128, (batch, IMAGE_SIZE, IMAGE_SIZE, 3))
        x = _halve(self.Conv2d_2b_3x3(self.Conv2d_2a_3x3(self.Conv2d_1a_3x3(x))))
        x = _halve(self.Conv2d_4a_3x3(self.Conv2d_3b_1x1(x)))
        x = self.Mixed_5d(self.Mixed_5c(self.Mixed_5b(x)))
        x = self.Mixed_6d(self.Mixed_6c(self.Mixed_6b(self.Mixed_6a(x))))
        spatial = x[..., :7].reshape(batch, -1)  # the suite's `mixed_6/conv:0` is this block's first branch
        features = self.Mixed_7c(self.Mixed_7b(self.Mixed_7a(self.Mixed_6e(x)))).mean((1, 2))
        return {"features": features, "spatial": spatial, "logits": features @ self.fc_kernel[...]}  # and no bias


def resize(x: Array) -> Array:
    """TensorFlow 1's bilinear resizing: no half-pixel centres and no antialiasing."""
    for axis in (2, 1):
        positions = np.arange(IMAGE_SIZE, dtype=np.float32) * np.float32(x.shape[axis] / IMAGE_SIZE)
        below = positions.astype(np.int32)
        low, high = (jnp.take(x, index, axis, mode="clip") for index in (below, below + 1))
        x = low + (high - low) * (positions % 1).reshape(-1, *[1] * (3 - axis))
    return x


def load(weights: str = "") -> tuple[Blueprint[Inception], Params]:
    """From the file `weights`, or else from the public copy."""
    blueprint, tensors = Blueprint(lambda _: Inception()), read_tensors(weights or download(URL, SHA256))
    used = {name: tensor for name, tensor in tensors.items() if not name.endswith(("num_batches_tracked", "fc.bias"))}
    rules = (r"\.kernel$", ".conv.kernel"), (r"\.(scale|bias|running_\w+)$", r".bn.\1"), ("^fc_", "fc.")
    return blueprint, from_torch(blueprint.shapes, used, renamer(*rules))


def download(url: str, sha256: str) -> Path:
    """The cached copy, which is fetched if it is missing or damaged."""
    import pooch

    fix = "Fetch it another way and pass --features=\"inception(weights='FILE')\", or use --features=dinov2."
    try:
        return Path(pooch.retrieve(url, sha256, url.rpartition("/")[2], cache_dir() / "downloads"))
    except OSError as error:
        raise UserError(f"Cannot download {url} ({error}). {fix}") from None
    except ValueError:
        raise UserError(f"{url} fails its checksum. {fix}") from None
