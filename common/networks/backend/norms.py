"""Normalisation, in float32.

Values that were rounded anyway give both moments in one pass over memory. Float32 takes two, since E[x²] − E[x]²
loses its last digits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from common.networks.backend.arithmetic import operand, operand_dtype, widened
from common.networks.backend.compiler import materialised

LONG_ROW = 256  # longer than any attention head


def standardise(x: Array, dtype: DTypeLike = jnp.float32, epsilon: float = 1e-6) -> Array:
    """Layer normalisation with no parameters."""
    if operand_dtype(dtype) == jnp.float32:
        return _in_two_passes(x, epsilon)
    return (_long_rows if x.shape[-1] >= LONG_ROW else _in_one_pass)(x, epsilon)


def _in_two_passes(x: Array, epsilon: float) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)


def _in_one_pass(x: Array, epsilon: float) -> Array:
    mean, square = x.mean(-1, keepdims=True), (x * x).mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + epsilon)


# XLA makes one kernel of the two passes, with the row in registers, but only where nothing else needs the moments.
_long_rows = jax.custom_jvp(_in_two_passes, nondiff_argnums=(1,))
_long_rows.defjvp(lambda epsilon, x, dx: jax.jvp(functools.partial(_in_one_pass, epsilon=epsilon), x, dx))


def group_norm(
    x: Array, bias: ArrayLike, scale: ArrayLike, shift: ArrayLike, groups: int, dtype: DTypeLike, epsilon: float
) -> Array:
    """Each group of the channels of x [B, H, W, C] + bias [C] or [B, C] gets the spread `scale` and mean `shift`."""

    def over_groups(*means: Array) -> Array:
        """From means over pixels [B, C], so that the large arrays keep their layout."""
        grouped = jnp.stack(means).reshape(len(means), len(x), groups, -1).mean(-1)
        return jnp.repeat(grouped, x.shape[-1] // groups, -1)[:, :, None, None]

    x = x.astype(jnp.float32)
    mean, spread_bias = x.mean((1, 2)), jnp.expand_dims(bias, (1, 2)) if jnp.ndim(bias) == 2 else bias
    if operand_dtype(dtype) == jnp.float32:
        centred = x - materialised(over_groups(mean + bias)[0] - spread_bias)
        gain = jax.lax.rsqrt(over_groups((centred * centred).mean((1, 2)))[0] + epsilon) * scale
        return centred * materialised(gain) + materialised(shift)
    centre, square = over_groups(mean + bias, (x * x).mean((1, 2)) + bias * (2 * mean + bias))
    gain = jax.lax.rsqrt(jnp.maximum(square - centre * centre, 0) + epsilon) * scale
    # Only these two meet the pixels, so their gradients are the only sums that the backward pass takes over them.
    gain, offset = jax.lax.optimization_barrier((gain, shift + (spread_bias - centre) * gain))
    return widened(operand(x * gain + offset, dtype))  # or its cotangent would be written in float32
