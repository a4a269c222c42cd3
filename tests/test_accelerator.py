"""Models learn in bfloat16 on the accelerator's path, which a CPU takes here too."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import tim
from tests import runs

TRAINING = {"precision": "bfloat16", "optimizer": "muon", "schedule": "linear(warmup=20)", "log_every": 100}


@pytest.mark.parametrize("derivative", ["jvp", "dde"])
def test_one_step_draws_the_digit_asked_for(derivative, accelerator, anystep, tmp_path, capsys):
    fields = {"network": "dit(width=32, depth=2, heads=2, patch=4, positions=True)", "derivative": derivative}
    assert anystep(*runs.flags("tim_digits", tmp_path, **TRAINING, **fields, steps=600, learning_rate=0.015)) == 0
    assert runs.losses(tmp_path, "skipped_steps")[-1] == 0
    digits, labels = load_digits(), np.arange(200) % 10
    images = tim.load(tmp_path).sample(labels.tolist(), steps=1).reshape(200, -1)
    assert SVC().fit(digits.data / 8 - 1, digits.target).score(images, labels) > 0.9
    assert images[labels == 3].std(0).mean() > 0.5 * (digits.data[digits.target == 3] / 8).std(0).mean()

    if derivative == "jvp":
        capsys.readouterr()
        assert anystep("derivatives", f"--workdir={tmp_path}", f"--out={tmp_path}/derivatives") == 0
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        errors = {row["epsilon"]: row["relative_error"] for row in rows if row["precision"] == "bfloat16"}
        assert 0 < errors[None] < 0.02 and 0 < errors[0.005] < 0.1
