"""`plan`, and what it shows of the programs that an H100 would run. These start real processes."""

import json
import math
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's compiler for GPUs is for Linux.")
DIT = "--config.network=dit(width=128, depth=1, heads=2, patch=4)"


def plan(*flags, **environment):
    command = [sys.executable, runs.ROOT / "main.py", "plan", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"XLA_FLAGS": ""} | environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def test_two_hosts_with_fsdp(tmp_path):
    sharded = "--config.parallel=mesh(fsdp=8)", "--config.accumulate=2", "--gpus=16"
    sharded += ("--config.data.image_size=96",)  # nine tokens, which cuDNN needs padded
    result = plan(
        "--config=tim_b4", DIT, "--config.repa=none", "--config.derivative=jvp", *sharded, f"--out={tmp_path}/plan"
    )
    assert result["fits"] and result["state_bytes"] < result["peak_memory_bytes"]
    assert result["floor_seconds_per_run"] == pytest.approx(100_000 * result["floor_seconds_per_step"])
    assert result["host_waits_per_step"] == 0 < result["collective_bytes_per_step"]
    train, sample = ((tmp_path / "plan" / f"{name}.hlo").read_text() for name in ("train", "sample"))
    # Forward: the r = t rows, the r < t rows, and the values' tangent. None is repeated for the gradient.
    kernels = re.findall(r'custom_call_target="planned__cudnn\$fmha(\w+)"', train)
    assert sorted(kernels) == ["Softmax"] * 3 + ["SoftmaxBackward"] * 2
    assert "__cudnn$fmhaSoftmax" in sample
    gathered = " ".join(line.partition(" all-gather")[0] for line in train.splitlines() if " all-gather" in line)
    assert "bf16[128,341]" in gathered and "f32[128,341]" not in gathered


def test_text_at_2048_px_never_holds_the_whole_scores(tmp_path):
    small = "--config.repa=none", "--config.model_guidance=none", "--config.data.buckets=((2048, 2048),)"
    network = DIT.replace("patch=4", "patch=1")
    assert (
        plan("--config=tim_t2i", network, *small, "--config.batch_size=8", f"--out={tmp_path}/plan")["batch_size"] == 2
    )
    shapes = set(re.findall(r"f\d+\[([\d,]+)\]", (tmp_path / "plan" / "train.hlo").read_text()))
    assert 4096 * 128 < max(math.prod(map(int, shape.split(","))) for shape in shapes) < 4096**2


def test_its_advice_makes_a_run_fit():
    flags = "--config=tim_folder", DIT, "--config.optimizer=adamw", "--config.objective=diffusion"
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.001"}
    refused = plan(*flags, **share)
    assert not refused["fits"] and refused["peak_memory_bytes"] > refused["usable_memory_bytes"] == 84_942_979
    assert plan(*flags, *shlex.split(refused["advice"].removeprefix("Set ").partition(", and")[0]), **share)["fits"]


def test_part_of_a_host_is_refused(anystep, capsys):
    assert anystep("plan", "--config=tim_b4", "--gpus=12") == 2
    assert "whole hosts" in capsys.readouterr().err


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="This machine has a GPU.")
def test_its_packages_leave_the_cpu_path_alone():
    script = """
import jax
from common import runtime
from common.networks.backend import allocator

runtime.configure_process()
print(jax.devices()[0].platform, bool(allocator._tuned))
"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=runs.ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("cpu True\n", "")
