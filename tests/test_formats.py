"""What the first release stored still opens whole. data/README.md says how the archive was made."""

import tarfile

import numpy as np
import pytest
from etils import epath

import bridge
import tim
from commands import setup, superseded
from common.data import DataSpec
from common.workdir import Run, read_run, write_run
from tests import runs

RELEASED_RECIPE = {
    "optimizer": "muon",
    "transport": "ot_fm(mean=-0.4, std=1.3)",
    "output": "image",
    "objective": "transition(consistency_share=0.2, model_tangent=True)",
}
DIGITS = {"network": "dit(width=96, depth=3, heads=3, patch=4)", "steps": 3000}
FASHION = {"network": "dit_tiny(patch=4)", "steps": 4000, "batch_size": 64, "learning_rate": 4e-3}
RELEASED = {
    "tim_digits": DIGITS,
    "bridge_digits": DIGITS,
    "tim_fashion": FASHION | {"guidance": 1.0, "guidance_interval": (0.0, 1.0)},
    "bridge_fashion_anystep": FASHION,
    "bridge_fashion": FASHION | {"steps": 5300, "sampler": "sdb(eta=1.5, rho=0.6)"},
    "tim_folder": {"network": "dit_s(patch=4)"},
    "bridge_folder": {},
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(runs.ROOT / "tests" / "data" / "workdirs_v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return np.load("expected.npz")


def test_runs_and_exports_give_the_images_they_gave(stored):
    for name in "tim", "export":
        np.testing.assert_allclose(tim.load(name).sample([0, 1], steps=2), stored["tim"], atol=1e-4)
    np.testing.assert_allclose(bridge.load("bridge").translate(stored["tim"], steps=3), stored["bridge"], atol=1e-4)


def test_a_run_resumes_on_its_prepared_data(stored, anystep):
    assert anystep("--config=config.py", "--workdir=tim", "--config.steps=6") == 0
    np.testing.assert_allclose(runs.losses("tim"), stored["losses"], rtol=1e-4)


def test_a_released_run_is_fine_tuned_by_its_own_config(stored, anystep):
    assert anystep("--config=config.py", "--workdir=tuned", "--config.init_from=export", "--config.steps=1") == 0
    config = read_run("tuned").config
    assert (config.output, config.objective) == ("image", "improved")


@pytest.mark.parametrize("name", RELEASED)
def test_a_shipped_config_resumes_its_released_run(name, tmp_path):
    released = Run(setup.read_config(name, RELEASED_RECIPE | RELEASED[name]), DataSpec(28, 28, 1))
    write_run(epath.Path(tmp_path), released)
    (tmp_path / "checkpoints" / "1").mkdir(parents=True)
    assert superseded.keep(setup.read_config(name, {}), epath.Path(tmp_path)) == released.config
    assert superseded.keep(setup.read_config(name, {"steps": 7}), epath.Path(tmp_path)).steps == 7
