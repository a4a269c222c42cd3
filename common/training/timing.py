"""Wall-clock times of compiled functions."""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from common.networks.backend.arithmetic import matmul


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def typical_seconds(call: Callable[[], object], budget: float = 2.0) -> float:
    """The median of at least three calls, and of as many as fit in the budget, after one that warms up."""
    seconds(call)
    first = seconds(call)
    more = multihost_utils.broadcast_one_to_all(np.int32(max(2, budget // first)))  # every host must make as many
    return statistics.median([first, *(seconds(call) for _ in range(int(more)))])


def matmul_rate(dtype: DTypeLike) -> float:
    """One device's FLOP/s on a large square product."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), dtype)  # a GPU is faster on constants than on real data
    product = jax.jit(lambda a, b: matmul(a, b, dtype).astype(dtype))
    return 2 * side**3 / typical_seconds(lambda: product(x, x), budget=0.5)
