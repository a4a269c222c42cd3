"""The manual's route for many hosts, on real parts: TFDS, two SLURM tasks and a bucket."""

import io
import json
import re
import subprocess
from pathlib import Path

import gcsfs
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from tests import runs
from tests.pod.conftest import eventually

pytestmark = pytest.mark.pod

SRUN = "srun", "--ntasks=2", "--label", "--job-name=route", "anystep"
DATA, WORKDIR = "gs://bucket/shapes", "gs://bucket/run"
TRAIN = runs.flags("tim_folder", WORKDIR, data__source=DATA, data__image_size=8, batch_size=8, log_every=5)


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == status, done.stderr
    return done


def lines(bucket, path):
    return list(map(json.loads, bucket.cat(path).splitlines())) if bucket.exists(path) else []


def logged_steps(bucket):
    steps = []
    for name in sorted(bucket.ls(f"{WORKDIR}/tensorboard")):
        file = io.BytesIO(bucket.cat(name))
        while header := file.read(12):
            event = Event.FromString(file.read(int.from_bytes(header[:8], "little") + 4)[:-4])
            steps += [event.step for value in event.summary.value if value.tag == "loss"]
    return steps


def test_from_tfds_to_a_comparison(services, tmp_path):
    bucket = gcsfs.GCSFileSystem(token="anon", use_listings_cache=False)
    run("tfds", "build", Path(__file__).parent / "shapes", "--file_format=array_record", f"--data_dir={tmp_path}")

    assert "Add --coordinator=auto" in run(*SRUN, *TRAIN, status=2).stderr
    source = f"--config.data.source=tfds('shapes', data_dir='{tmp_path}')", "--config.data.image_size=8"
    prepared = run(*SRUN, "prepare", "--coordinator=auto", "--config=tim_folder", *source, f"--out={DATA}")
    assert prepared.stdout.count('"examples": {"train": 1100, "held_out": 300}') == 1
    assert "1024/1024" in prepared.stderr  # the first host's share

    with open(tmp_path / "log", "w") as log:
        endless = "--config.steps=100000", "--config.data.workers=1"
        job = subprocess.Popen([*SRUN, "--coordinator=auto", *TRAIN, *endless], stderr=log)
    eventually(lambda: job.poll() is not None or lines(bucket, f"{WORKDIR}/metrics.jsonl"), 300)
    run("scancel", "--name=route")  # which signals the data's workers too
    job.wait(300)
    eventually(lambda: not run("squeue", "--noheader").stdout, 200)
    saved = [int(mark.split("/")[-2]) for mark in bucket.glob(f"{WORKDIR}/checkpoints/*/commit_success.txt")]
    assert saved, (tmp_path / "log").read_text()

    last = saved[0] + 10
    resumed = run(
        *SRUN,
        "--coordinator=auto",
        f"--workdir={WORKDIR}",
        f"--config.steps={last}",
        "--config.data.workers=0",
        "--config.sample_every=1000",
    )
    assert f"Resuming from step {saved[0]}." in resumed.stderr
    expected = list(range(5, last + 1, 5))
    assert [line["step"] for line in lines(bucket, f"{WORKDIR}/metrics.jsonl")] == logged_steps(bucket) == expected
    assert bucket.exists(f"{WORKDIR}/samples/latest.png")

    evaluate = "evaluate", f"--workdir={WORKDIR}", "--steps=1,2", "--count=300"
    run(*SRUN, *evaluate, "--coordinator=auto")
    run("anystep", *evaluate)
    scores = [line["frechet"] for line in lines(bucket, f"{WORKDIR}/evaluations.jsonl")]
    assert len(scores) == 4
    np.testing.assert_allclose(scores[:2], scores[2:], rtol=1e-3)

    for _ in range(2):  # the second replaces the first
        run("anystep", "compare", f"--workdirs={WORKDIR}", "--out=gs://bucket/comparison")
    assert re.search(rf"\| +{last} \|", bucket.cat("gs://bucket/comparison/comparison.md").decode())
