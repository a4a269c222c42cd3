"""Row-wise operations on batches. Every example has its own key, so batch size and device count change nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Loop = Callable[[Any, Callable[[Array, Any], Any], Any], Any]  # (count, advance(i, state), the first state) → the last


def all_steps(count: Any, advance: Callable[[Array, Any], Any], state: Any) -> Any:
    return jax.lax.fori_loop(0, count, advance, state)


def per_row(values: ArrayLike, like: Array) -> Array:
    """A scalar or [B] → a shape that broadcasts against `like` [B, ...]."""
    return jnp.reshape(values, (-1,) + (1,) * (like.ndim - 1))


def row_mean(x: Array) -> Array:
    return x.mean(tuple(range(1, x.ndim)))


def row_keys(key: Array, indices: ArrayLike) -> Array:
    """One key for each of `indices` [B]."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def fold_rows(keys: Array, data: ArrayLike) -> Array:
    """Keys [B] for the draw numbered `data`."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, data)


def split_rows(keys: Array, count: int) -> Array:
    """Keys [B] → [count, B]."""
    return jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys)


def normal_rows(keys: Array, shape: tuple[int, ...] = ()) -> Array:
    """Standard normal noise [B, *shape]."""
    return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)


def uniform_rows(keys: Array, shape: tuple[int, ...] = ()) -> Array:
    return jax.vmap(lambda key: jax.random.uniform(key, shape))(keys)


def padded_indices(count: int, size: int) -> np.ndarray:
    """0 … count − 1, then the last again up to `size`, so that a short batch needs no program of its own."""
    return np.minimum(np.arange(size), count - 1)
