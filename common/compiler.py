"""Keeps XLA's CPU backend from fusing what it should not. Accelerators are left to their own compilers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def materialised(arrays: T) -> T:
    """The same float32 arrays, computed once into memory, as their cotangents are.

    XLA's CPU backend copies any cheap operation into each loop that reads its result. It would redo the residual
    stream's whole sum in every block, and a repeat or a transpose inside a loop keeps that loop from vectorising.
    """
    return jax.lax.optimization_barrier(arrays) if on_cpu() else arrays


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a hot program. Without this option, JAX 0.10 forgets `materialised` before it fuses."""
    keep_barriers = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return jax.jit(function, compiler_options=keep_barriers if on_cpu() else None, **options)
