"""The parts in which the first DiT (arXiv 2212.09748), and so SiT and REPA, differ from TiM's."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from common.networks.layers import Linear, operand, sinusoids, zeros


class Modulation(Linear):
    """adaLN-Zero's: a SiLU and one matrix."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        super().__init__(inputs, outputs, rngs=rngs, dtype=dtype, init=zeros, per_image=True)

    def __call__(self, x: Array, offset: ArrayLike = 0.0) -> Array:
        return super().__call__(jax.nn.silu(x), offset)


class GeluMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        self.value, self.out = linear(width, hidden), linear(hidden, width)

    def __call__(self, x: Array) -> Array:
        return self.out(jax.nn.gelu(self.value(operand(x, self.value.kernel_dtype)), approximate=True))


class Places(nnx.Module):
    """A fixed vector for each token of a square grid. It is stretched over other grids, by their longer side."""

    def __init__(self, side: int, width: int):
        rows, columns = jnp.divmod(jnp.arange(side**2), side)
        waves = jnp.concatenate([sinusoids(columns, width // 2), sinusoids(rows, width // 2)], -1)
        self.table = nnx.Variable(waves.reshape(side, side, width))

    def __call__(self, rows: int, columns: int) -> Array:
        """[tokens, width]"""
        table, side = self.table[...], max(rows, columns)
        if side != len(table):
            table = jax.image.resize(table, (side, side, table.shape[-1]), "cubic")
        top, left = (side - rows) // 2, (side - columns) // 2
        return table[top : top + rows, left : left + columns].reshape(rows * columns, -1)
