"""Either kind of bridge, for the trainer."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from bridge.anystep import AnyStep
from bridge.method import Given, Translator, like_target
from bridge.residual import DETAIL_EVERY, Residual
from bridge.sdb import SDB
from common.arrays import Images, Keys, Loop, Normal, Params, PerRow, normal_at, split_rows
from common.choices import Tables, parse
from common.data import Batch, DataSpec, to_float
from common.errors import require
from common.log import log
from common.networks import table as networks
from common.networks.blueprint import Blueprint
from common.networks.protocol import Condition, Task
from common.pipeline import Context, Knobs, Loaded, Pipeline, Sampling
from common.storage.workdir import Run
from common.terms import Loss
from configs import limits

MEAN = "mean"  # in a sampler's place: the expected image, in one call
METHODS: dict[str, type[AnyStep | SDB]] = {"anystep": AnyStep, "residual": Residual, "sdb": SDB}


class BridgePipeline(Pipeline):
    kind = "bridge"

    def __init__(self, run: Run):
        super().__init__(run)
        config, data = run.config, run.data
        require(data.source_channels, "A bridge needs pairs. Set --config.data.degrade, or give data with sources.")
        self.bridge = METHODS[config.method](config)
        self.period, self.default_sampler = self.bridge.period, self.bridge.default_sampler
        if config.method == "residual":
            self.estimate_every = DETAIL_EVERY
        if config.data.fit == "patches":
            self.largest_side = limits.SIDE
        task = Task(data.channels + data.source_channels, data.channels, (data.height, data.width))
        task = task._replace(scale=data.scale, dropout=config.dropout)
        task = task._replace(dtype=jnp.dtype(config.precision), remat=config.remat)
        self.blueprint = Blueprint(lambda rngs: self.bridge.network(config, task, rngs))

    @staticmethod
    def tables(config: ConfigDict) -> Tables:
        chosen = dict.fromkeys(("network", "detail_network"), networks.NETWORKS)
        return {**AnyStep.tables, **SDB.tables, **METHODS[config.method].tables, **chosen}

    @staticmethod
    def fitted(run: Run, examples: Iterator[Batch], earlier: Run | None) -> Run:
        """Writes the data's statistics into `estimated`, so that they are stored with the run and never change."""
        run = AnyStep.fitted(run, earlier)
        config = run.config
        if config.method != "sdb" and parse(config.path, "path").name != "linear":
            log.warning("Every path gives the same any-step bridge. To train on this one, add --config.method=sdb.")
        if config.preconditioning != "estimated" or not run.data.source_channels:
            return run
        if earlier and earlier.config.get("preconditioning", "").startswith("estimated"):
            return run.with_fields(preconditioning=earlier.config.preconditioning)
        return run.with_fields(preconditioning=_estimated(examples, run.data.channels))

    def inherit(self, params: Params, data: DataSpec) -> Params:
        """A TiM model goes on as it was without a label, since the source's input weights begin at zero."""
        if data.source_channels:
            return params
        shapes, own = self.blueprint.shapes, self.run.data
        message = f"The model makes {data.channels} channels, and the targets have {own.channels}."
        require(own.channels == data.channels, f"{message} Leave out --config.data.channels, or use data like its own.")
        params = self.blueprint.abstract.with_classes(params, []) if data.class_names else params
        return {name: _widened(x, shapes[name].shape, own) for name, x in params.items() if name in shapes}

    def own_loss(self, params: Params, batch: Batch, keys: Keys, context: Context) -> Loss:
        network_keys, loss_keys = split_rows(keys, 2)
        given = self._given(params, to_float(batch["source"]), network_keys)
        return self.bridge.loss(given, to_float(batch["image"]), loss_keys, context.step / self.run.config.steps)

    def sampling(self, sampler: str, size: tuple[int, int]) -> Sampling:
        """A request with a `corner` is a tile, which takes the noise of that place in its image."""
        mean = Translator(lambda asked: 1, lambda given, *unused: self.bridge.mean(given))
        calls, translate, calls_per_step, carried, default_steps = (
            mean if sampler == MEAN else self.bridge.translator(sampler)
        )

        def generate(
            params: Params, frozen: Loaded, requests: Batch, keys: Keys, knobs: Knobs, loop: Loop, normal: Normal
        ) -> Images:
            normal = partial(normal_at, requests["corner"]) if "corner" in requests else normal
            given = self._given(params, requests["source"])._replace(normal=normal)
            return translate(given, requests.get("noise"), keys, knobs.steps, loop)

        x = jax.ShapeDtypeStruct((*size, self.run.data.channels), np.float32)
        state = (x,) * carried if carried > 1 else x
        return Sampling(generate, calls, state, calls_per_step=calls_per_step, default_steps=default_steps)

    def reach(self, calls: int) -> int | None:
        """The context, in pixels, that so many calls in a row need, from the start or from any step's state."""
        return self.blueprint.abstract.reach_of(calls)

    def flow(self, params: Params, batch: Batch, keys: Keys, frozen: Loaded) -> tuple[object, ...]:
        assert isinstance(self.bridge, AnyStep)
        return self.bridge.flow(self._given(params, to_float(batch["source"])), to_float(batch["image"]))

    def denoise(self, params: Params, x: Images, t: PerRow, source: Images) -> Images:
        return self.bridge.denoise(self._given(params, source), x, t)

    def _given(self, params: Params, source: Images, keys: Keys | None = None) -> Given:
        part, condition = partial(networks.as_function, self.blueprint, params), Condition(source=source, keys=keys)
        return Given(part(), condition, like_target(source, self.run.data.channels), part)


def _widened(kernel: Array, shape: tuple[int, ...], data: DataSpec) -> Array:
    """A first layer's inputs are each pixel's channels in turn, and now the source's after each pixel's own."""
    joined = data.channels + data.source_channels
    if kernel.shape[-1:] != shape[-1:] or kernel.size * joined != math.prod(shape) * data.channels:
        return kernel
    by_pixel = kernel.reshape(-1, data.channels, shape[-1])
    return jnp.pad(by_pixel, ((0, 0), (0, data.source_channels), (0, 0))).reshape(shape)


def _estimated(examples: Iterator[Batch], channels: int) -> str:
    pairs = ((to_float(x["image"]), like_target(to_float(x["source"]), channels)) for x in examples)
    x, y, xx, yy, xy = np.mean([[z.mean(dtype=np.float64) for z in (x, y, x * x, y * y, x * y)] for x, y in pairs], 0)
    # A floor on the spreads, and a margin on the correlation, keep c_out above zero.
    stds = np.sqrt(np.maximum([xx - x * x, yy - y * y], 1e-4))
    covariance = np.clip(xy - x * y, -0.99 * stds.prod(), 0.99 * stds.prod())
    return f"estimated(target_std={stds[0]:.4g}, source_std={stds[1]:.4g}, covariance={covariance:.4g})"
