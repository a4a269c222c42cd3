"""What the first release stored still opens whole. data/README.md says how the archive was made."""

import json
import re
import tarfile

import numpy as np
import pytest
from etils import epath

import bridge
import tim
from anystep.runs import read_config
from bridge import paths as bridge_paths
from bridge import samplers as bridge_samplers
from common.choices import parse
from common.storage import migration
from common.storage.workdir import read_run
from common.training.continuing import keeping_data_rules
from configs.base import FIELDS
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
    assert config.output == "image(floor=0.05)" and config.objective.startswith("improved(")


def test_a_released_run_resumes_from_its_stored_config_and_is_then_verified(stored, anystep):
    assert anystep("--workdir=tim", "--config.steps=6") == 0
    np.testing.assert_allclose(runs.losses("tim"), stored["losses"], rtol=1e-4)
    assert epath.Path("tim/checkpoints/6/checksums").exists() and epath.Path("tim/data.json.gz").exists()


def test_a_resumed_run_is_stored_as_version_2_with_the_arguments_it_had(stored, anystep):
    assert anystep("--workdir=bridge", "--config.steps=5") == 0
    written = json.loads(epath.Path("bridge/config.json").read_text())
    assert written["format_version"] == 2
    assert written["config"]["sampler"] == "sdb(eta=1.0, rho=0.0)"
    assert written["config"]["path"] == "linear(gamma_max=0.125, k=1.0)"


def test_the_command_that_began_a_released_run_keeps_its_rules_for_the_data(stored):
    config = read_config("bridge_folder", {})
    assert [keeping_data_rules(config, {}, epath.Path(name)).data.rules for name in ("bridge", "new")] == [1, 2]


def test_version_1_does_not_follow_todays_defaults(stored, monkeypatch):
    monkeypatch.setattr(bridge_paths.linear, "__defaults__", (0.9, 2.0))
    monkeypatch.setattr(bridge_samplers.sdb, "__defaults__", (0.1, 3.0))
    np.testing.assert_allclose(bridge.load("bridge").translate(stored["tim"], steps=3), stored["bridge"], atol=1e-4)


def test_the_migration_binds_every_argument_of_every_released_choice():
    """Each line of the file is a choice of version 1, with the signature that it had."""
    for line in (runs.ROOT / "tests" / "data" / "choices_v1.txt").read_text().splitlines():
        field, name, signature = line.split(" ", 2)
        needed = re.findall(r"(?:^|, )([a-z_]+)(?=,|$)", signature)
        given = f"{name}({', '.join('7' for _ in needed)})"
        expected = parse(f"{name}({re.sub(r'(^|, )([a-z_]+)(?=,|$)', lambda x: x[0] + '=7', signature)})", field)
        config = {"pipeline": "bridge", field: given, "data": {field: given}}
        migrated = migration.run_from_1(
            {"config": config | {"pipeline": "tim" if field in FIELDS["tim"] else "bridge"}}
        )
        found = parse(migrated["config"].get(field) or migrated["config"]["data"][field], field)
        later = found.kwargs if field == "network" else {}  # arguments that were added since
        assert found == expected._replace(kwargs=later | expected.kwargs), line


@pytest.mark.parametrize(
    ("objective", "sampler"),
    [
        ("improved", "overshoot(reach=3.0, shift=0.6, noise_scale=1.045)"),
        ("transition", "deterministic"),
        ("diffusion", "euler"),
        ("consistency", "phased(segments=1)"),
        ("pcm(segments=2)", "phased(segments=2)"),
    ],
)
def test_the_migration_settles_the_automatic_sampler(objective, sampler):
    config = {"pipeline": "tim", "objective": objective, "sampler": "auto", "data": {}}
    assert migration.run_from_1({"config": config})["config"]["sampler"] == sampler
