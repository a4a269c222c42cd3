"""Where arrays live: a (data, fsdp) mesh, with the step under `jit` or under `pmap`."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from common import compiler
from common.errors import require

AXES = ("data", "fsdp")
OUT_OF_MEMORY = (
    "Raise --config.accumulate, set --config.remat=True, shard with --config.parallel='mesh(fsdp=N)', "
    "or choose a smaller --config.network."
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows are split over every device. Weights, optimiser state and EMA are split over the fsdp axis."""

    mesh: Mesh

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def by_row(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(AXES))

    def shardings(self, tree: Any) -> Any:
        """Each array is split along its longest axis that fsdp divides."""

        def sharding(array: Any) -> NamedSharding:
            shards = self.mesh.shape["fsdp"]
            sides = [side * (side % shards == 0) for side in array.shape]
            if shards == 1 or not any(sides):
                return self.replicated
            return NamedSharding(self.mesh, P(*[None] * int(np.argmax(sides)), "fsdp"))

        return jax.tree.map(sharding, tree)

    def put_batch(self, local_rows: Any) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.by_row, x), local_rows)

    def compile(self, step: Callable[..., Any], state: Any) -> Any:
        """`step` is (state, frozen, batch) → (state, metrics)."""
        return compiler.jit(step, donate_argnums=0, out_shardings=(self.shardings(state), self.replicated))

    def enter(self, tree: Any) -> Any:
        """Arrays on the mesh → what the compiled step takes."""
        return tree

    def leave(self, tree: Any) -> Any:
        return tree

    # The rest is called inside the step.

    def row_indices(self, count: int) -> jax.Array:
        return jax.lax.with_sharding_constraint(jnp.arange(count), self.by_row)

    def whole(self, params: Any) -> Any:
        """Gathers weights for use. Left alone, XLA may move the activations instead."""
        return jax.lax.with_sharding_constraint(params, self.replicated)

    def mean_over_devices(self, tree: Any) -> Any:
        return tree  # under jit, a mean over rows already spans them


class PmapLayout(Layout):
    """Every device runs the step on its own rows and a whole copy of the state."""

    def put_batch(self, local_rows: Any) -> Any:
        by_device = NamedSharding(self._local_mesh, P("devices"))
        count = jax.local_device_count()
        return jax.tree.map(lambda x: jax.device_put(x.reshape(count, -1, *x.shape[1:]), by_device), local_rows)

    def compile(self, step: Callable[..., Any], state: Any) -> Any:
        return jax.pmap(step, "devices", in_axes=(None, None, 0), out_axes=None, donate_argnums=0)

    def enter(self, tree: Any) -> Any:
        return _rewrapped(tree, NamedSharding(self._local_mesh, P()))

    def leave(self, tree: Any) -> Any:
        return _rewrapped(tree, self.replicated)

    def row_indices(self, count: int) -> jax.Array:
        return jax.lax.axis_index("devices") * count + jnp.arange(count)

    def whole(self, params: Any) -> Any:
        return params

    def mean_over_devices(self, tree: Any) -> Any:
        return jax.lax.pmean(tree, "devices")

    @functools.cached_property
    def _local_mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()), ("devices",))


def _rewrapped(tree: Any, sharding: NamedSharding) -> Any:
    """The same replicas, seen as this process's arrays or as all processes'."""

    def rewrap(x: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(x.shape, sharding, [s.data for s in x.addressable_shards])

    return jax.tree.map(rewrap, tree)


def _mesh(fsdp: int) -> Mesh:
    count = jax.device_count()
    message = f"fsdp={fsdp} does not divide the {count} devices. Change --config.parallel."
    require(fsdp > 0 and count % fsdp == 0, message)
    # In process order, so that each host's rows are one slice of the batch.
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(devices).reshape(-1, fsdp), AXES, axis_types=(AxisType.Auto,) * 2)


def mesh(fsdp: int = 1) -> Layout:
    return Layout(_mesh(fsdp))


LAYOUTS: dict[str, Callable[..., Layout]] = {"mesh": mesh, "pmap": lambda: PmapLayout(_mesh(1))}


def put(tree: Any, sharding: Any) -> Any:
    """Arrays that every host has whole → the mesh. `sharding` is one for all, or a tree."""

    def place(sharding: NamedSharding, part: Any) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), part)

    return jax.tree.map(place, sharding, tree)


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def bytes_per_device(tree: Any, shardings: Any) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(int(np.prod(sharding.shard_shape(x.shape))) * x.dtype.itemsize for x, sharding in pairs)


def require_fits(size: int, what: str) -> None:
    """On a CPU, running out of memory kills the process with no message, so ask first."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", host)
    require(size <= limit, f"{what} needs {size / 2**30:.1f} GiB on a device of {limit / 2**30:.1f}. {OUT_OF_MEMORY}")
