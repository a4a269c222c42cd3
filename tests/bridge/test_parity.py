"""Against the official code's outputs, through `import`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge
from anystep.runs import build
from bridge import samplers
from bridge.paths import ddbm_vp
from bridge.preconditioning import PRECONDITIONINGS, scalings
from common.config import override
from common.networks.backend import compiler
from common.networks.protocol import Condition
from common.storage.workdir import Run
from tests import reference

OFFICIAL = reference.arrays("ddbm_tiny")
TINY = "--config.network=unet(head_width=32)", "--config.data.image_size=16"


def imported(anystep, folder, name, *flags):
    torch.save({key: torch.from_numpy(x) for key, x in reference.tensors(name).items()}, folder / "model.pt")
    assert anystep("import", f"--weights={folder}/model.pt", f"--workdir={folder}/run", *flags) == 0
    return bridge.load(folder / "run", precision="float32")


@pytest.fixture(scope="module")
def model(anystep, tmp_path_factory):
    return imported(anystep, tmp_path_factory.mktemp("ddbm"), "ddbm_tiny", "--config=ddbm_edges2handbags", *TINY)


def test_unet(model, backend):
    c_in, _, _, t = scalings(ddbm_vp(), PRECONDITIONINGS["ddbm"](), OFFICIAL["t"])
    x = np.concatenate([c_in[:, None, None, None] * OFFICIAL["x"], OFFICIAL["source"]], -1)
    out = jax.jit(lambda params: model.pipeline.blueprint.bind(params)(x, t, t, Condition()))(model.params)
    np.testing.assert_allclose(out, OFFICIAL["out"], atol=1e-4)


def test_bfloat16_keeps_the_output_and_both_derivatives(model, accelerator):
    x, t = np.concatenate([OFFICIAL["x"], OFFICIAL["source"]], -1), OFFICIAL["t"]

    def results(blueprint, params):
        out, pull_back = jax.vjp(lambda params: blueprint.bind(params)(x, t, t, Condition()), params)
        tangent = jax.jvp(lambda x: blueprint.bind(params)(x, t, t, Condition()), (x,), (x[::-1],))[1]
        return out, tangent, jnp.concatenate([x.ravel() for x in jax.tree.leaves(pull_back(OFFICIAL["out"]))])

    rounded = build(Run(override(model.run.config, {"precision": "bfloat16"}), model.run.data))
    both = (compiler.jit(functools.partial(results, x.blueprint))(model.params) for x in (rounded, model.pipeline))
    for ours, exact in zip(*both, strict=True):
        assert 0 < reference.error(ours, exact) < 0.04


def test_denoiser(model):
    np.testing.assert_allclose(
        model.denoise(OFFICIAL["x"], OFFICIAL["t"], OFFICIAL["source"]), OFFICIAL["denoised"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        ("sdb_eta_0", samplers.sdb(0.0)),
        ("sdb_eta_03", samplers.sdb(0.3)),
        ("dbim_eta_0", samplers.dbim(0.0)),
        ("dbim_eta_1", samplers.dbim(1.0)),
        ("dbim_order_2", samplers.dbim(order=2)),
    ],
)
def test_samplers(model, name, sampler):
    source, noise = jnp.asarray(OFFICIAL["source"]), jnp.asarray(OFFICIAL["noise"])
    problem = samplers.Bridge(ddbm_vp(), lambda x, t: model.denoise(x, t, source).clip(-1, 1), source)
    np.testing.assert_allclose(samplers.sample(sampler, problem, lambda i: noise[i % 5], 5), OFFICIAL[name], atol=1e-3)


def test_grids():
    path = ddbm_vp()
    np.testing.assert_allclose(samplers.edm_grid(path, jnp.arange(6), 5), OFFICIAL["sdb_times"], atol=2e-6)
    np.testing.assert_allclose(samplers.dbim_grid(path, jnp.arange(1, 6), 5), OFFICIAL["dbim_times"], atol=1e-6)


def test_pickled_code_is_never_run(anystep, tmp_path, capsys):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Touch()}, tmp_path / "zip.pt")
    (tmp_path / "bare.bin").write_bytes(pickle.dumps(Touch(), protocol=2))
    for name in "zip.pt", "bare.bin":
        assert (
            anystep("import", "--config=ddbm_diode", f"--weights={tmp_path / name}", f"--workdir={tmp_path}/run") == 2
        )
        assert "pickled code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "millions"), [("ddbm_edges2handbags", 295.1), ("ddbm_diode", 552.8)])
def test_full_size(name, millions, anystep, tmp_path):
    model, official = imported(anystep, tmp_path, name, f"--config={name}"), reference.arrays(name)
    denoised = model.denoise(official["x"], official["t"], official["source"])
    np.testing.assert_allclose(denoised, official["denoised"], atol=1e-3)
    assert sum(value.size for value in model.params.values()) / 1e6 == pytest.approx(millions, abs=0.1)
