"""Splits an NNX module once, so that everything else is plain `jax.jit` on a flat dict of arrays."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

from common.networks.backend.selection import on_cpu
from common.networks.layers import Conv, Linear

Params = dict[str, Any]  # "blocks.0.mlp.out.kernel" → array
Module = TypeVar("Module", bound=nnx.Module)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _flat_params(module: nnx.Module) -> Params:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(module))}


class Blueprint(Generic[Module]):
    """A module's structure without its weights. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]):
        self._build = build
        self.abstract: Module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self.shapes: dict[str, jax.ShapeDtypeStruct] = _flat_params(self.abstract)
        self._graph, state = nnx.split(self.abstract)
        self._variables = list(nnx.to_flat_state(state))

    def initialise(self, key: jax.Array) -> Params:
        return _flat_params(self._build(nnx.Rngs(key)))

    def bind(self, params: Params) -> Module:
        """The module with these weights. Call it inside `jax.jit`."""
        state = [(path, variable.replace(params[_name(path)])) for path, variable in self._variables]
        return nnx.merge(self._graph, nnx.from_flat_state(state))

    def as_read(self, params: Params) -> Params:
        """Kernels in the precision that their layers read, so that they are converted once for all calls."""
        layers = {_name((*path, "kernel")): layer for path, layer in nnx.iter_modules(self.abstract)}
        dtypes = {name: layer.kernel_dtype for name, layer in layers.items() if isinstance(layer, Linear | Conv)}
        return {name: value.astype(dtypes.get(name, value.dtype)) for name, value in params.items()}

    def as_trained(self, params: Params) -> Params:
        """The same, unless the gradients would then be rounded where they need not be."""
        return params if on_cpu() else self.as_read(params)
