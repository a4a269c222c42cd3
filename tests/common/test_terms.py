"""A loss is the method's own term plus the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from anystep import synthetic
from anystep.runs import build, read_config
from common.data import DataSpec
from common.errors import UserError
from common.pipeline import Context, load_all
from common.storage.workdir import Run
from common.terms import LOSS_TERMS, Term
from tests import runs

KEYS = jax.random.split(jax.random.key(0), 4)
PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 1), dtype=np.uint8)
BATCH = {"image": PIXELS, "source": PIXELS[::-1]}


@pytest.fixture(autouse=True)
def own_terms(monkeypatch):
    def squared(weight: float = 1.0):
        return Term(
            lambda p, scale: scale * ((p.estimate - p.target) ** 2).mean((1, 2, 3)), weight, lambda: jnp.array(3.0)
        )

    monkeypatch.setitem(LOSS_TERMS, "squared", squared)
    monkeypatch.setitem(LOSS_TERMS, "brightness", lambda: Term(lambda p, _: p.target.mean((1, 2, 3))))
    monkeypatch.setitem(LOSS_TERMS, "loss", squared)


def loss_and_gradient(config, **fields):
    data = DataSpec(8, 8, 1, source_channels="bridge" in config)
    pipeline = build(Run(read_config(config, {"network": runs.DIT} | fields), data))
    params = {name: np.zeros(x.shape, np.float32) for name, x in pipeline.blueprint.shapes.items()}
    context = Context(0, params, load_all(pipeline.frozen_for_training(BATCH)))
    (value, metrics), grads = jax.jit(
        jax.value_and_grad(lambda x: pipeline.loss(x, BATCH, KEYS, context), has_aux=True)
    )(params)
    return jax.device_get((value, metrics, grads["head.bias"]))


@pytest.mark.parametrize(
    ("config", "fields"), [("tim_digits", {}), ("bridge_digits", {}), ("bridge_digits", {"method": "sdb"})]
)
def test_terms_add_to_each_methods_loss(config, fields):
    own, _, own_gradient = loss_and_gradient(config, **fields)
    value, metrics, gradient = loss_and_gradient(config, **fields, loss_terms="squared(weight=0.25) + brightness")
    target = PIXELS / 127.5 - 1
    assert metrics["brightness"] == pytest.approx(target.mean(), abs=1e-6)
    assert value == pytest.approx(own + 0.25 * metrics["squared"] + target.mean(), rel=1e-5)
    assert not np.allclose(gradient, own_gradient)
    if fields:  # SDB logs the estimate's own error
        assert metrics["squared"] == pytest.approx(3 * metrics["loss"], rel=1e-5)
    else:  # a network of zeros draws mid-grey, but for the times below the output's floor
        assert metrics["squared"] == pytest.approx(3 * (target**2).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("terms", "words"), [("squared + squared", "twice"), ("loss", "metric"), ("sqared", "squared")]
)
def test_a_wrong_sum_is_refused(terms, words):
    with pytest.raises(UserError, match=words):
        loss_and_gradient("tim_digits", loss_terms=terms)


def test_a_frozen_network_is_in_evaluation_mode(monkeypatch):
    def load():
        return nnx.Sequential(nnx.BatchNorm(1, epsilon=0, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    monkeypatch.setitem(LOSS_TERMS, "seen", lambda: Term(lambda p, network: network(p.target).mean((1, 2, 3)), 1, load))
    metrics = loss_and_gradient("tim_digits", loss_terms="seen")[1]
    assert metrics["seen"] == pytest.approx((PIXELS / 127.5 - 1).mean(), abs=1e-6)
    assert len(jax.tree.leaves(synthetic.made_up(jax.eval_shape(load)))) == len(jax.tree.leaves(load()))
