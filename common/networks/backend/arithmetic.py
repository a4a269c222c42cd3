"""Where each backend rounds. `dtype` is a run's precision; in float32 nothing is rounded anywhere.

In bfloat16, sums and elementwise work are still float32, and these are rounded:

                          CPU         Accelerator    GPU, finely    TPU, finely
    a product's operands  bfloat16    bfloat16       float16        float32
    its result                        bfloat16       float16
    attention                         bfloat16       float16
    per-image products                bfloat16
    a UNet's feature maps             bfloat16
    a DiT's residual stream           float16, on GPUs

The DDE divides rounding errors by 2ε, so its passes run `finely`. Float16 has three more bits at the same speed, and
its range is enough where no gradient is taken.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from common.networks.backend import cpu_matmul, winograd
from common.networks.backend.compiler import materialised
from common.networks.backend.selection import backend, is_fine, on_cpu

STREAM_UNIT = 16  # so that float16 reaches a million
WIDE = 128  # channels


def operand_dtype(dtype: DTypeLike) -> DTypeLike:
    """What products read, but for a CPU's `matmul`: it has a fast bfloat16 kernel for nothing else."""
    if on_cpu() or dtype == jnp.float32 or (is_fine() and backend() == "tpu"):
        return jnp.float32
    return jnp.float16 if is_fine() else dtype


def delicate_dtype(dtype: DTypeLike) -> DTypeLike:
    """For the residual stream and for products of one vector an image, whose errors no sum averages away."""
    return jnp.float32 if on_cpu() or is_fine() else dtype


def rounded(x: Array, dtype: DTypeLike) -> Array:
    return _saturated(x, dtype).astype(dtype)


def widened(x: Array) -> Array:
    return _saturated(x.astype(jnp.float32), x.dtype)


def _saturated(x: Array, dtype: DTypeLike) -> Array:
    """An outlier past float16's range stays at its end, since one infinity would lose the whole step."""
    limit = float(jnp.finfo(jnp.float16).max)
    return x.astype(jnp.float32).clip(-limit, limit) if dtype == jnp.float16 else x


def operand(x: Array, dtype: DTypeLike) -> Array:
    """Rounds x once for several products, whose gradients are then summed by the products themselves."""
    return x if on_cpu() else rounded(x, operand_dtype(dtype))


def stream(x: Array, dtype: DTypeLike) -> Array:
    """x as a residual stream keeps it between layers."""
    if delicate_dtype(dtype) == jnp.float32 or backend() == "tpu":  # which has no float16
        return materialised(x)
    return _narrowed(x)


@jax.custom_jvp
def _narrowed(x: Array) -> Array:
    """In bfloat16, the stream would cause half of the JVP's error. Its derivatives do need that type's range."""
    return widened(rounded(x / STREAM_UNIT, jnp.float16)) * STREAM_UNIT


_narrowed.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16).astype(jnp.float32))


def feature_map(x: Array, dtype: DTypeLike) -> Array:
    """x as a UNet keeps it between layers. Each has many readers, for which XLA would write a `stream` in float32."""
    return materialised(widened(rounded(x, delicate_dtype(dtype))))


def matmul(x: Array, w: Array, dtype: DTypeLike) -> Array:
    """x [..., K] @ w [K, N] → float32."""
    rows = x.reshape(-1, x.shape[-1])
    if on_cpu():
        rows = rows.astype(jnp.float32)
        product = rows @ w if dtype == jnp.float32 else cpu_matmul.PRODUCT.bind(rows, w, flipped=False)
    else:
        product = _product(jnp.matmul, rows, w, dtype)
    return product.reshape(*x.shape[:-1], -1)


def batched_matmul(x: Array, y: Array, dtype: DTypeLike) -> Array:
    """x [B, M, K] @ y [B, K, N] → float32."""
    return _product(jnp.matmul, x, y, dtype)


def convolve(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """x [B, H, W, C] with kernel [3, 3, C, K], keeping the size → float32."""
    if on_cpu() and winograd.pays(x, kernel):
        return winograd.convolve(x.astype(jnp.float32), kernel.astype(jnp.float32))
    if on_cpu() and min(kernel.shape[2:]) >= WIDE and x.size // x.shape[-1] < winograd.FEWEST_PIXELS:
        return _as_one_product(x.astype(jnp.float32), kernel.astype(jnp.float32))
    return _direct(x, kernel, dtype)


def convolve_halving(x: Array, kernel: Array, dtype: DTypeLike, padding: int) -> Array:
    """With a stride of 2, and `padding` zeros, 0 or 1, above and to the left."""
    return _direct(x, kernel, dtype, 2, (padding, 1 - padding))


def convolve_doubled(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """`convolve(doubled(x), ...)`."""
    if on_cpu() and winograd.pays(x, kernel, 2):
        return winograd.convolve(x.astype(jnp.float32), kernel.astype(jnp.float32), 2)
    return convolve(doubled(x), kernel, dtype)


def doubled(x: Array) -> Array:
    return x.repeat(2, 1).repeat(2, 2)


def _direct(x: Array, kernel: Array, dtype: DTypeLike, stride: int = 1, padding: tuple[int, int] = (1, 1)) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    window: dict = {"window_strides": (stride, stride), "padding": (padding, padding), "dimension_numbers": layout}
    return _product(functools.partial(jax.lax.conv_general_dilated, **window), x, kernel, dtype)


def _as_one_product(x: Array, kernel: Array) -> Array:
    """On a few pixels, a CPU's own convolution spends most of its time rearranging the kernel."""
    height, width = x.shape[1:3]
    x = materialised(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    windows = jnp.concatenate([x[:, i : i + height, j : j + width] for i in range(3) for j in range(3)], -1)
    return materialised(matmul(materialised(windows), kernel.reshape(-1, kernel.shape[-1]), jnp.float32))


def _product(multiply: Callable[..., Array], x: Array, w: Array, dtype: DTypeLike) -> Array:
    read = operand_dtype(dtype)
    # By default an accelerator rounds float32 operands. `high` is three bfloat16 passes on a TPU.
    precision = "highest" if dtype == jnp.float32 else "high" if read == jnp.float32 else None
    return widened(multiply(rounded(x, read), w.astype(read), precision=precision))


def add_bias(y: Array, bias: ArrayLike) -> Array:
    """y [B, ..., N] + bias. Its gradient is summed over each image first, in one kernel with the norms' sums."""
    if on_cpu() or math.prod(y.shape[1:-1]) == 1:
        return y + bias
    return y + _with_gradient_apart(jnp.broadcast_to(bias, (len(y), *[1] * (y.ndim - 2), y.shape[-1])))


@jax.custom_jvp
def _with_gradient_apart(x: Array) -> Array:
    return x


_with_gradient_apart.defjvps(lambda tangent, *_: jax.lax.optimization_barrier(tangent))


def swap_pairs(x: Array) -> Array:
    """Exchanges channels 0 and 1, 2 and 3, and so on. On a CPU, only rolls and masks vectorise."""
    if on_cpu():
        return jnp.where(np.arange(x.shape[-1]) % 2 == 0, jnp.roll(x, -1, -1), jnp.roll(x, 1, -1))
    return jnp.flip(x.reshape(*x.shape[:-1], -1, 2), -1).reshape(x.shape)
