"""Which backend the layers are traced for: the local device's, unless `ANYSTEP_BACKEND` or `using` names another."""

import functools
import os
from contextlib import AbstractContextManager

import jax

from common.errors import unknown

BACKENDS = ("cpu", "gpu", "cudnn", "tpu")  # `gpu` is `cudnn` with plain attention, so it runs on any device


# Unlike globals, these are part of the key under which JAX keeps a trace.
_requested, _fine = jax.make_user_context(None), jax.make_user_context(False)


def using(backend: str) -> AbstractContextManager[None]:
    return _requested(backend)


def finely() -> AbstractContextManager[None]:
    """For passes whose outputs are subtracted, as the DDE's are: the layers round less. See `arithmetic`."""
    return _fine(True)


def is_fine() -> bool:
    return _fine.value


def backend() -> str:
    name = _requested.value or os.environ.get("ANYSTEP_BACKEND") or _local()
    if name not in BACKENDS:
        raise unknown("ANYSTEP_BACKEND", name, BACKENDS)
    return name


def on_cpu() -> bool:
    return backend() == "cpu"


@functools.cache
def _local() -> str:
    device = jax.local_devices()[0]
    if device.platform in ("cpu", "tpu"):
        return device.platform
    # cuDNN's attention needs an A100 or later.
    return "cudnn" if "cuda" in device.client.platform_version and float(device.compute_capability) >= 8 else "gpu"
