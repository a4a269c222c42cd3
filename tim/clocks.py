"""A transport's times: their range, how training draws them, and how grids are spaced."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from common.arrays import Keys, PerRow, fold_rows, uniform_rows
from tim.interpolation import line_through, share_of


@dataclasses.dataclass(frozen=True)
class Clock:
    """A range of time, mapped to the unit time in which grids, weights, intervals and the DDE's ε are given."""

    low: float
    high: float
    draw: Callable[[Keys], PerRow]  # training times
    c_noise: Callable[[Array], Array] = lambda t: t  # the time that the network sees
    warp: Callable[[Array | float], Array] = jnp.asarray  # unit time is linear in warp(t)
    unwarp: Callable[[Array], Array] = jnp.asarray
    shift: float = 1.0  # Eq. 48
    ticks: int = 0  # the steps of a discrete schedule
    part_of: "Clock | None" = None  # see `through`

    @property
    def whole(self) -> "Clock":
        """The transport's own."""
        return dataclasses.replace(self.part_of, shift=self.shift) if self.part_of else self

    def unit(self, t: Array) -> Array:
        """u = (w(t) − w(low)) / (w(high) − w(low)), where w is `warp`."""
        return (self.warp(t) - self.warp(self.low)) / (self.warp(self.high) - self.warp(self.low))

    def time(self, unit: Array) -> Array:
        """The inverse of `unit`, clipped to [low, high]."""
        t = self.unwarp((1 - unit) * self.warp(self.low) + unit * self.warp(self.high))
        return jnp.where(unit <= 0, self.low, jnp.where(unit >= 1, self.high, t))

    def shifted_time(self, unit: Array) -> Array:
        """The time at s u / (1 + (s − 1) u), where s is `shift`. Above 1, it moves times towards the noise."""
        return self.time(self.shift * unit / (1 + (self.shift - 1) * unit))

    def sample(self, keys: Keys) -> PerRow:
        """Training times, shifted and inside the range."""
        return self.shifted_time(self.unit(self.draw(keys)).clip(0, 1))

    def through(self, times: np.ndarray) -> "Clock":
        """A part of this clock that begins where it does, and on which `times` are evenly spaced."""

        def draw(keys: Keys) -> PerRow:
            """Times past the end are spread over the rest."""
            t = self.draw(keys)
            return jnp.where(t > times[-1], line_through(times, uniform_rows(fold_rows(keys, 1))), t)

        warp, unwarp = partial(share_of, times), partial(line_through, times)
        return dataclasses.replace(self, high=float(times[-1]), draw=draw, warp=warp, unwarp=unwarp, part_of=self)
