"""Row-wise operations on batches. Every example has its own key, so batch size and device count change nothing."""

from collections.abc import Callable
from typing import Annotated, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# Arrays by their shapes. B counts the examples of a batch, which are its rows.
Images = Annotated[Array, "float32 [B, H, W, C]"]  # pixels in [−1, 1], latents, or noise of that shape
PerRow = Annotated[Array, "[B]"]  # times, weights, losses
Keys = Annotated[Array, "key [B]"]
Scalar = Annotated[Array, "[]"]

Params = dict[str, Array]  # "blocks.0.mlp.out.kernel" → array
Shapes = dict[str, jax.ShapeDtypeStruct]
Normal = Callable[[Keys, tuple[int, ...]], Array]  # draws noise as `normal_rows` does
Matrices = dict[str, tuple[int, int]]  # a parameter → (inputs, outputs); stacked layers hold several such


class Loop(Protocol):
    """Runs a sampler's steps: (count, advance(i, state), the first state) → the last."""

    def __call__[Tree](self, count: Array | int, advance: Callable[[Array, Tree], Tree], state: Tree, /) -> Tree: ...


def all_steps[Tree](count: Array | int, advance: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    return jax.lax.fori_loop(0, count, advance, state)


def per_row(values: ArrayLike, like: Array) -> Array:
    """A scalar or [B] → a shape that broadcasts against `like` [B, ...]."""
    return jnp.reshape(values, (-1,) + (1,) * (like.ndim - 1))


def row_mean(x: Array) -> PerRow:
    return x.mean(tuple(range(1, x.ndim)))


def row_keys(key: Array, indices: ArrayLike) -> Keys:
    """One key for each of `indices` [B]."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def fold_rows(keys: Keys, data: ArrayLike) -> Keys:
    """Keys [B] for the draw numbered `data`."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, data)


def split_rows(keys: Keys, count: int) -> Array:
    """Keys [B] → [count, B]."""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def normal_rows(keys: Keys, shape: tuple[int, ...] = ()) -> Array:
    """Standard normal noise [B, *shape]."""
    return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)


def normal_at(corners: Array, keys: Keys, shape: tuple[int, ...]) -> Images:
    """Windows of `shape` [H, W, C], from `corners` [B, 2], on an endless plane of standard normal noise for each key.

    >>> keys = jax.random.split(jax.random.key(0), 1)
    >>> large, small = normal_at(jnp.array([[0, 0]]), keys, (4, 4, 3)), normal_at(jnp.array([[1, 2]]), keys, (3, 2, 3))
    >>> bool((large[:, 1:, 2:] == small).all())
    True
    """

    def window(corner: Array, key: Array) -> Array:
        lines = row_keys(key, corner[0] + jnp.arange(shape[0]))
        pixels = jax.vmap(row_keys, (0, None))(lines, corner[1] + jnp.arange(shape[1]))
        return normal_rows(pixels.ravel(), shape[2:]).reshape(shape)

    return jax.vmap(window)(corners, keys)


def uniform_rows(keys: Keys, shape: tuple[int, ...] = ()) -> Array:
    return jax.vmap(lambda key: jax.random.uniform(key, shape))(keys)


def padded_indices(count: int, size: int) -> np.ndarray:
    """0 … count − 1, then the last again up to `size`, so that a short batch needs no program of its own."""
    return np.minimum(np.arange(size), count - 1)
