"""Against the official code's outputs."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import tim
from common.networks import dit
from common.networks.backend import compiler
from common.networks.blueprint import Blueprint
from common.networks.protocol import Condition, Task
from tests import reference
from tim import convert, repa, samplers
from tim.derivatives import Derivative, Rows, finite_difference, push_forward
from tim.losses import Method, cosine_distance, loss_on_rows, transition_target
from tim.objectives import Objective
from tim.transports import TRANSPORTS
from tim.weightings import WEIGHTINGS

OT_FM = TRANSPORTS["ot_fm"]()
OFFICIAL = reference.arrays("tim_class_tiny")
ROWS = Rows(
    *(jnp.asarray(OFFICIAL[name]) for name in ("x", "noise", "loss_t", "loss_r")), Condition(OFFICIAL["labels"])
)


def tiny(name="tim_class_tiny", dtype=jnp.float32, patch=2, **options):
    def build(rngs):
        task = Task(4, 4, feature_layer=2, dtype=dtype, **options or {"classes": 10})
        network = dit.DiT(64, 3, 4, patch, rank=24, official_rope=True, task=task, rngs=rngs)
        repa.add_projector(network, 32, types.SimpleNamespace(width=12), dtype, rngs)
        return network

    blueprint = Blueprint(build)
    return blueprint.bind(jax.device_put(convert.convert(blueprint, reference.tensors(name))))


def with_projection(network, *inputs):
    out, features = network.with_features(*inputs)
    return out, repa.project(network, features)


@pytest.fixture(scope="module")
def network():
    return tiny()


def close(ours, official, tolerance=1e-4):
    np.testing.assert_allclose(ours, official, atol=tolerance, rtol=tolerance)


def jvp(network):
    return compiler.jit(lambda: push_forward(network.with_features, OT_FM, ROWS))()[1]


def dde(network):
    return compiler.jit(lambda: finite_difference(network, OT_FM, ROWS, 0.005))()


def test_network(network, backend):
    out, projected = compiler.jit(with_projection)(
        network, *(OFFICIAL[name] for name in "xtr"), Condition(OFFICIAL["cond"])
    )
    close(out, OFFICIAL["out"])
    close(projected, OFFICIAL["projected"])


def test_text_network(backend):
    official, network = reference.arrays("tim_text_tiny"), tiny("tim_text_tiny", patch=1, text_width=20)
    inputs = official["x"], official["t"], official["r"]
    out, projected = compiler.jit(with_projection)(network, *inputs, Condition(None, official["cond"]))
    close(out, official["out"])
    close(projected, official["projected"])

    padded = np.concatenate([official["cond"], official["cond"][:, :2] + 3], 1)
    close(
        compiler.jit(network.__call__)(*inputs, Condition(None, padded, np.tile(np.arange(7) < 5, (4, 1)))),
        official["out"],
    )


def test_derivatives(network, backend):
    close(jvp(network)[1:], OFFICIAL["jvp"][1:])
    close(dde(network)[1:], OFFICIAL["dde"][1:], 1e-2)


def test_target_and_loss_terms(network):
    target = transition_target(OT_FM, ROWS, OFFICIAL["dde"])
    close(target, OFFICIAL["target"])
    f = compiler.jit(network.__call__)(OT_FM.noised(ROWS.x, ROWS.noise, ROWS.t), *ROWS[2:])
    close(((f - target) ** 2).mean((1, 2, 3)), OFFICIAL["mse"])
    close(cosine_distance(f, target), OFFICIAL["cosine"])
    close(WEIGHTINGS["sqrt"]()(ROWS.t, ROWS.r), OFFICIAL["time_weight"])


@pytest.mark.parametrize("power", [0.0, 0.5])  # at 1, a row's weighted loss is L / (L + 1e-5), about 1 for any L
def test_whole_loss(network, backend, power):
    objective = Objective(diffusion_share=0.25, adaptive_power=power)
    method = Method(OT_FM, objective, Derivative(0.005), WEIGHTINGS["sqrt"]())
    loss = compiler.jit(lambda: loss_on_rows(method, network, ROWS))()
    close(loss.metrics["loss"], OFFICIAL["mse"].mean())
    close(loss.metrics["loss_r_eq_t"], OFFICIAL["mse"][0])
    distance = OFFICIAL["mse"] + OFFICIAL["cosine"]
    close(loss.value, (OFFICIAL["time_weight"] * distance / (distance + 1e-5) ** power).mean())


def test_samples(network, backend):
    @jax.jit
    def sample(steps, scale):
        f = samplers.guided(network, OT_FM.clock, ROWS.condition, Condition(jnp.full(4, 10)), scale, (0, 0.6))
        return samplers.sample(
            samplers.deterministic(), OT_FM, f, ROWS.noise, jax.random.split(jax.random.key(0), 4), steps
        )

    close(sample(1, 1.0), OFFICIAL["sample_1"])
    close(sample(4, 1.0), OFFICIAL["sample_4"])
    close(sample(4, 2.5), OFFICIAL["sample_4_cfg"])


def test_bfloat16_keeps_the_derivatives(backend):
    """Seeded weights are far rougher than trained ones, which tests/test_accelerator.py has."""
    network, truth = tiny(dtype=jnp.bfloat16), OFFICIAL["jvp"][1:]
    assert 0 < reference.error(jvp(network)[1:], truth) < 0.02
    assert reference.error(dde(network)[1:], truth) < 0.2


def test_bfloat16_keeps_the_output_and_the_gradient(backend):
    official = reference.arrays("tim_text_tiny")
    text = Condition(None, np.pad(official["cond"], ((0, 0), (3, 0), (0, 0))), np.tile(np.arange(8) >= 3, (4, 1)))

    def results(dtype):
        network = tiny("tim_text_tiny", dtype, patch=1, text_width=20)
        out, pull_back = jax.vjp(lambda network: network(official["x"], official["t"], official["r"], text), network)
        return out, jnp.concatenate([x.ravel() for x in jax.tree.leaves(pull_back(official["out"]))])

    (out, gradient), (_, exact) = (compiler.jit(functools.partial(results, x))() for x in (jnp.bfloat16, jnp.float32))
    assert 0 < reference.error(out, official["out"]) < 0.02
    assert 0 < reference.error(gradient, exact) < 0.03


def test_rope_follows_rows_and_columns():
    angles = dit.rope_angles(2, 3, 4, official=False)
    assert angles[:, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert angles[:, 2].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "config", "millions"),
    [
        ("tim_class_tiny", "tim_released_256", 0.3),
        ("tim_text_tiny", "tim_released_t2i", 0.3),
        pytest.param("tim_b4", "tim_b4", 128.8, marks=pytest.mark.slow),
        pytest.param("tim_xl2_256", "tim_released_256", 664.1, marks=pytest.mark.slow),
        pytest.param("tim_xl1_512", "tim_released_512", 664.1, marks=pytest.mark.slow),
        pytest.param("tim_t2i", "tim_released_t2i", 865.0, marks=pytest.mark.slow),
    ],
)
def test_import(name, config, millions, anystep, tmp_path):
    weights, official = tmp_path / "model.safetensors", reference.arrays(name)
    safetensors.numpy.save_file(reference.tensors(name), weights)
    assert anystep("import", f"--config={config}", f"--weights={weights}", f"--workdir={tmp_path / 'run'}") == 0
    model = tim.load(tmp_path / "run", precision="float32")
    close(model.predict(*(official[key] for key in ("x", "t", "r", "cond"))), official["out"], 1e-3)
    assert sum(value.size for value in model.params.values()) / 1e6 == pytest.approx(millions, abs=0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("blocks.1.mlp.fc2.bias", None),
        ("blocks.1.attn.qkv.weight", None),
        ("blocks.0.stray", np.zeros(1, np.float32)),
        ("blocks.2.attn.proj.weight", np.zeros((64, 32), np.float32)),
        ("blocks.2.attn.qkv.bias", np.zeros(64, np.float32)),
    ],
)
def test_import_names_a_wrong_tensor(name, value, anystep, tmp_path, capsys):
    tensors = {key: x for key, x in (reference.tensors("tim_class_tiny") | {name: value}).items() if x is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    assert anystep("import", "--config=tim_b4", f"--weights={tmp_path}/w.safetensors", f"--workdir={tmp_path}/run") == 2
    assert name in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
