"""The residual bridge and the local network, against what is known of Gaussian noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anystep as library
from anystep import binding
from anystep.runs import build, read_config
from bridge.model import Model
from common import terms
from common.data import DataSpec
from common.devices.parallel import mesh
from common.networks.blueprint import Blueprint
from common.networks.local import Local
from common.networks.protocol import Condition, Task
from common.pipeline import Context
from common.sampling.sampler import Samplers
from common.storage.workdir import Run
from common.terms import LOSS_TERMS, Prediction, Term
from common.training import continuing
from tests import runs

RANDOM = np.random.default_rng(0)
TINY = {"network": "local(8, 1, 1)", "detail_network": "local(8, 1, 1)", "precision": "float32", "loss_terms": "none"}


def random_weights(blueprint):
    return {name: 0.2 * RANDOM.standard_normal(x.shape, np.float32) for name, x in blueprint.shapes.items()}


@pytest.mark.parametrize("patch", [1, 4])
def test_the_local_network_sees_exactly_as_far_as_it_says(patch):
    blueprint = Blueprint(lambda rngs: Local(4, 2, patch, task=Task(1, 1), rngs=rngs))
    weights, t = random_weights(blueprint), jnp.ones(1)
    corner = jax.grad(lambda x: blueprint.bind(weights)(x, t, t, Condition())[0, 0, 0, 0])
    assert np.nonzero(jax.jit(corner)(jnp.ones((1, 32, 32, 1))))[1].max() == blueprint.abstract.reach


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Targets are half their source, with a spread of 0.2 where that is bright and of 0.02 where it is dark."""
    sources = RANDOM.choice(np.float32([-0.5, 0.5]), (2048, 1, 1, 1)) * np.ones((4, 4, 1), np.float32)
    targets = sources / 2 + np.where(sources > 0, 0.2, 0.02) * RANDOM.standard_normal(sources.shape)
    fields = TINY | {"data.image_size": 4, "data.degrade": "auto", "data.fit": "crop", "learning_rate": 0.02}
    fields |= {"steps": 400, "schedule": "linear(warmup=10)", "log_every": 400}
    workdir, data = tmp_path_factory.mktemp("residual"), {"image": targets.astype(np.float32), "source": sources}
    return library.train("bridge_restore", workdir, data, **runs.SMALL | fields)


@pytest.mark.parametrize(("level", "spread"), [(0.5, 0.2), (-0.5, 0.02)])
def test_the_mean_and_the_draws_are_the_datas(trained, level, spread):
    sources = np.full((64, 4, 4, 1), level, np.float32)
    np.testing.assert_allclose(trained.translate(sources, mean=True), level / 2, atol=0.04)
    for steps in 1, 4:
        assert trained.translate(sources, steps=steps).std(0).mean() == pytest.approx(spread, rel=0.25)


def test_a_term_trains_the_finish_alone_and_the_spread_leaves_it_out(monkeypatch):
    def distance(weight: float = 1.0):
        return Term(lambda p, _: abs(p.estimate - p.batch["image"]).mean((1, 2, 3)), weight)

    monkeypatch.setitem(LOSS_TERMS, "distance", distance)
    pipeline = build(Run(read_config("bridge_restore", TINY | {"loss_terms": "distance"}), DataSpec(4, 4, 1, (), 1)))
    weights, keys = random_weights(pipeline.blueprint), jax.random.split(jax.random.key(0), 16)
    batch = {key: RANDOM.uniform(-1, 1, (16, 4, 4, 1)).astype(np.float32) for key in ("image", "source")}
    context = Context(jnp.array(0), weights, {"distance term": None})
    gradient = jax.jit(jax.grad(lambda x: pipeline.loss(x, batch, keys, context)[1]["distance"]))(weights)
    assert {name.partition(".")[0] for name, x in gradient.items() if x.any()} == {"finish"}

    model = Model(Samplers(pipeline, mesh()), weights, 0)
    draws = model.translate(batch["source"][:1].repeat(3, 0), steps=1, sampler="unfinished")
    np.testing.assert_allclose(model.spread(batch["source"][:1], 3, steps=1)[0], draws.std(0, ddof=1), atol=1e-5)


def test_the_lpips_term_takes_one_row_in_so_many_and_any_channels(monkeypatch):
    monkeypatch.setattr(terms.vgg, "distance", lambda params, a, b, stages: abs(a - b).mean((1, 2, 3)))
    estimate = jnp.arange(8.0).reshape(4, 1, 1, 2) * jnp.ones((4, 4, 1))
    prediction, term = Prediction(estimate, 0 * estimate, *[None] * 6), terms.lpips(every=2, stages=3)
    assert (term.loss(prediction, {}).tolist(), term.period) == ([0, 1, 4, 5], 2)


def run_of(scale=4.0, **fields):
    return Run(read_config("bridge_restore", fields), DataSpec(8, 8, 3, (), 3, scale=scale))


def test_weights_fit_a_run_that_fine_tunes_them_for_another_scale():
    parent = build(binding.bound_run(run_of(4.0)))
    child = build(binding.bound_run(run_of(2.0, network=parent.run.config.network)))
    assert (parent.stride, child.blueprint.shapes) == (4, build(run_of(4.0)).blueprint.shapes)
    continuing.check_inheritable(parent.run, child.run)


@pytest.mark.parametrize(
    ("fields", "sampler"),
    [
        ({"sampler": "auto"}, "deterministic"),
        ({"sampler": "auto", "objective": "diffusion"}, "euler"),
        ({"sampler": "unfinished"}, "unfinished"),
    ],
)
def test_the_sampler_that_a_run_records(fields, sampler):
    assert binding.settled(build(run_of(**fields))).config.sampler == sampler
