"""Nothing is lost to a kill, a full disk, a second trainer or a divergence. These start real processes."""

import resource
import signal

import jax
import numpy as np
import pytest
from etils import epath

import tim
from common.errors import UserError
from common.storage import lock
from common.storage.jsonl import append_line, read_lines
from tests import runs

LONG = {"steps": 600, "log_every": 7, "checkpoint_every": 100}


def checkpoints(workdir):
    return sorted(int(entry.name) for entry in (workdir / "checkpoints").glob("*") if entry.name.isdecimal())


def test_a_killed_run_is_bit_identical_to_an_unbroken_one(anystep, tmp_path, capsys):
    assert anystep(*runs.flags("tim_digits", tmp_path / "unbroken", **LONG)) == 0
    workdir = tmp_path / "broken"
    arguments = runs.flags("tim_digits", workdir, **LONG)

    process = runs.start(arguments)
    runs.wait_until(lambda: runs.metrics(workdir), process)
    process.send_signal(signal.SIGSTOP)
    assert anystep(*arguments) == 2
    assert "Another process" in capsys.readouterr().err
    process.terminate()
    process.send_signal(signal.SIGCONT)
    runs.finish(process, 128 + signal.SIGTERM)
    assert checkpoints(workdir)[-1] >= runs.metrics(workdir)[-1]["step"]

    def saving():
        return any("tmp" in entry.name for entry in (workdir / "checkpoints").iterdir())

    for moment in saving, lambda: runs.metrics(workdir)[-1]["step"] > 350:
        process = runs.start(arguments)
        runs.wait_until(moment, process)
        process.kill()
        runs.finish(process, -signal.SIGKILL)
    assert anystep(*arguments) == 0

    for name in "step", "loss", "gradient_norm":
        assert runs.losses(workdir, name) == runs.losses(tmp_path / "unbroken", name)
    jax.tree.map(np.testing.assert_array_equal, tim.load(workdir).params, tim.load(tmp_path / "unbroken").params)
    assert checkpoints(workdir) == [500, 600]


def test_a_save_that_runs_out_of_space_keeps_the_last_checkpoint(anystep, tmp_path):
    assert anystep(*runs.flags("tim_digits", tmp_path, keep_checkpoints=1)) == 0
    arguments = runs.flags("tim_digits", tmp_path, keep_checkpoints=1, steps=6)
    process = runs.start(arguments)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))  # writes past this size fail
    assert "earlier checkpoints are intact" in runs.finish(process, 2)
    assert checkpoints(tmp_path) == [4]
    assert anystep(*arguments) == 0
    assert runs.losses(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


def test_a_divergence_stops_with_the_last_good_checkpoint(anystep, tmp_path, capsys):
    assert anystep(*runs.flags("tim_digits", tmp_path)) == 0
    assert anystep(*runs.flags("tim_digits", tmp_path, steps=40, learning_rate=1e30, checkpoint_every=1)) == 2
    assert "not finite" in capsys.readouterr().err.splitlines()[-1]
    assert runs.metrics(tmp_path)[-1]["skipped_steps"] == 9
    assert tim.load(tmp_path).step == 4
    assert anystep(*runs.flags("tim_digits", tmp_path, steps=8)) == 0
    assert np.isfinite(runs.losses(tmp_path)).all() and runs.metrics(tmp_path)[-1]["skipped_steps"] == 0


def test_another_programs_folder_is_left_alone(anystep, tmp_path):
    (tmp_path / "config.json").write_text('{"theirs": 1}')
    assert anystep(*runs.flags("tim_digits", tmp_path)) == 2
    assert (tmp_path / "config.json").read_text() == '{"theirs": 1}'


def test_a_lease_excludes_the_living_and_not_the_dead(tmp_path):
    path = epath.Path(tmp_path) / ".lock"
    path.write_text("left by a killed run")
    with lock.lease(path, heartbeat=0.2), pytest.raises(UserError, match="Another"), lock.lease(path, heartbeat=0.5):
        pass
    assert not path.exists()


def test_a_line_cut_short_is_dropped(tmp_path):
    path = epath.Path(tmp_path) / "lines.jsonl"
    path.write_text('{"step": 1}\n{"ste')
    append_line(path, {"step": 2})
    assert read_lines(path) == [{"step": 1}, {"step": 2}]
