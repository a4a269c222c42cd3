"""The residual bridge, for sources that already tell most of their target.

    x₀ = μ(y) + s(y) e        e ~ an any-step bridge, given y

One network estimates each pixel's mean μ and spread s. What they leave, e, has unit size everywhere, so a flow's errors
shrink with s where the image is flat. The config's loss terms train a third network alone, the finish, which says at
each pixel how much of e to keep and how much to sharpen μ. So a perceptual term moves neither the mean nor the flow.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import stop_gradient
from ml_collections import ConfigDict

from bridge.anystep import AnyStep
from bridge.method import Given, Translator
from common.arrays import Images, Keys, Loop, PerRow, Scalar, normal_rows, row_mean, split_rows
from common.choices import choose, parse, parse_sum
from common.errors import UserError, require
from common.networks import table as networks
from common.networks.backend.compiler import materialised
from common.networks.protocol import Condition, Network, Task
from common.terms import Loss

UNIT = 0.1  # of the estimator's outputs: a source's usual distance from its target
LEAST_SPREAD = 2e-3  # a quarter of a grey level, about what rounding leaves
FARTHEST = 8.0  # of e, in spreads
SPREAD_WEIGHT = 0.02  # so that the layers that μ and s share serve μ first
DETAIL_EVERY = 4  # one row in so many trains the flow and the finish, which need fewer than the mean
RESTRAINT = 0.3  # on a finished draw's squared distance from the mean, in spreads; against it, the terms' weights
UNFINISHED = "unfinished"  # the sampler whose draws are μ + s e


class Networks(Network):
    def __init__(self, config: ConfigDict, task: Task, rngs: nnx.Rngs):
        channels, timeless = task.out_channels, task._replace(has_time=False, has_interval=False)

        def build(choice: str, task: Task, inputs: int, outputs: int) -> Network:
            return networks.build(choice, task._replace(in_channels=inputs, out_channels=outputs), rngs)

        self.estimator = build(config.network, timeless, task.in_channels - channels, 2 * channels)
        self.flow = build(config.detail_network, task, 4 * channels, channels)
        self.finish = build(config.detail_network, timeless, 4 * channels, 4 * channels)
        self.stride = math.lcm(self.estimator.stride, self.flow.stride)
        reaches = self.estimator.reach, self.flow.reach, self.finish.reach
        self.reach = None if None in reaches else sum(filter(None, reaches)) + 1  # for `_blurred`

    def reach_of(self, calls: int) -> int | None:
        return None if self.reach is None or self.flow.reach is None else self.reach + (calls - 1) * self.flow.reach

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        return *self.estimator.hidden_layers(), *self.flow.hidden_layers(), *self.finish.hidden_layers()


class Moments(NamedTuple):
    mean: Images
    spread: Images

    def standardised(self, x: Images) -> Images:
        return ((x - self.mean) / self.spread).clip(-FARTHEST, FARTHEST)


class Residual(AnyStep):
    def __init__(self, config: ConfigDict):
        super().__init__(config)
        whole = parse(config.transport, "transport").name == "ot_fm" and config.top_noise in (0, "auto")
        require(whole, "The residual bridge's transport must be ot_fm, with no top_noise.")
        outputs = self.tables["output"]
        self.output = choose({**outputs, "bounded": outputs["image"]}, config.output, "output")  # e has no range
        self.period *= DETAIL_EVERY
        self.is_finished = any(term.name != "none" for term in parse_sum(config.loss_terms, "loss_terms"))
        self.default_sampler = dataclasses.replace(self.method.objective, jump_sampler="deterministic").sampler

    @staticmethod
    def network(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> Network:
        return Networks(config, task, rngs)

    def mean(self, given: Given) -> Images:
        return _moments(given).mean

    def loss(self, given: Given, target: Images, keys: Keys, progress: Scalar) -> Loss:
        """The mean's root mean square error, the spread's Laplace likelihood, and TiM's loss on e."""
        moments = _moments(given)
        squares = row_mean((moments.mean - target) ** 2)
        fixed = Moments(*map(stop_gradient, moments))
        surprise = (math.sqrt(2) * abs(target - fixed.mean) / moments.spread + jnp.log(moments.spread)).mean()

        def some[Tree](tree: Tree) -> Tree:
            return jax.tree.map(lambda x: x[::DETAIL_EVERY], tree)

        fixed, target, (flow_keys, draw_keys) = some(fixed), some(target), split_rows(some(keys), 2)
        detail = _for_detail(given._replace(condition=some(given.condition), source=some(given.source)), fixed)
        flow = super().loss(detail, fixed.standardised(target), flow_keys, progress)
        value = flow.value + jnp.sqrt(squares + LEAST_SPREAD**2).mean() / UNIT + SPREAD_WEIGHT * surprise
        metrics = flow.metrics | {"loss": squares.mean(), "flow_loss": flow.metrics["loss"], "surprise": surprise}

        # The terms see a draw of one call.
        t, r, noise = jnp.ones(len(target)), jnp.zeros(len(target)), normal_rows(draw_keys, target.shape[1:])
        e = self.method.transport.jump(noise, self.transition(detail)(noise, t, r, detail.condition), t, r)
        draw = _finished(detail, fixed, stop_gradient(e))
        value += RESTRAINT * (((draw - fixed.mean) / fixed.spread) ** 2).mean() if self.is_finished else 0
        return Loss(value, metrics, None, draw, target, t, r)

    def translator(self, name: str) -> Translator:
        is_finished = self.is_finished and name != UNFINISHED
        flow = super().translator(self.default_sampler if name == UNFINISHED else name)

        def translate(given: Given, noise: Images | None, keys: Keys, steps: int, loop: Loop) -> Images:
            detail = _for_detail(given, moments := _moments(given))
            e = flow.translate(detail, noise, keys, steps, loop)
            return _finished(detail, moments, e) if is_finished else moments.mean + moments.spread * e

        return flow._replace(translate=translate, default_steps=1)  # finished draws gain nothing from more

    def flow(self, given: Given, target: Images) -> tuple[object, ...]:
        moments = _moments(given)
        return super().flow(_for_detail(given, moments), moments.standardised(target))

    def denoise(self, given: Given, x: Images, t: PerRow) -> Images:
        raise UserError("A residual bridge has no path from source to target. Use translate(sources, mean=True).")


