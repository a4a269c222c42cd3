"""Tiny runs, in this process or in real ones."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SMALL = {"steps": 4, "batch_size": 64, "log_every": 1, "sample_every": 0, "schedule": "constant", "optimizer": "adamw"}
DIT = "dit(width=16, depth=1, heads=2, patch=4)"
UNET = "unet(channels=8, multipliers=(1,), blocks=1, groups=2)"


def flags(config, workdir, **fields):
    fields = SMALL | {"network": DIT} | fields
    overrides = [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]
    return [f"--config={config}", f"--workdir={workdir}", *overrides]


def start(arguments, devices=1, **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, ROOT / "main.py", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0):
    try:
        errors = process.communicate(timeout=400)[1]
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors


def metrics(workdir):
    path = Path(workdir) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(workdir, name="loss"):
    return [line[name] for line in metrics(workdir)]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)
