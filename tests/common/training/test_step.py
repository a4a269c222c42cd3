"""The trainer, on a model small enough to follow by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from common.networks.blueprint import Blueprint
from common.networks.layers import Linear
from common.pipeline import Pipeline
from common.storage.workdir import Run
from common.training.optimizers import OPTIMIZERS, ema_decay, linear, muon
from common.training.step import Trainer
from configs import base
from tests.reference import error


class Regression(Pipeline):
    tables = own_loss = sampling = flow = None
    blueprint = Blueprint(lambda rngs: Linear(3, 1, rngs=rngs))

    def hidden_matrices(self):
        return {}

    def loss(self, params, batch, keys, context):
        value = ((self.blueprint.bind(params)(batch["x"]) - 1) ** 2).mean()
        return value, {"loss": value}


def regression(**fields):
    trainer = Trainer(Regression(Run(base.tim(**{"optimizer": "adamw", "schedule": "constant"} | fields), None)))
    return trainer, trainer.initial_state()


@pytest.mark.parametrize(("clip_norm", "kept"), [(0.0, 1.0), (100.0, 1.0), (0.5, 0.25)])
def test_clipping_scales_the_gradient_down_to_its_norm(clip_norm, kept, monkeypatch):
    """On zeros, only the bias has a gradient: −2."""
    monkeypatch.setitem(OPTIMIZERS, "sgd", lambda: optax.sgd(1.0))
    trainer, state = regression(optimizer="sgd", learning_rate=1.0, clip_norm=clip_norm)
    state, metrics = trainer.step(0, state, {}, trainer.layout.put_batch({"x": np.zeros((4, 3), np.float32)}))
    assert metrics["gradient_norm"] == pytest.approx(2)
    assert state.params["bias"][0] == pytest.approx(2 * kept)


def test_a_step_that_is_not_finite_changes_nothing_but_the_count(backend):
    trainer, state = regression()
    before = jax.tree.map(np.array, state)
    state, metrics = trainer.step(0, state, {}, trainer.layout.put_batch({"x": np.full((4, 3), np.nan, np.float32)}))
    assert not metrics["finite"] and state.step == 1
    jax.tree.map(np.testing.assert_array_equal, state[1:], before[1:])


def test_the_average_forgets_the_random_start():
    trainer, state = regression(learning_rate=0.1)
    state, _ = trainer.step(0, state, {}, trainer.layout.put_batch({"x": np.zeros((4, 3), np.float32)}))
    assert state.params["bias"][0] == pytest.approx(0.1, rel=1e-4)  # Adam's first step is the learning rate
    jax.tree.map(np.testing.assert_allclose, state.ema, state.params)
    assert ema_decay(jnp.array(10**6), 0.9999) == pytest.approx(0.9999)


def test_the_linear_schedule():
    factors = linear(warmup=9, hold=0.5)(jnp.array([0, 9, 50, 75, 100]), 100)
    np.testing.assert_allclose(factors, [0.1, 1, 1, 0.5, 0])


def test_muon_orthogonalises_hidden_matrices_alone():
    gradient = jax.random.normal(jax.random.key(0), (3, 3, 2, 4)) * jnp.array([1, 2, 4, 8])
    grads = {"down.0.conv.kernel": gradient, "stem.kernel": gradient}
    optimizer = muon(decay=0.0, hidden_matrices={"down.0.conv.kernel": (18, 4)})
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    singular = np.linalg.svd(updates["down.0.conv.kernel"].reshape(18, 4), compute_uv=False)
    assert singular.max() / singular.min() < 2
    np.testing.assert_allclose(np.sign(updates["stem.kernel"]), -np.sign(gradient))
    assert np.ptp(np.abs(updates["stem.kernel"])) < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 0.05)])
def test_stacked_muon_is_optaxs(dtype, tolerance, backend):
    """These share stacks: tall and wide, and padded from 18 and 24 rows to 27."""
    shapes = {"a": (24, 8), "b": (8, 24), "c": (3, 3, 3, 8), "d": (3, 3, 2, 8), "e": (8, 8)}
    axes = {f"{name}.kernel": MuonDimensionNumbers(tuple(range(len(x) - 1)), -1) for name, x in shapes.items()}
    sides = {f"{name}.kernel": (np.prod(x[:-1]), x[-1]) for name, x in shapes.items()}
    theirs = optax.contrib.muon(1.0, weight_decay=0.01, muon_weight_dimension_numbers=axes, consistent_rms=0.2)
    random = np.random.default_rng(0)
    params, *steps = ({f"{name}.kernel": random.normal(size=x) for name, x in shapes.items()} for _ in range(3))

    def last_update(optimizer, **extra):
        state = optimizer.init(params)
        for grads in jax.device_put(steps):
            update, state = optimizer.update(grads, state, params, **extra)
        return update

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda: last_update(theirs))()
    for name, update in jax.jit(lambda: last_update(muon(hidden_matrices=sides), dtype=dtype))().items():
        assert error(update, expected[name]) < tolerance, name


def test_muon_treats_stacked_layers_as_it_would_each():
    stack = jax.random.normal(jax.random.key(0), (3, 4, 2, 4)) * jnp.array([1, 10, 100])[:, None, None, None]

    def updates(grads):
        optimizer = muon(hidden_matrices=dict.fromkeys(grads, (4, 8)))
        return jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)[0]

    each = updates({str(i): x for i, x in enumerate(stack)})
    np.testing.assert_allclose(updates({"all": stack})["all"], list(each.values()), atol=1e-5)


def test_a_blueprint_binds_what_it_initialises():
    blueprint = Blueprint(lambda rngs: nnx.Sequential(Linear(2, 3, rngs=rngs), Linear(3, 1, rngs=rngs, bias=False)))
    params = blueprint.initialise(jax.random.key(0))
    expected = np.ones((1, 2)) @ params["layers.0.kernel"] @ params["layers.1.kernel"]
    np.testing.assert_allclose(blueprint.bind(params)(jnp.ones((1, 2))), expected, rtol=1e-5)


def test_weights_cast_once_give_the_same_output():
    blueprint = Blueprint(
        lambda rngs: nnx.Sequential(Linear(2, 3, rngs=rngs, dtype=jnp.bfloat16), Linear(3, 1, rngs=rngs))
    )
    params, x = blueprint.initialise(jax.random.key(0)), jnp.ones((1, 2))
    cast = blueprint.as_read(params)
    assert [name for name, value in cast.items() if value.dtype == jnp.bfloat16] == ["layers.0.kernel"]
    np.testing.assert_array_equal(blueprint.bind(cast)(x), blueprint.bind(params)(x))
