"""The same seed gives the same run on any devices. These start real processes."""

import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import tim
from tests import runs

CONFIGS = {
    "tim": {"config": "tim_digits"},
    "bridge": {"config": "bridge_digits", "method": "sdb", "network": runs.UNET, "dropout": 0.1, "base_noise": 0.5},
}


@pytest.fixture(scope="module", params=CONFIGS)
def single(request, anystep, tmp_path_factory):
    workdir = tmp_path_factory.mktemp(request.param)
    assert anystep(*runs.flags(workdir=workdir, **CONFIGS[request.param])) == 0
    return CONFIGS[request.param], workdir


def assert_same_run(ours, theirs, tolerance=1e-4):
    for name in "loss", "gradient_norm":
        np.testing.assert_allclose(runs.losses(ours, name)[:4], runs.losses(theirs, name), rtol=tolerance)


def two_hosts(arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--process_count=2"
    return [runs.start([*arguments, *cluster, f"--process_index={index}"], devices=2) for index in range(2)]


def test_eight_devices(single, tmp_path):
    fields, expected = single
    variants = [
        {"parallel": "mesh", "accumulate": 2, "remat": True},
        {"parallel": "pmap"},
        {"parallel": "mesh(fsdp=4)", "remat": "elementwise"},
    ]
    processes = [runs.start(runs.flags(workdir=tmp_path / str(i), **fields, **v), 8) for i, v in enumerate(variants)]
    for i, process in enumerate(processes):
        runs.finish(process)
        assert_same_run(tmp_path / str(i), expected)


def test_eight_devices_on_the_accelerators_path(anystep, tmp_path, accelerator, monkeypatch):
    """Weights and gradients travel in bfloat16."""
    fields = CONFIGS["tim"] | {"optimizer": "muon"}
    monkeypatch.setenv("ANYSTEP_BACKEND", "gpu")
    eight = runs.start(runs.flags(workdir=tmp_path / "eight", **fields, parallel="mesh(fsdp=4)", accumulate=2), 8)
    assert anystep(*runs.flags(workdir=tmp_path / "one", **fields)) == 0
    runs.finish(eight)
    assert_same_run(tmp_path / "eight", tmp_path / "one", 1e-2)


def test_sharded_muon_gives_the_same_weights(anystep, tmp_path):
    """Muon orthogonalises whole matrices, of which each device holds a quarter. A step moves a weight by about 2e-3."""
    fields = CONFIGS["tim"] | {"optimizer": "muon", "learning_rate": 0.01, "objective": "diffusion"}
    four = runs.start(runs.flags(workdir=tmp_path / "four", **fields, parallel="mesh(fsdp=4)"), 4)
    assert anystep(*runs.flags(workdir=tmp_path / "one", **fields)) == 0
    runs.finish(four)
    sharded, whole = (tim.load(tmp_path / name).params for name in ("four", "one"))
    for name in [name for name in whole if whole[name].ndim > 1]:  # Adam magnifies the rounding of a bias's gradient
        np.testing.assert_allclose(sharded[name], whole[name], atol=5e-5, err_msg=name)


def test_resuming_and_sampling_on_another_device_count(single, anystep, tmp_path):
    fields, expected = single
    assert anystep(*runs.flags(workdir=tmp_path / "run", **fields, steps=2)) == 0
    sample = "sample", f"--workdir={expected}", "--count=3"
    sampler = runs.start([*sample, f"--out={tmp_path}/eight.npz"], 8)
    runs.finish(runs.start(runs.flags(workdir=tmp_path / "run", **fields, parallel="mesh(fsdp=4)"), 8))
    assert_same_run(tmp_path / "run", expected)
    assert anystep(*sample, f"--out={tmp_path}/one.npz") == 0
    runs.finish(sampler)
    one, eight = (np.load(tmp_path / f"{name}.npz")["arr_0"].astype(int) for name in ("one", "eight"))
    np.testing.assert_allclose(one, eight, atol=1)


def test_two_hosts_stop_together_and_resume(single, tmp_path):
    fields, expected = single
    fields = fields | {"parallel": "pmap" if "method" in fields else "mesh(fsdp=4)", "steps": 100}
    first, second = two_hosts(runs.flags(workdir=tmp_path, **fields))
    runs.wait_until(lambda: runs.metrics(tmp_path), first)
    second.terminate()
    for host in first, second:
        runs.finish(host, 128 + signal.SIGTERM)
    assert (tmp_path / "checkpoints" / str(len(runs.metrics(tmp_path)))).exists()

    for host in two_hosts(runs.flags(workdir=tmp_path, **fields, sample_every=100)):
        runs.finish(host)
    assert runs.losses(tmp_path, "step") == list(range(1, 101))
    assert (tmp_path / "samples" / "latest.png").exists()
    assert_same_run(tmp_path, expected)


INSPECT = """
import jax
jax.config.update("jax_num_cpu_devices", 8)
from anystep.runs import build, read_config
from anystep import synthetic
from common.training.step import Trainer

def trainer(name, **fields):
    run = synthetic.assumed_run(read_config(name, {"data.image_size": 8, "optimizer": "adamw"} | fields))
    return run, Trainer(build(run))

for name, network, derivative in ("tim_digits", %r, "dde"), ("bridge_digits", %r, "jvp"):
    state = trainer(name, network=network, parallel="mesh(fsdp=4)")[1].initial_state()
    share = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    assert share < 1.01 / 4 * sum(x.nbytes for x in jax.tree.leaves(state)), name

    run, plain = trainer(name, network=network, derivative=derivative, accumulate=2)
    batch = plain.layout.put_batch(synthetic.made_up(synthetic.batch_shapes(run.data, plain.pipeline, 64)))
    program = plain.executable(0, plain.abstract_state, {}, batch).as_text()
    assert "all-reduce" in program
    assert not any(kind in program for kind in ("all-gather", "all-to-all", "collective-permute")), name
"""


def test_fsdp_splits_the_state_and_data_parallelism_gathers_nothing():
    script = INSPECT % (runs.DIT, runs.UNET)
    result = subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
