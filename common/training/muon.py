"""Muon's update (Jordan et al. 2024), for many matrices at once. It keeps Optax's state."""

import collections
import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike
from optax.contrib import MuonState

from common.arrays import Matrices, Params
from common.networks.backend.arithmetic import batched_matmul, operand

ITERATIONS = 5
ADAM_RMS = 0.2  # the usual size of AdamW's update (arXiv 2502.16982)


def scale_by_muon(momentum: float, sides: Matrices) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the run's precision as `dtype`."""

    def update(
        grads: Params, state: MuonState, params: object = None, *, dtype: DTypeLike = jnp.float32, **_: object
    ) -> tuple[Params, MuonState]:
        mean, count = optax.tree.update_moment(grads, state.mu, momentum, 1), state.count + 1
        # Nesterov's step, with both terms corrected for their bias.
        ahead = optax.tree.scale(momentum / (1 - momentum ** (count + 1)), mean)
        ahead = optax.tree.add_scale(ahead, (1 - momentum) / (1 - momentum**count), grads)
        layers = {name: list(operand(ahead[name], dtype).reshape(-1, *shape)) for name, shape in sides.items()}
        matrices, nest = jax.tree.flatten(layers)
        layers = jax.tree.unflatten(nest, _all_orthogonalised(matrices, state.ns_coeffs, dtype))
        updates = {name: jnp.stack(matrices).reshape(ahead[name].shape) for name, matrices in layers.items()}
        return ahead | updates, state._replace(count=count, mu=mean)

    return optax.GradientTransformationExtraArgs(optax.contrib.scale_by_muon().init, update)


def _all_orthogonalised(matrices: list[Array], coefficients: Array, dtype: DTypeLike) -> list[Array]:
    """Each is turned upright, and those of one width and about one height are padded with zeros and stacked."""
    stacks: dict[tuple[int, int], dict[int, Array]] = collections.defaultdict(dict)
    wide = [x.shape[0] < x.shape[1] for x in matrices]
    for number, x in enumerate(matrices):
        stacks[min(x.shape), (max(x.shape) - 1).bit_length()][number] = x.T if wide[number] else x

    updates = list(matrices)
    for members in stacks.values():
        height = max(map(len, members.values()))
        stack = jnp.stack([jnp.pad(x, ((0, height - len(x)), (0, 0))) for x in members.values()])
        for (number, x), padded in zip(members.items(), _orthogonalised(stack, coefficients, dtype), strict=True):
            update = ADAM_RMS * math.sqrt(len(x)) * padded[: len(x)]
            updates[number] = update.T if wide[number] else update
    return updates


def _orthogonalised(x: Array, coefficients: Array, dtype: DTypeLike) -> Array:
    """Newton-Schulz iterations, which bring the singular values of each of x [count, M, N ≤ M] near 1."""
    x = x / (jnp.linalg.matrix_norm(x.astype(jnp.float32), keepdims=True) + 1e-8)
    a, b, c = coefficients
    for _ in range(ITERATIONS):
        gram = batched_matmul(x.mT, x, dtype)
        x = batched_matmul(x, a * jnp.eye(x.shape[2]) + b * gram + c * batched_matmul(gram, gram, dtype), dtype)
    return x
