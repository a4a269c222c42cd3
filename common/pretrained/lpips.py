"""LPIPS 0.1 on VGG-16 (Zhang et al., arXiv 1801.03924): how different two images look."""

import io
import itertools
import zipfile
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Params, PerRow
from common.errors import UserError
from common.networks.backend.arithmetic import convolve
from common.pretrained import hub, packages

VGG = "timm/vgg16.tv_in1k"
WHEEL = (
    "https://files.pythonhosted.org/packages/9b/13/1df50c7925d9d2746702719f40e864f51ed66f307b20ad32392f1ad2bb87/"
    "lpips-0.1.4-py3-none-any.whl"
)
WHEEL_SHA256 = "fd537af5828b69d2e6ffc0a397bd506dbc28ca183543617690844c08e102ec5e"

STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # convolutions, as torchvision numbers them
WIDTHS = (64, 128, 256, 512, 512)
STRIDE = 16  # of the last stage, and so the least side of an image
REACH = 96  # how far beyond its own pixels a feature sees, in whole strides
MEAN, STD = np.float32([-0.030, -0.088, -0.188]), np.float32([0.458, 0.448, 0.450])  # ImageNet's, in [−1, 1]


def load() -> Params:
    """VGG-16 comes from the Hugging Face Hub, and the weights of its channels from the authors' wheel."""
    params = _heads()  # first, as it is the small download
    path = hub.fetch(VGG, "model.safetensors")
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:  # most of it is the classifier's
            for layer in itertools.chain(*STAGES):
                params[f"conv.{layer}.kernel"] = file.get_tensor(f"features.{layer}.weight").transpose(2, 3, 1, 0)
                params[f"conv.{layer}.bias"] = file.get_tensor(f"features.{layer}.bias")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not the whole of VGG-16 ({error}). Delete it, to download it again.") from None
    return params


def _heads() -> dict:
    """The checksum fixes the file's layout, so neither PyTorch nor pickle is needed to read it."""
    with zipfile.ZipFile(packages.wheel(WHEEL, WHEEL_SHA256)) as wheel:
        file = io.BytesIO(wheel.read("lpips/weights/v0.1/vgg.pth"))
    file.seek(-sum(8 + 4 * width for width in WIDTHS), io.SEEK_END)
    heads = {}
    for stage in 4, 3, 1, 0, 2:  # it ends with these, each after its length
        heads[f"head.{stage}"] = np.frombuffer(file.read(4 * int.from_bytes(file.read(8), "little")), "<f4")
    return heads


def distance(params: Params, a: Images, b: Images, stages: int = len(STAGES), dtype: DTypeLike = jnp.float32) -> PerRow:
    """Between grey or RGB images in [−1, 1], of 16 px or more. Fewer `stages` make a cheaper loss, but not LPIPS."""
    pairs = zip(features(params, a, dtype=dtype), features(params, b, dtype=dtype), strict=True)
    maps = [difference(params, stage, *pair) for stage, pair in enumerate(itertools.islice(pairs, stages))]
    return jnp.stack([each.mean((1, 2)) for each in maps]).sum(0)


def difference(params: Params, stage: int, a: Array, b: Array) -> Array:
    """Between two images' features of one stage, at each place: [B, H, W]."""
    return (jnp.square(a - b) * params[f"head.{stage}"]).sum(-1)


def features(params: Params, x: Images, size: Array | None = None, dtype: DTypeLike = jnp.float32) -> Iterator[Array]:
    """Each stage's, of unit length. With `size`, the image is only that much of `x`'s top left corner."""
    x = (x - MEAN) / STD
    for stage, layers in enumerate(STAGES):
        if stage:
            height, width = x.shape[1] // 2, x.shape[2] // 2
            x = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1).max((2, 4))
        for layer in layers:
            if size is not None:  # zeros, as the convolution would pad the image alone
                rows, columns = jnp.indices((*x.shape[1:3], 1), sparse=True)[:2]
                x = jnp.where((rows < size[0] >> stage) & (columns < size[1] >> stage), x, 0)
            x = jax.nn.relu(convolve(x, params[f"conv.{layer}.kernel"], dtype) + params[f"conv.{layer}.bias"])
        # Inside the root, the small number also keeps the gradient finite where every channel is off.
        yield x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-20)
