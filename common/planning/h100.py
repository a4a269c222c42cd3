"""Compile-only H100s. They need JAX's CUDA plugin and `ptxas`, but no driver and no GPU."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from common.devices import topology
from common.errors import require
from common.networks.backend.selection import using

MEMORY_BYTES = 84_942_979_072
GPUS_IN_A_HOST, MOST_GPUS = 8, 4096
CUDNN_VERSION = 9, 10

# An H100 SXM, with the figures of openxla/xla's own description.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'),
    "dnn_version": '"{}.{}.0"'.format(*CUDNN_VERSION),
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_TARGET = f"""
    gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _DEVICE.items())} }}
    dnn_version_info {{ major: {CUDNN_VERSION[0]} minor: {CUDNN_VERSION[1]} }}
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""


def usable_bytes() -> int:
    """JAX takes only a share of a GPU's memory."""
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75
    return int(float(share) * MEMORY_BYTES)


@contextlib.contextmanager
def imagined(count: int) -> Iterator[None]:
    """Meshes are made of `count` H100s, and the layers are traced as for them."""
    hosts, in_each = -(-count // GPUS_IN_A_HOST), min(count, GPUS_IN_A_HOST)
    message = f"--gpus takes 1 to {GPUS_IN_A_HOST}, or whole hosts of {GPUS_IN_A_HOST} up to {MOST_GPUS}, not {count}."
    require(0 < count == hosts * in_each <= MOST_GPUS, message)
    installed = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    require(installed, "plan needs XLA's compiler for GPUs: pip install '.[plan]', on Linux.")
    jax.devices()  # loads the plugin
    devices = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=f"{hosts}x1x{in_each}")
    # JAX would ask a local GPU whether it can run cuDNN's attention.
    answers: dict[str, Any] = {
        "check_cudnn_version": lambda: CUDNN_VERSION[0] * 10_000 + CUDNN_VERSION[1] * 100,
        "check_compute_capability": lambda least: float(least) <= 9,
        "is_cuda_compute_capability_equal": lambda capability: float(capability) == 9,
    }
    # XLA would ask one to build that kernel. Under another name it is an opaque call with the same operands.
    name_of = cudnn.get_custom_call_name
    answers["get_custom_call_name"] = lambda *args, **kwargs: name_of(*args, **kwargs).replace("__", "planned__", 1)
    with mock.patch.multiple(cudnn, **answers), using("cudnn"), topology.made_of(devices.devices):
        yield


def compiled(jitted: jax.stages.Wrapped, *shapes: object) -> jax.stages.Compiled:
    # Triton's products need a device to choose their tiles on, so cuBLAS takes them all.
    return jitted.lower(*shapes).compile({"xla_gpu_enable_triton_gemm": False, "xla_gpu_mock_custom_calls": True})
