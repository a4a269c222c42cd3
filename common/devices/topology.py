"""Which device goes where in the (data, fsdp) mesh."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import jax
import numpy as np
from jax.experimental import mesh_utils

from common.errors import require

_given: ContextVar[Sequence[jax.Device]] = ContextVar("devices", default=())


@contextlib.contextmanager
def made_of(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Meshes are made of these devices, in place of JAX's own. They need not exist."""
    token = _given.set(devices)
    try:
        yield
    finally:
        _given.reset(token)


def arranged(fsdp: int) -> np.ndarray:
    """All devices as [data, fsdp]. Weights travel along the second axis, so it gets the fastest links."""
    devices = sorted(_given.get() or jax.devices(), key=lambda device: device.process_index)
    message = f"fsdp={fsdp} does not divide the {len(devices)} devices. Change --config.parallel."
    require(fsdp > 0 and len(devices) % fsdp == 0, message)
    # A slice is a TPU torus, or the GPUs that NVLink joins.
    slices = [getattr(device, "slice_index", 0) for device in devices]
    count, sizes = len(set(slices)), set(map(slices.count, set(slices)))
    if count == 1 or len(sizes) > 1:
        return mesh_utils.create_device_mesh((len(devices) // fsdp, fsdp), devices, allow_split_physical_axes=True)
    (size,) = sizes
    within = math.gcd(fsdp, size)
    shapes = (size // within, within), (count * within // fsdp, fsdp // within)
    return mesh_utils.create_hybrid_device_mesh(*shapes, devices, allow_split_physical_axes=True)
