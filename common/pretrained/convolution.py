"""The layers that both autoencoders are built from."""

from typing import Any, TypedDict

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.networks.backend.arithmetic import convolve
from common.networks.layers import zeros


class Common(TypedDict):
    """What every layer is given."""

    dtype: DTypeLike
    rngs: nnx.Rngs


def conv(inputs: int, outputs: int, size: int = 3, **options: Any) -> nnx.Conv:
    """Padded as in PyTorch, which "SAME" is not at stride 2. Its weights are always loaded, so never drawn."""
    options.setdefault("padding", size // 2)
    if size == 3 and not options.keys() & {"strides", "feature_group_count"}:
        options["conv_general_dilated"] = lambda x, kernel, *_, **__: convolve(x, kernel, x.dtype).astype(x.dtype)
    return nnx.Conv(inputs, outputs, (size, size), kernel_init=zeros, **options)


def upsample(x: Array) -> Array:
    return jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)
