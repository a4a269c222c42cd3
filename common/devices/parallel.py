"""Where arrays live: a (data, fsdp) mesh, with the step under `jit` or under `pmap`."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from common.arrays import Params, PerRow, Scalar
from common.choices import Table
from common.devices import topology
from common.errors import UserError
from common.networks.backend import compiler

Specs = P | tuple["Specs", ...] | dict[str, P]  # how each argument or result is split

AXES = ("data", "fsdp")
ON_A_CPU = (
    "With tim_folder or bridge_folder, this setting suits two cores, in a new workdir: "
    "--config.network='dit_tiny(heads=2, patch=4, positions=True)' --config.data.image_size=32 "
    "--config.batch_size=32 --config.learning_rate=3e-3 --config.steps=10000"
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows are split over every device. Weights, optimiser state and EMA are split over the fsdp axis."""

    mesh: Mesh
    axes: ClassVar[tuple[str, ...]] = AXES

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def by_row(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(AXES))

    def specs(self, tree: object) -> Any:
        """Each array is split along its longest axis that fsdp divides. The result has the structure of `tree`."""

        def spec(array: jax.Array | jax.ShapeDtypeStruct) -> P:
            shards = self.mesh.shape["fsdp"]
            sides = [side * (side % shards == 0) for side in array.shape]
            return P(*[None] * int(np.argmax(sides)), "fsdp") if shards > 1 and any(sides) else P()

        return jax.tree.map(spec, tree)

    def shardings(self, tree: object) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))

    def put_batch(self, local_rows: object) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.by_row, x), local_rows)

    def compile(self, step: Callable[..., object], state: object) -> jax.stages.Wrapped:
        """`step` is (state, frozen, batch) → (state, metrics)."""
        return compiler.jit(step, donate_argnums=0, out_shardings=(self.shardings(state), self.replicated))

    def enter[Tree](self, tree: Tree) -> Tree:
        """Arrays on the mesh → what the compiled step takes."""
        return tree

    def leave[Tree](self, tree: Tree) -> Tree:
        return tree

    def on_each_device[Tree](
        self, function: Callable[..., Tree], in_specs: Specs, out_specs: Specs
    ) -> Callable[..., Tree]:
        """`function` sees one device's part of each array, and nothing travels but what it sends."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    # The rest is called on each device.

    def row_indices(self, count: int) -> PerRow:
        """Where this device's `count` rows are in the batch, of which each host reads one slice."""
        ranks = np.argsort(np.argsort([device.process_index for device in self.mesh.devices.flat], kind="stable"))
        return jnp.asarray(ranks)[jax.lax.axis_index(self.axes)] * count + jnp.arange(count)

    def gathered(self, shards: Params, specs: dict[str, P]) -> Params:
        def gather(x: jax.Array, spec: P) -> jax.Array:
            return jax.lax.all_gather(x, "fsdp", axis=len(spec) - 1, tiled=True) if spec else x

        return jax.tree.map(gather, shards, specs)

    def mean[Tree](self, tree: Tree, specs: Specs) -> Tree:
        """Over the devices, in float32. Arrays travel in their own type, and each device gets only its shard."""

        def mean(x: jax.Array, spec: P) -> jax.Array:
            x = compiler.row_major(x)
            if spec:
                x = jax.lax.psum_scatter(x, "fsdp", scatter_dimension=len(spec) - 1, tiled=True)
            return jax.lax.psum(x, "data" if spec else self.axes).astype(jnp.float32) / self.mesh.size

        return jax.tree.map(mean, tree, specs)

    def norm(self, shards: Params, specs: dict[str, P]) -> Scalar:
        """Of all the arrays together."""
        parts = []
        for name, x in shards.items():
            squares = x * x / (1 if specs[name] else self.mesh.shape["fsdp"])  # a copy counts once in all
            parts.append((squares.sum(-1) if x.ndim > 1 else squares).ravel())
        total = compiler.total(parts)
        return jnp.sqrt(jax.lax.psum(total, "fsdp") if self.mesh.shape["fsdp"] > 1 else total)


class PmapLayout(Layout):
    """Every device runs the step on its own rows and a whole copy of the state."""

    axes = ("devices",)

    def put_batch(self, local_rows: object) -> Any:
        by_device = NamedSharding(self._local_mesh, P("devices"))
        count = jax.local_device_count()
        return jax.tree.map(lambda x: jax.device_put(x.reshape(count, -1, *x.shape[1:]), by_device), local_rows)

    def compile(self, step: Callable[..., object], state: object) -> jax.stages.Wrapped:
        return jax.pmap(step, "devices", in_axes=(None, None, 0), out_axes=None, donate_argnums=0)

    def enter[Tree](self, tree: Tree) -> Tree:
        return _rewrapped(tree, NamedSharding(self._local_mesh, P()))

    def leave[Tree](self, tree: Tree) -> Tree:
        return _rewrapped(tree, self.replicated)

    def on_each_device[Tree](
        self, function: Callable[..., Tree], in_specs: Specs, out_specs: Specs
    ) -> Callable[..., Tree]:
        return function

    def row_indices(self, count: int) -> PerRow:
        return jax.lax.axis_index(self.axes) * count + jnp.arange(count)

    @functools.cached_property
    def _local_mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()), ("devices",))


def _rewrapped[Tree](tree: Tree, sharding: NamedSharding) -> Tree:
    """The same replicas, seen as this process's arrays or as all processes'."""

    def rewrap(x: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(x.shape, sharding, [s.data for s in x.addressable_shards])

    return jax.tree.map(rewrap, tree)


def _mesh(fsdp: int) -> Mesh:
    return Mesh(topology.arranged(fsdp), AXES, axis_types=(AxisType.Auto,) * 2)


def mesh(fsdp: int = 1) -> Layout:
    return Layout(_mesh(fsdp))


LAYOUTS = Table[Layout]({"mesh": mesh, "pmap": lambda: PmapLayout(_mesh(1))})


def put(tree: object, sharding: object) -> Any:
    """Arrays that every host has whole → the mesh. `sharding` is one for all, or a tree."""

    def place[Tree](sharding: NamedSharding, part: Tree) -> Tree:
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), part)

    return jax.tree.map(place, sharding, tree)


def bytes_per_device(tree: object, shardings: object) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(int(np.prod(sharding.shard_shape(x.shape))) * x.dtype.itemsize for x, sharding in pairs)


def describe_devices() -> str:
    if jax.default_backend() == "cpu":
        return "the CPU" if jax.device_count() == 1 else f"{jax.device_count()} CPU devices"
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def memory_advice() -> str:
    advice = "Raise --config.accumulate, set --config.remat=True, {}or choose a smaller --config.network."
    if jax.default_backend() == "cpu":
        return f"{advice.format('')} This is a CPU, where a large run takes weeks. {ON_A_CPU}"
    return advice.format("shard with --config.parallel='mesh(fsdp=N)', ")


def require_fits(size: int, what: str) -> None:
    """On a CPU, running out of memory kills the process with no message, so ask first."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", host)
    if size > limit:
        raise UserError(f"{what} needs {size / 2**30:.1f} GiB on a device of {limit / 2**30:.1f}. {memory_advice()}")
