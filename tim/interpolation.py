"""Values between those that are known: of a discrete schedule, a clock's table, or a path's points."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def cubic(start: Array, end: Array, start_slope: Array, end_slope: Array, share: ArrayLike) -> Array:
    """Hermite's cubic on [0, 1].

    >>> cubic(0.0, 1.0, 0.0, 3.0, 0.5)  # x³
    0.125
    """
    rise = end - start
    bend = (1 - share) * (start_slope - rise) - share * (end_slope - rise)
    return start + share * (rise + (1 - share) * bend)


def line_through(values: np.ndarray, share: Array) -> Array:
    """The broken line through `values`, which are evenly spaced over [0, 1]."""
    before, rest = _place(values, share)
    return jnp.asarray(values)[before] + jnp.asarray(np.diff(values))[before] * rest


def share_of(values: np.ndarray, value: ArrayLike) -> Array:
    """The inverse of `line_through`, for rising values."""
    return ((jnp.asarray(value)[..., None] - values[:-1]) / np.diff(values)).clip(0, 1).mean(-1)


def curve_through(values: np.ndarray, share: Array) -> Array:
    """The same with a continuous slope."""
    before, rest = _place(values, share)
    points, slopes = jnp.asarray(values), jnp.asarray(np.gradient(values))
    return cubic(points[before], points[before + 1], slopes[before], slopes[before + 1], rest)


def _place(values: np.ndarray, share: Array) -> tuple[Array, Array]:
    place = share * (len(values) - 1)
    before = jnp.floor(place).astype(int).clip(0, len(values) - 2)
    return before, place - before
