"""Either kind of bridge, with either network, for the trainer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array

from bridge.anystep import DITS, AnyStep, DiT, Method
from bridge.sdb import SDB
from common.arrays import Loop, split_rows
from common.choices import choose
from common.config import override
from common.data import Batch, to_float
from common.errors import require, unknown
from common.log import log
from common.networks import unet
from common.networks.blueprint import Blueprint, Params
from common.pipeline import Context, Knobs, Pipeline, Sampling
from common.storage.workdir import Run, has_checkpoint, locate, read_run

METHODS: dict[str, Callable[..., AnyStep | SDB]] = {"anystep": AnyStep, "sdb": SDB}
NETWORKS: dict[str, Any] = {"unet": unet.Size, **DITS}


class Parts:
    """What a run's config chose. Making it checks every choice."""

    def __init__(self, run: Run):
        config, data = run.config, run.data
        require(config.pipeline == "bridge", "This is a TiM model. Load it with tim.load.")
        require(
            data.source_channels, "A bridge needs pairs. Set --config.data.degrade=auto, or give data with sources."
        )
        if config.method not in METHODS:
            raise unknown("method", config.method, METHODS)
        Method.of(config)  # a misspelt choice is a mistake even where SDB does not read it
        self.method, self.channels, self.steps = METHODS[config.method](config), data.channels, config.steps
        self.size = choose(NETWORKS, config.network, "network")

        options: dict[str, Any] = {"dtype": jnp.dtype(config.precision), "remat": config.remat}
        module: Any = DiT
        if isinstance(self.size, unet.Size):
            module = functools.partial(unet.UNet, has_interval=config.method == "anystep", dropout=config.dropout)
        require(module is not DiT or not config.dropout, "The DiT has no dropout. Set --config.dropout=0.")
        channels = data.channels + data.source_channels, data.channels
        self.blueprint = Blueprint(lambda rngs: module(self.size, *channels, **options, rngs=rngs))

    def network(self, params: Params) -> Callable[..., Array]:
        """f(x, t, r, condition), where the condition is the source and each row's dropout key, if any."""
        module = self.blueprint.bind(params)
        return lambda x, t, r, condition: module(jnp.concatenate([x, condition[0]], -1), t, r, condition[1])

    def loss(self, params: Params, batch: Batch, keys: Array, context: Context) -> tuple[Array, dict[str, Array]]:
        dropout_keys, loss_keys = split_rows(keys, 2)
        target, source = to_float(batch["image"]), to_float(batch["source"])
        anchor, progress = like_target(source, self.channels), context.step / self.steps
        return self.method.loss(self.network(params), target, anchor, (source, dropout_keys), loss_keys, progress)

    def sampling(self, name: str, size: tuple[int, int]) -> Sampling:
        name = self.method.default_sampler if name == "auto" else name
        sampler = self.method.sampler(name)

        def generate(params: Params, frozen: Any, rows: Batch, keys: Array, knobs: Knobs, loop: Loop) -> Array:
            anchor, condition = like_target(rows["source"], self.channels), (rows["source"], None)
            return self.method.translate(sampler, self.network(params), anchor, condition, keys, knobs.steps, loop)

        x = jax.ShapeDtypeStruct((*size, self.channels), np.float32)
        # SDB's samplers also carry the denoiser's last estimate.
        return Sampling(generate, sampler.calls, name, (x, x) if isinstance(self.method, SDB) else x)

    def denoise(self, params: Params, x: Array, t: Array, source: Array) -> Array:
        return self.method.denoise(self.network(params), x, t, like_target(source, self.channels), (source, None))


def like_target(source: Any, channels: int) -> Any:
    """The path's y. The network still sees the source's own channels."""
    return source if source.shape[-1] == channels else source.mean(-1, keepdims=True).repeat(channels, -1)


def build(run: Run) -> Pipeline:
    parts = Parts(run)
    return Pipeline(parts.blueprint, parts.loss, parts.sampling, parts.size.stride, parts.method.period)


def flow(run: Run, params: Params, batch: Batch, keys: Array, frozen: Any) -> tuple[Any, ...]:
    """The network, transport, data and condition that the any-step loss would use, for studying a checkpoint."""
    parts = Parts(run)
    assert isinstance(parts.method, AnyStep)
    condition = to_float(batch["source"]), None
    return (
        parts.method.transition(parts.network(params)),
        parts.method.method.transport,
        to_float(batch["image"]),
        condition,
    )


def fit_to_data(run: Run, examples: Iterator[Batch], workdir: epath.Path) -> Run:
    """Writes the data's statistics into `estimated`, so that they are stored with the run and never change."""
    config = run.config
    if config.method == "anystep" and config.path != "linear":
        log.warning("Every path gives the same any-step bridge. To train on this one, add --config.method=sdb.")
    if config.preconditioning != "estimated" or not run.data.source_channels:
        return run
    if has_checkpoint(workdir) or config.init_from:
        earlier = read_run(workdir if has_checkpoint(workdir) else locate(config.init_from)).config
        if earlier.get("preconditioning", "").startswith("estimated"):
            return Run(override(config, {"preconditioning": earlier.preconditioning}), run.data)
    moments = []
    for example in examples:
        x, y = to_float(example["image"]), like_target(to_float(example["source"]), run.data.channels)
        moments.append([value.mean(dtype=np.float64) for value in (x, y, x * x, y * y, x * y)])
    x, y, xx, yy, xy = np.mean(moments, 0)
    # A floor on the spreads, and a margin on the correlation, keep c_out above zero.
    stds = np.sqrt(np.maximum([xx - x * x, yy - y * y], 1e-4))
    covariance = np.clip(xy - x * y, -0.99 * stds.prod(), 0.99 * stds.prod())
    choice = f"estimated(target_std={stds[0]:.4g}, source_std={stds[1]:.4g}, covariance={covariance:.4g})"
    return Run(override(config, {"preconditioning": choice}), run.data)
