"""Time weights (Table 12): w(t, r) = k(τ(t) − τ(r)), for t and r in unit time.

The kernel k is the choice's name, and τ is its `warp`. With k(gap) = 1 / (σ_data + gap) and τ(t) = t:

>>> WEIGHTINGS["reciprocal"](warp="t")(jnp.array([0.5, 1.0]), jnp.array([0.5, 0.0])).tolist()
[1.0, 0.5]
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from common.arrays import PerRow
from common.choices import Table
from common.errors import unknown

Weighting = Callable[[PerRow, PerRow], PerRow]

WARPS: dict[str, Callable[[Array], Array]] = {
    "t": lambda t: t,
    "odds": lambda t: t / jnp.maximum(1 - t, 1e-6),
    "tan": jnp.tan,
}

KERNELS: dict[str, Callable[[Array, float], Array]] = {
    "reciprocal": lambda gap, sigma: 1 / (sigma + gap),
    "soft_min_snr": lambda gap, sigma: 1 / (sigma**2 + gap**2),
    "sqrt": lambda gap, sigma: (sigma + gap) ** -0.5,
    "square": lambda gap, sigma: (sigma + gap) ** -2,
    "uniform": lambda gap, sigma: jnp.ones_like(gap),
}


def _weighting(kernel: Callable[[Array, float], Array], warp: str = "tan", sigma_data: float = 1.0) -> Weighting:
    if warp not in WARPS:
        raise unknown("warp", warp, WARPS)
    return lambda t, r: kernel(WARPS[warp](t) - WARPS[warp](r), sigma_data)


WEIGHTINGS = Table[Weighting]({name: partial(_weighting, kernel) for name, kernel in KERNELS.items()})
