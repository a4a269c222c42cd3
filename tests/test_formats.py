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


def begin(folder, name, fields):
    run = Run(setup.read_config(name, fields), DataSpec(28, 28, 1))
    (folder / "checkpoints" / "1").mkdir(parents=True)
    write_run(epath.Path(folder), run)
    return run.config


def continued(folder, name, flags):
    return superseded.keep(setup.read_config(name, flags), flags, epath.Path(folder))


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.parametrize("flags", [{}, {"data.source": "prepared"}])
def test_a_shipped_config_resumes_its_released_run(name, flags, tmp_path):
    released = begin(tmp_path, name, RELEASED_RECIPE | RELEASED[name] | flags)
    assert continued(tmp_path, name, flags) == released


@pytest.mark.parametrize("flags", [{"steps": 7}, {"steps": 10_000}, {"guidance": 1.08, "learning_rate": 5e-3}])
def test_a_flag_wins_over_a_released_default_even_if_it_is_todays(flags, tmp_path):
    fields = RELEASED_RECIPE | RELEASED["tim_fashion"]
    begin(tmp_path, "tim_fashion", fields)
    assert continued(tmp_path, "tim_fashion", flags) == setup.read_config("tim_fashion", fields | flags)


def test_a_run_of_today_is_not_taken_for_a_released_one(tmp_path):
    begin(tmp_path, "tim_fashion", {"steps": 4000})
    assert continued(tmp_path, "tim_fashion", {}).steps == 10_000


@pytest.mark.parametrize(("first", "output"), [({}, "image"), ({"output": "image"}, "bounded")])
def test_the_rest_of_a_sweep_has_the_defaults_that_it_began_with(first, output, anystep, tmp_path):
    (tmp_path / "sweep.py").write_text(f"def get_sweep(): return { {'a': first, 'b': {'ema': 0.9}} }")
    assert anystep(*runs.flags("tim_digits", tmp_path / "a_seed_0", output="image")) == 0
    flags = runs.flags("tim_digits", tmp_path, evaluate_count=200, evaluate_steps=1)
    assert anystep("sweep", f"--sweep={tmp_path}/sweep.py", *flags) == 0
    assert read_run(tmp_path / "b_seed_0").config.output == output
