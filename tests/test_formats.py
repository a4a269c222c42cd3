"""What the first release stored still opens whole. data/README.md says how the archive was made."""

import tarfile

import numpy as np
import pytest

import bridge
import tim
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


def test_a_run_resumes_on_its_prepared_data(stored, anystep):
    assert anystep("--config=config.py", "--workdir=tim", "--config.steps=6") == 0
    np.testing.assert_allclose(runs.losses("tim"), stored["losses"], rtol=1e-4)
