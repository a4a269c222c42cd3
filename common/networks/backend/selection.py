"""Which backend the layers are traced for: the local device's, unless `ANYSTEP_BACKEND` or `using` names another."""

import functools
import os
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from common.errors import unknown

BACKENDS = ("cpu", "gpu", "cudnn", "tpu")  # `gpu` is `cudnn` with plain attention, so it runs on any device


class _Request(NamedTuple):
    backend: str | None = None
    finely: bool = False


# Unlike a global, it is part of the key under which JAX keeps a trace.
_request = jax.make_user_context(_Request())


def using(backend: str) -> AbstractContextManager[None]:
    return _request(_request.value._replace(backend=backend))


def finely() -> AbstractContextManager[None]:
    """For passes whose outputs are subtracted, as the DDE's are: the layers round less. See `arithmetic`."""
    return _request(_request.value._replace(finely=True))


def is_fine() -> bool:
    return _request.value.finely


def backend() -> str:
    name = _request.value.backend or os.environ.get("ANYSTEP_BACKEND") or _local()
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
