"""The SDB paper's method: a preconditioned denoiser on a path, with base noise."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from bridge import samplers
from bridge.losses import denoising_loss
from bridge.paths import PATHS
from bridge.preconditioning import PRECONDITIONINGS, Denoiser, Network
from common.arrays import Loop, fold_rows, normal_rows, split_rows
from common.choices import choose

PREDICTS_SCORE = {"x0": lambda: False, "score": lambda: True}


class SDB:
    """The network is f(x, c_noise, c_noise, condition), and its condition holds the clean source."""

    period = 1
    default_sampler = "sdb"

    def __init__(self, config: ConfigDict):
        self.base_noise = config.base_noise
        self.denoiser = Denoiser(
            choose(PATHS, config.path, "path"),
            choose(PRECONDITIONINGS, config.preconditioning, "preconditioning").with_base_noise(self.base_noise),
            choose(PREDICTS_SCORE, config.prediction, "prediction"),
        )

    def loss(
        self, network: Any, target: Array, source: Array, condition: Any, keys: Array, progress: Array
    ) -> tuple[Array, Any]:
        base_keys, loss_keys = split_rows(keys, 2)
        anchor = self._anchor(source, base_keys)
        return denoising_loss(self.denoiser, _given(network, condition), target, anchor, loss_keys)

    def sampler(self, name: str) -> samplers.Sampler:
        return choose(samplers.SAMPLERS, name, "sampler")

    def translate(
        self, sampler: Any, network: Any, source: Array, condition: Any, keys: Array, steps: Any, loop: Loop
    ) -> Array:
        base_keys, step_keys = split_rows(keys, 2)
        anchor = self._anchor(source, base_keys)

        def denoise(x: Array, t: Array) -> Array:
            return self.denoise(network, x, jnp.full(len(x), t), anchor, condition).clip(-1, 1)

        def noise(i: Array) -> Array:
            return normal_rows(fold_rows(step_keys, i), source.shape[1:])

        bridge = samplers.Bridge(self.denoiser.path, denoise, anchor)
        return samplers.sample(sampler, bridge, noise, steps, loop)

    def denoise(self, network: Any, x: Array, t: Array, source: Array, condition: Any) -> Array:
        return self.denoiser(_given(network, condition), x, t, source)

    def _anchor(self, source: Array, keys: Array) -> Array:
        return source + self.base_noise * normal_rows(keys, source.shape[1:]) if self.base_noise else source


def _given(network: Callable[..., Array], condition: Any) -> Network:
    return lambda x, c_noise: network(x, c_noise, c_noise, condition)
