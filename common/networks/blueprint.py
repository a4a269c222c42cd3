"""Splits an NNX module once, so that everything else is plain `jax.jit` on a flat dict of arrays."""

import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from common.arrays import Matrices, Params, Shapes
from common.networks.backend.selection import on_cpu
from common.networks.layers import Conv, Linear


def _name(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def _arrays(module: nnx.Module) -> dict:
    state = nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState)))
    return {_name(path): x.get_value() if isinstance(x, nnx.Variable) else x for path, x in state}


def _tidied[Module: nnx.Module](module: Module) -> Module:
    """With float32 parameters, whose small updates and average a narrower type would round away."""
    nnx.update(module, jax.tree.map(lambda x: x.astype(jnp.float32), nnx.state(module, nnx.Param)))
    # Flax takes a bare array attribute for state, unless it is made under a trace, as ours are.
    for _, layer in list(nnx.iter_modules(module)):
        for name in [name for name, value in vars(layer).items() if isinstance(value, Array)]:
            setattr(layer, name, nnx.data(getattr(layer, name)))
    return module


def _matrix_sides(layer: nnx.Module | None, leaf: str, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """(inputs, outputs). A shape alone cannot tell: attention has axes for its heads, and stacked layers one more."""
    if leaf == "kernel" and isinstance(layer, Linear | Conv | nnx.Linear | nnx.Conv | nnx.ConvTranspose):
        window = 2 if isinstance(layer, Conv) else np.size(getattr(layer, "kernel_size", ()))
        return math.prod(shape[-2 - window : -1]), shape[-1]
    if leaf == "kernel" and isinstance(layer, nnx.LinearGeneral):
        return math.prod(layer.in_features), math.prod(layer.out_features)
    return (shape[0], shape[1]) if len(shape) == 2 and leaf not in ("bias", "scale", "embedding") else None


class Blueprint[Module: nnx.Module]:
    """A module's structure without its weights. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], Module]):
        self._build = lambda rngs: _tidied(build(rngs))
        self.abstract: Module = nnx.eval_shape(lambda: self._build(nnx.Rngs(0)))
        # A batch's statistics would make each image depend on the others.
        self.abstract.set_attributes(use_running_average=True, raise_if_not_found=False)
        self.shapes: Shapes = _arrays(self.abstract)
        self._graph, state = nnx.split(self.abstract)
        self._variables = list(nnx.to_flat_state(state))
        self.trainable = frozenset(_name(path) for path, x in self._variables if isinstance(x, nnx.Param))
        self.draws = any(isinstance(x, nnx.RngKey) for _, x in self._variables)  # random numbers, as dropout does

    def initialise(self, key: Array) -> Params:
        return _arrays(self._build(nnx.Rngs(key)))

    def bind(self, params: Params, key: Array | None = None) -> Module:
        """The module with these weights. Call it inside `jax.jit`. Without a key, its dropout is off."""

        def filled(number: int, name: str, x: object) -> object:
            if isinstance(x, nnx.RngKey):
                own = jax.random.fold_in(jax.random.key(0) if key is None else key, number)
                return x.replace(jax.random.split(own, x.shape))  # stacked layers have one each
            if isinstance(x, nnx.RngCount):
                return x.replace(jnp.zeros(x.shape, jnp.uint32))
            return x.replace(params[name]) if isinstance(x, nnx.Variable) else params[name]

        state = [(path, filled(number, _name(path), x)) for number, (path, x) in enumerate(self._variables)]
        module = nnx.merge(self._graph, nnx.from_flat_state(state))
        if self.draws and key is None:
            module.eval()
        return module

    def matrices_in(self, layers: Iterable[nnx.Module | None]) -> Matrices:
        """The parameters that are matrices in these layers of `abstract`, and in the layers inside them."""
        wanted, every = set(map(id, layers)), {_name((*path, "")): x for path, x in nnx.iter_modules(self.abstract)}
        within = tuple(prefix for prefix, layer in every.items() if id(layer) in wanted)
        found = {}
        for name in sorted(name for name in self.trainable if name.startswith(within)):
            leaf = name.rpartition(".")[2]
            if sides := _matrix_sides(every.get(name.removesuffix(leaf)), leaf, self.shapes[name].shape):
                found[name] = sides
        return found

    def as_read(self, params: Params) -> Params:
        """Kernels in the precision that their layers read, so that they are converted once for all calls."""
        layers = {_name((*path, "kernel")): layer for path, layer in nnx.iter_modules(self.abstract)}
        dtypes = {name: layer.kernel_dtype for name, layer in layers.items() if isinstance(layer, Linear | Conv)}
        return {name: value.astype(dtypes.get(name, value.dtype)) for name, value in params.items()}

    def as_trained(self, params: Params) -> Params:
        """The same, unless the gradients would then be rounded where they need not be."""
        return params if on_cpu() else self.as_read(params)
