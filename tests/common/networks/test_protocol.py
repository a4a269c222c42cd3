"""Any network serves any method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import anystep
from anystep.runs import build, read_config
from common.data import DataSpec
from common.errors import UserError
from common.networks.protocol import Condition, Network
from common.networks.table import NETWORKS, as_function
from common.storage.workdir import Run
from tests import runs

CLASSES, PAIRS = DataSpec(8, 8, 1, ("a", "b")), DataSpec(8, 8, 1, source_channels=1)
QUICK = runs.SMALL | {"optimizer": "muon", "learning_rate": 0.02, "steps": 12, "precision": "float32"}


class Stateful(Network):
    """With every kind of state that is not a parameter."""

    def __init__(self, task, rngs, rate: float = 0.1):
        self.frequencies = nnx.Variable(jnp.array([1.0, 2.0]))
        self.order, self.mask, self.plain = (
            nnx.Variable(jnp.array([1, 0])),
            nnx.Variable(jnp.ones(8, bool)),
            jnp.ones(8),
        )
        self.first = nnx.Conv(task.in_channels + 2, 8, (3, 3), rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.middle, self.last = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, task.out_channels, rngs=rngs)

    def __call__(self, x, t, r, condition):
        times = jnp.stack([t, t - r], -1)[:, self.order[...]] * self.frequencies[...]
        h = self.first(jnp.concatenate([x, jnp.broadcast_to(times[:, None, None], (*x.shape[:3], 2))], -1))
        return self.last(self.middle(self.dropout(nnx.silu(self.norm(h)))) * self.mask[...] * self.plain)

    def hidden_layers(self):
        return [self.middle]


class FromLinen(Network):
    def __init__(self, task, rngs):
        self.inner = nnx.bridge.ToNNX(linen.Dense(task.out_channels), rngs=rngs)
        self.inner.lazy_init(jnp.zeros((1, task.in_channels)))

    def __call__(self, x, t, r, condition):
        return self.inner(x)


@pytest.fixture(autouse=True)
def own_networks(monkeypatch):
    monkeypatch.setitem(NETWORKS, "stateful", Stateful)
    monkeypatch.setitem(NETWORKS, "from_linen", FromLinen)


def pipeline(network, config="tim_digits", data=CLASSES, **fields):
    return build(Run(read_config(config, {"network": network} | fields), data))


def random_weights(pipeline):
    random = np.random.default_rng(0)
    return {name: 0.3 * random.standard_normal(x.shape, np.float32) for name, x in pipeline.blueprint.shapes.items()}


@pytest.mark.parametrize(
    ("config", "fields"), [("tim_digits", {}), ("bridge_digits", {}), ("bridge_digits", {"method": "sdb"})]
)
def test_an_own_network_learns_under_each_method_and_its_other_state_stays(config, fields, tmp_path):
    trained = anystep.train(config, tmp_path / "run", **QUICK | fields, network="stateful")
    losses = runs.losses(tmp_path / "run")
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    anystep.export(tmp_path / "run", tmp_path / "export")
    model = anystep.load(tmp_path / "export")
    fixed = {"frequencies": [1.0, 2.0], "order": [1, 0], "mask": [True] * 8, "plain": [1.0] * 8, "norm.var": [1.0] * 8}
    assert {name: model.params[name].tolist() for name in fixed} == fixed
    assert (model.params["order"].dtype, model.params["mask"].dtype) == (np.int32, bool)
    jax.tree.map(np.testing.assert_array_equal, model.params, trained.params)


def test_flaxs_dropout_follows_each_rows_key_and_is_off_in_sampling():
    blueprint = pipeline("stateful(rate=0.5)").blueprint
    f = jax.jit(lambda *inputs: as_function(blueprint, blueprint.initialise(jax.random.key(0)))(*inputs)[0])
    inputs, keys = (jnp.ones((3, 8, 8, 1)), jnp.ones(3), jnp.ones(3)), jax.random.split(jax.random.key(1), 2)
    trained, sampled = f(*inputs, Condition(keys=keys[jnp.array([0, 1, 0])])), f(*inputs, Condition())
    assert np.allclose(trained[0], trained[2]) and not np.allclose(trained[0], trained[1])
    assert np.allclose(sampled[0], sampled[1]) and not np.allclose(sampled[0], trained[0])


def test_a_linen_module_serves_through_flaxs_bridge(tmp_path):
    model = anystep.train("tim_digits", tmp_path, **QUICK | {"steps": 2}, network="from_linen")
    assert model.pipeline.blueprint.trainable == {"inner.kernel", "inner.bias"} and model.params["inner.bias"].any()


def test_the_unet_trains_under_tim_and_reads_its_labels(tmp_path):
    model = anystep.train("tim_digits", tmp_path, **QUICK | {"optimizer": "adamw"}, network=runs.UNET)
    images = model.sample([0, 1], steps=1, noise=np.zeros((2, 8, 8, 1)))
    assert runs.losses(tmp_path)[-1] < runs.losses(tmp_path)[0] and not np.allclose(*images, atol=1e-4)


def test_the_unet_reads_a_text_but_not_its_padding():
    text = pipeline(
        runs.UNET, data=DataSpec(8, 8, 1, captioned=True), text_encoder="transformers('google/gemma-3-1b-it')"
    )
    words = np.random.default_rng(1).standard_normal((3, 2, 1152), np.float32)
    words[1, 0] = words[0, 0]
    condition = Condition(text=words, text_mask=np.tile([True, False], (3, 1)))
    f = jax.jit(lambda weights: text.transition(weights)(jnp.zeros((3, 8, 8, 1)), jnp.ones(3), jnp.zeros(3), condition))
    outputs = f(random_weights(text))
    assert np.allclose(outputs[0], outputs[1], atol=1e-6) and not np.allclose(outputs[0], outputs[2], atol=1e-4)


@pytest.mark.parametrize("network", ["dit(16, 2, 2, positions=True)", "unet(8, (1, 2), 1, (0,))"])
@pytest.mark.parametrize("captioned", [False, True])
def test_the_hidden_matrices_are_those_that_stored_optimiser_states_have(network, captioned):
    fields = {"repa": "dinov2", "text_encoder": "transformers('google/gemma-3-1b-it')"}
    built = pipeline(network, data=DataSpec(8, 8, 3, captioned=captioned), **fields)
    conditioning = ("stem", "head", "time", "interval", "modulation", "positions")
    kernels = {name for name in built.blueprint.shapes if name.endswith("kernel")} - {"text.kernel"}
    assert built.hidden_matrices().keys() == {
        x for x in kernels if not any(p.startswith(conditioning) for p in x.split("."))
    }


@pytest.mark.parametrize("network", ["unet(8, (1,), 1, middle='none', interval_scale=3.0)", "local(8, 1)"])
def test_weights_that_ignore_the_interval_give_what_r_equal_to_t_gave(network):
    built = pipeline(network, precision="float32", output="direct")
    x, t = np.ones((2, 8, 8, 1), np.float32), np.array([0.9, 0.5])
    f = jax.jit(lambda weights, r: built.transition(weights)(x, t, r, Condition(jnp.arange(2))))
    weights = random_weights(built)
    assert not np.allclose(f(weights, t / 3), f(weights, t), atol=1e-3)
    np.testing.assert_allclose(f(built.blueprint.abstract.ignoring_interval(weights), t / 3), f(weights, t), atol=1e-4)


def test_an_own_network_says_which_matrices_are_hidden():
    assert pipeline("stateful").hidden_matrices() == {"middle.kernel": (8, 8)}


class Stacked(Network):
    def __init__(self, task, rngs):
        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def blocks(rngs):
            attention = nnx.MultiHeadAttention(2, 8, decode=False, param_dtype=jnp.bfloat16, rngs=rngs)
            return nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), attention, nnx.Dropout(0.1, rngs=rngs))

        self.first, self.blocks = nnx.Conv(1, 8, (3, 3), rngs=rngs), blocks(rngs)

    def __call__(self, x, t, r, condition):
        h = nnx.scan(lambda h, block: h + block(h), out_axes=nnx.Carry)(self.first(x), self.blocks)
        return h[..., :1]

    def hidden_layers(self):
        return self.first, self.blocks


def test_stacked_blocks_with_attention_dropout_and_narrow_parameters_train(monkeypatch, tmp_path):
    monkeypatch.setitem(NETWORKS, "stacked", Stacked)
    model = anystep.train("tim_digits", tmp_path, **QUICK | {"steps": 2}, network="stacked")
    attention = {f"blocks.layers.1.{name}.kernel": (8, 8) for name in ("query", "key", "value", "out")}
    assert model.pipeline.hidden_matrices() == attention | {"first.kernel": (9, 8)}
    assert {x.dtype.name for x in model.params.values()} == {"float32"} and np.isfinite(model.sample(steps=1)).all()

    monkeypatch.setitem(NETWORKS, "stacked", Stateful)
    with pytest.raises(UserError, match="another network's: blocks.layers.0.bias was .3, 8., and is now absent"):
        anystep.load(tmp_path)


def test_an_own_network_keeps_no_embedding_of_another_class():
    with pytest.raises(UserError, match="with_classes"):
        pipeline("stateful").inherit({}, DataSpec(8, 8, 1, ("b", "c")))


def test_what_breaks_the_protocol_is_named(monkeypatch):
    monkeypatch.setitem(NETWORKS, "bare", lambda task, rngs: nnx.Linear(1, 1, rngs=rngs))
    monkeypatch.setitem(NETWORKS, "empty", lambda task, rngs: Network())
    monkeypatch.setitem(NETWORKS, "wide", lambda task, rngs: Stateful(task._replace(out_channels=2), rngs))
    for network, fields, words in (
        ("bare", {}, "subclass"),
        ("empty", {}, "__call__"),
        ("stateful", {"repa": "dinov2"}, "with_features"),
    ):
        with pytest.raises(UserError, match=words):
            pipeline(network, **fields)
    wide, times = pipeline("wide"), jnp.ones(1)
    with pytest.raises(UserError, match=r"gave \(8, 8, 2\)"):
        jax.eval_shape(
            lambda x: wide.transition(x)(jnp.ones((1, 8, 8, 1)), times, times, Condition()), wide.blueprint.shapes
        )
