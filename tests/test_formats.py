"""What the first release stored still opens whole. data/README.md says how the archive was made."""

import tarfile

import numpy as np
import pytest
from etils import epath

import bridge
import tim
from common.storage.workdir import read_run
from common.stored import config_fault
from configs import base
from tests import runs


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


def test_changed_defaults_are_refused_with_the_way_to_resume(stored, anystep, capsys):
    assert anystep("--config=config.py", "--workdir=tim", "--config.steps=6") == 2
    assert "leave out --config=FILE" in capsys.readouterr().err


def test_a_released_run_is_fine_tuned_by_its_own_config(stored, anystep):
    assert anystep("--config=config.py", "--workdir=tuned", "--config.init_from=export", "--config.steps=1") == 0
    config = read_run("tuned").config
    assert (config.output, config.objective) == ("image", "improved")


def test_a_released_run_resumes_from_its_stored_config_and_is_then_verified(stored, anystep):
    assert anystep("--workdir=tim", "--config.steps=6") == 0
    np.testing.assert_allclose(runs.losses("tim"), stored["losses"], rtol=1e-4)
    assert epath.Path("tim/checkpoints/6/checksums").exists() and epath.Path("tim/data.json.gz").exists()


@pytest.mark.parametrize("config", [base.tim(), base.bridge()])
def test_the_stored_keys_are_those_of_the_configs(config):
    assert config_fault(config) == ""