def _call_once(given: Given, name: str, x: Array, count: int) -> list[Array]:
    """The maps that a network without a time makes of x and the condition."""
    t = jnp.ones(len(x))
    return jnp.split(given.part(name, count * given.source.shape[-1])(x, t, t, given.condition)[0], count, -1)


def _moments(given: Given) -> Moments:
    change, log_spread = _call_once(given, "estimator", given.source[..., :0], 2)
    return Moments(given.source + UNIT * change, LEAST_SPREAD + UNIT * jnp.exp(log_spread.clip(max=4)))


def _for_detail(given: Given, moments: Moments) -> Given:
    """The flow and the finish see the moments in the source's place."""
    assert isinstance(given.condition, Condition)
    maps = moments.mean, (moments.mean - given.source) / UNIT, jnp.log(moments.spread / UNIT) / 2 + 0.5
    condition = given.condition._replace(source=jnp.concatenate(maps, -1))
    return given._replace(network=given.part("flow", given.source.shape[-1]), condition=condition)


def _finished(detail: Given, moments: Moments, e: Images) -> Images:
    """A mix of maps that follow the image. Free to add anything, a network pleases LPIPS with a regular grid."""
    mean, spread = moments
    edges = mean - _blurred(mean)
    fine, coarse, sharper, farther = _call_once(detail, "finish", edges * 2 / UNIT, 4)
    texture = (0.5 + fine) * e + coarse * _blurred(e)  # with none of e at first, no gradient would ask for any
    return mean + spread * texture + sharper * edges + farther * (mean - detail.source)


def _blurred(x: Images) -> Images:
    x = jnp.pad(materialised(x), ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    x = x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    return materialised((x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 16)
