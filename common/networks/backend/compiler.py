"""What XLA is told about our programs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from common.arrays import Scalar
from common.networks.backend.selection import backend, on_cpu

_GPU_OPTIONS = {
    # Or XLA drops our roundings, and then writes float32 between its kernels.
    "xla_allow_excess_precision": False,
    # Or it joins products that share an operand, and copies activations to do so.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Weights and gradients travel about a block at a time, while other blocks compute.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    **{f"xla_gpu_{name}_combine_threshold_bytes": 2**25 for name in ("all_gather", "all_reduce", "reduce_scatter")},
}
_OPTIONS: dict[str, Mapping[str, str | int]] = {
    "cpu": {"xla_disable_hlo_passes": "cse_barrier_expander"},  # or JAX 0.10 forgets `materialised` before it fuses
    "gpu": _GPU_OPTIONS,
    "cudnn": _GPU_OPTIONS,
    "tpu": {},
}


def jit(function: Callable[..., object], **options: Any) -> jax.stages.Wrapped:
    """`jax.jit` for a hot program."""
    return jax.jit(function, compiler_options=dict(_OPTIONS[backend()]), **options)


def materialised[Tree](arrays: Tree) -> Tree:
    """The same float32 arrays, which a CPU computes once into memory, as it does their cotangents.

    XLA's CPU backend copies any cheap operation into each loop that reads its result. It would redo the residual
    stream's whole sum in every block, and a repeat or a transpose inside a loop keeps that loop from vectorising.
    """
    return jax.lax.optimization_barrier(arrays) if on_cpu() else arrays


def total(vectors: list[Array]) -> Scalar:
    """The sum of all their elements, in a few kernels. XLA would undo the join, and launch one for each."""
    return jax.lax.optimization_barrier(jnp.concatenate(vectors)).sum()


def row_major(x: Array) -> Array:
    """cuDNN writes a kernel's gradient in an order of its own, into which XLA would copy the optimiser's state."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape) if x.ndim > 2 and not on_cpu() else x


def updated_if[Tree](condition: Scalar, update: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`update(state)` or `state`, in place.

    A branch makes a GPU's host wait and copies the state. A selection is free there, but copies it on a CPU.
    """
    if on_cpu():
        return jax.lax.cond(condition, update, lambda unchanged: unchanged, state)
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), update(state), state)
