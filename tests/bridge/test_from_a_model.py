"""Fine-tunes and bridges that start from another kind of model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anystep import binding, runs
from anystep.commands import train
from bridge.anystep import AnyStep
from bridge.method import Given
from common.data import DataSpec
from common.errors import UserError
from common.networks import table
from common.networks.protocol import Condition
from common.storage import exports
from common.storage.workdir import Run
from common.training import continuing
from tests import reference
from tests.runs import DIT

IMPORTED = "unet(channels=8, multipliers=(1,), blocks=1, groups=2, interval_scale=0.02)"
DIFFUSION = {"transport": "ddpm", "output": "direct", "objective": "diffusion"}


def parent(folder, network, classes=()):
    pipeline = runs.build(
        Run(runs.read_config("tim_folder", DIFFUSION | {"network": network}), DataSpec(8, 8, 3, classes))
    )
    params = {name: reference.seeded_tensor(name, x.shape) for name, x in pipeline.blueprint.shapes.items()}
    exports.write_export(folder, binding.settled(pipeline), params, 0)
    return pipeline, params


def inheriting(name, folder, **flags):
    return continuing.inheriting(runs.read_config(name, flags | {"init_from": str(folder)}), flags)


@pytest.mark.parametrize(
    ("network", "classes", "config", "data"),
    [
        (IMPORTED, (), "bridge_folder", DataSpec(8, 8, 3, source_channels=1)),
        (DIT, ("a", "b"), "bridge_folder", DataSpec(8, 8, 3, source_channels=3)),
        (IMPORTED, (), "tim_folder", DataSpec(8, 8, 3, ("a", "b"))),
    ],
)
def test_step_0_computes_what_the_parent_did(tmp_path, network, classes, config, data):
    old, params = parent(tmp_path, network, classes)
    new = runs.build(Run(inheriting(config, tmp_path, precision="float32"), data))
    old = runs.build(old.run.with_fields(precision="float32"))
    x, t = reference.seeded_tensor("x", (2, 8, 8, 6)) * 10, jnp.array([100.0, 700.0])
    given = Condition(jnp.arange(2), source=x[..., 3 : 3 + data.source_channels])
    ours = jax.jit(table.as_function(new.blueprint, train._inherited(new)))(x[..., :3], t, t / 2, given)[0]
    theirs = jax.jit(table.as_function(old.blueprint, params))(x[..., :3], t, t, Condition(jnp.full(2, 2)))[0]
    assert reference.error(ours, theirs) < 1e-4


def test_an_import_changes_only_the_defaults(tmp_path):
    parent(tmp_path / "import", IMPORTED), parent(tmp_path / "own", DIT)
    for folder, flags, expected in [
        ("import", {}, (1e-4, "adamw(decay=0.0)", 8, 3)),
        ("import", {"learning_rate": 1e-3, "data.image_size": 64}, (1e-3, "adamw(decay=0.0)", 64, 3)),
        ("own", {}, (1e-3, "muon", 64, 0)),
    ]:
        config = inheriting("tim_folder", tmp_path / folder, **flags)
        assert (config.learning_rate, config.optimizer, config.data.image_size, config.data.channels) == expected
    with pytest.raises(UserError, match="any-step bridge"):
        inheriting("bridge_restore", tmp_path / "import")


@pytest.mark.parametrize("transport", ["ot_fm", "ddpm", "ddpm(predicts='v_prediction')", "edm"])
def test_the_estimates_are_a_gaussians_on_any_transport(transport):
    bridge = AnyStep(runs.read_config("bridge_folder", DIFFUSION | {"transport": transport}))
    own, y, t = bridge.method.transport, jnp.full((3, 1, 1, 1), 0.4), jnp.array([0.1, 0.6, 0.95])

    def exact(x_t, alpha, sigma):  # E[x₀ | x_t] for x₀ ~ N(y, 0.3²)
        alpha, sigma = alpha.reshape(y.shape), sigma.reshape(y.shape)
        mean = y + alpha * 0.09 / (alpha**2 * 0.09 + sigma**2) * (x_t - alpha * y)
        return mean, (x_t - alpha * mean) / sigma

    bridge.transition = lambda given: lambda x_t, t, r, condition: own.target(*exact(x_t, *own.at(t)[:2]), t)
    given, now = Given(None, None, y, None), bridge.path.at(t)
    expected = exact(0.7 - now.beta.reshape(y.shape) * y, now.alpha, now.gamma)[0]
    np.testing.assert_allclose(jax.jit(lambda: bridge.denoise(given, 0.7 + 0 * y, t))(), expected, atol=1e-3)
    np.testing.assert_allclose(jax.jit(lambda: bridge.mean(given))(), y, atol=1e-3)
