"""The SDB paper's method: a preconditioned denoiser on a path, with base noise."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from ml_collections import ConfigDict

from bridge import samplers
from bridge.losses import denoising_term
from bridge.method import Given, Translator
from bridge.paths import PATHS
from bridge.preconditioning import PRECONDITIONINGS, Denoiser
from common.arrays import Images, Keys, Loop, PerRow, Scalar, fold_rows, normal_rows, split_rows
from common.choices import Table, Tables, choose
from common.networks import table as networks
from common.networks.protocol import Network, Task
from common.terms import Loss

PREDICTS_SCORE = Table[bool]({"x0": lambda: False, "score": lambda: True})


class SDB:
    """The network is called with t = r = c_noise."""

    period, default_sampler = 1, "sdb"
    tables: Tables = {
        "path": PATHS,
        "preconditioning": PRECONDITIONINGS,
        "prediction": PREDICTS_SCORE,
        "sampler": samplers.SAMPLERS,
    }

    def __init__(self, config: ConfigDict):
        self.base_noise = config.base_noise
        self.denoiser = Denoiser(
            choose(PATHS, config.path, "path"),
            choose(PRECONDITIONINGS, config.preconditioning, "preconditioning").with_base_noise(self.base_noise),
            choose(PREDICTS_SCORE, config.prediction, "prediction"),
        )

    @staticmethod
    def network(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> Network:
        return networks.build(config.network, task._replace(has_interval=False), rngs)

    def loss(self, given: Given, target: Images, keys: Keys, progress: Scalar) -> Loss:
        def network(x: Images, c_noise: PerRow) -> tuple[Images, Array | None]:
            return given.network(x, c_noise, c_noise, given.condition)

        base_keys, loss_keys = split_rows(keys, 2)
        anchor = self._anchor(given.source, normal_rows(base_keys, target.shape[1:]))
        return denoising_term(self.denoiser, network, target, anchor, loss_keys)

    def translator(self, name: str) -> Translator:
        sampler, path = choose(samplers.SAMPLERS, name, "sampler"), self.denoiser.path

        def translate(given: Given, first: Images | None, keys: Keys, calls: int, loop: Loop) -> Images:
            """`first` is the first draw that counts: a diffusion's start, the base noise or the first step's."""
            (base_keys, step_keys), shape = split_rows(keys, 2), given.source.shape[1:]
            anchor = self._anchor(given.source, given.normal(base_keys, shape) if first is None else first)
            replaced = jnp.where(path.at(path.end).gamma > 0, sampler.intervals(calls), -1 if self.base_noise else 0)

            def denoise(x: Images, t: Scalar) -> Images:
                return self.denoise(given._replace(source=anchor), x, jnp.full(len(x), t)).clip(-1, 1)

            def noise(i: Array | int) -> Images:
                drawn = given.normal(fold_rows(step_keys, i), shape)
                return drawn if first is None else jnp.where(i == replaced, first, drawn)

            return samplers.sample(sampler, samplers.Bridge(path, denoise, anchor), noise, calls, loop)

        return Translator(sampler.calls, translate, sampler.calls_per_step, carried=2)  # x, and the last D

    def mean(self, given: Given) -> Images:
        """E[x₀ | y]: the denoiser at the path's end, where x says nothing of x₀. All noise is at its own mean."""
        path = self.denoiser.path
        t = path.end * (1 - 1e-4 * self.denoiser.predicts_score)  # a score gives no x₀ where α is 0
        return self.denoise(given, path.at(path.end).mix(0, given.source, 0), jnp.full(len(given.source), t))

    def denoise(self, given: Given, x: Images, t: PerRow) -> Images:
        return self.denoiser(lambda x, time: given.network(x, time, time, given.condition)[0], x, t, given.source)

    def _anchor(self, source: Images, noise: Images) -> Images:
        return source + self.base_noise * noise if self.base_noise else source
