"""The Python calls."""

import subprocess
import sys

import grain
import numpy as np
import pytest
from PIL import Image

import anystep
from anystep.runs import read_config
from common.errors import UserError
from configs import base
from input_pipeline import loader, opening
from input_pipeline.sources import arrays
from tests import runs

QUICK = runs.SMALL | {"network": runs.DIT, "batch_size": 8, "learning_rate": 0.02, "precision": "float32"}
PIXELS = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
FLOATS, LABELS = PIXELS / 127.5 - 1, np.arange(200) % 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("api")


@pytest.fixture(scope="module")
def model(folder):
    return anystep.train("tim_folder", folder / "arrays", data={"image": PIXELS, "label": LABELS}, **QUICK)


def first_batch(data, class_names=(), **fields):
    listing = arrays.listed(data, class_names)
    dataset = opening.open_dataset(read_config("tim_digits", arrays.fields_for(listing) | fields).data, listing=listing)
    return dataset.spec, next(loader.ordered_batches(dataset, 4))


def test_arrays_give_the_size_and_the_classes(model):
    assert model.run.data.class_names == ("0", "1", "2")
    assert model.sample([1, 2], steps=1).shape == (2, 8, 8, 3)


def test_an_own_config_keeps_its_size(tmp_path):
    config = base.tim(data={"image_size": 4}, **QUICK | {"steps": 1})
    assert anystep.train(config, tmp_path, {"image": PIXELS}).size == (4, 4)


def test_floats_from_a_grain_source_train_as_uint8_arrays_do(model, folder):
    source = grain.MapDataset.range(200).map(lambda i: {"image": FLOATS[i], "label": LABELS[i]})
    anystep.train("tim_folder", folder / "grain", data=source, **QUICK)
    np.testing.assert_allclose(runs.losses(folder / "grain"), runs.losses(folder / "arrays"), rtol=1e-4)


def test_floats_keep_their_precision_and_examples_may_be_pairs_of_any_size():
    assert first_batch({"image": np.full((9, 8, 8), -0.1234)})[1]["image"][0, 0, 0, 0] == pytest.approx(-0.1234)
    examples = [(Image.new("RGB", (8 + i, 9), "red"), name) for i, name in enumerate(["dog", "cat"] * 2)]
    spec, batch = first_batch(examples, **{"data.image_size": 8})
    assert spec.class_names == ("cat", "dog") and batch["label"].tolist() == [1, 0, 1, 0]
    assert batch["image"].shape == (4, 8, 8, 3) and (batch["image"] == (255, 0, 0)).all()
    padded = first_batch({"image": np.full((4, 4, 8), -0.5)}, **{"data.image_size": 8, "data.fit": "pad"})[1]["image"]
    assert padded[0, :, 0, 0].tolist() == [-1, -1, -0.5, -0.5, -0.5, -0.5, -1, -1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"image": PIXELS.astype(complex)}, "real numbers"),
        ({"image": FLOATS * np.nan}, "nan"),
        ({"image": PIXELS, "label": LABELS[:5]}, "one length"),
        ({"image": PIXELS, "labels": LABELS}, "labels"),
        ({"images": PIXELS}, "needs image"),
        ({"image": PIXELS, "label": np.eye(3)[LABELS]}, "one number or name"),
        ({"image": PIXELS, "label": LABELS - 1}, "from 0"),
        ({"image": np.moveaxis(PIXELS, -1, 1)}, "channels last"),
        ({"image": PIXELS, "label": 3}, "one length"),
        (grain.MapDataset.source(PIXELS).filter(lambda x: False), "filter"),
        (iter(PIXELS), "have a length"),
    ],
)
def test_wrong_data_is_refused_before_anything_is_written(data, words, tmp_path):
    with pytest.raises(UserError, match=words):
        anystep.train("tim_digits", tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()


def test_a_run_on_arrays_resumes_only_on_the_same_arrays(model, folder):
    with pytest.raises(UserError, match="anystep.train with the same data"):
        anystep.train(None, folder / "arrays", steps=5)
    with pytest.raises(UserError, match="changed"):
        anystep.train(None, folder / "arrays", {"image": PIXELS[::-1], "label": LABELS}, steps=5)
    assert anystep.train(None, folder / "arrays", {"image": PIXELS, "label": LABELS}, steps=5).step == 5


def test_a_run_on_arrays_is_scored_without_them(model, folder):
    (scores,) = anystep.evaluate(folder / "arrays", steps=1, count=16)
    assert scores["count"] == 16 and 4 < scores["protocol"]["reference_count"] < 20 and scores["frechet"] > 0


def test_noise_fixes_the_start(model):
    noise = np.random.default_rng(1).standard_normal((2, 8, 12, 3))
    images = [model.sample([1, 2], noise=noise, steps=1, seed=seed) for seed in (0, 1)]
    np.testing.assert_array_equal(*images)
    np.testing.assert_allclose(images[0], (noise - model.predict(noise, 1.0, 0.0, [1, 2])).clip(-1, 1), atol=1e-5)
    assert model.sample(1, noise=noise, steps=1).shape == model.sample(noise=noise, steps=1).shape == noise.shape
    with pytest.raises(UserError, match=r"\(3, 8, 12, 3\)"):
        model.sample([0, 1, 2], noise=noise)


@pytest.mark.parametrize("fields", [{}, {"method": "sdb", "sampler": "dbim"}, {"method": "sdb", "base_noise": 0.5}])
def test_a_bridge_trains_on_paired_arrays_and_takes_noise(fields, tmp_path):
    bridge = anystep.train("bridge_digits", tmp_path, {"image": FLOATS, "source": PIXELS[..., :1]}, **QUICK | fields)
    sources, noises = FLOATS[:2, ..., :1], np.random.default_rng(1).standard_normal((2, 2, 8, 8, 3))
    steps = 2 if fields else 1  # so that no sampler draws twice
    first, again, other = (
        bridge.translate(sources, steps=steps, noise=noises[i], seed=seed) for i, seed in ((0, 0), (0, 1), (1, 0))
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert "psnr" in anystep.evaluate(tmp_path, steps=steps, count=8)[0]


SCRIPT = """
import logging, os, signal, sys, warnings
import fsspec.config, jax, numpy as np
from jax._src import compilation_cache

NAMES = list(jax.config.values)

def settings():
    hooks = sys.unraisablehook, signal.getsignal(signal.SIGINT), compilation_cache.get_executable_and_time
    clu = [name for name in sys.modules if name.startswith("clu")]
    logs = list(logging.root.handlers), logging.root.level
    of_jax = {name: jax.config.values[name] for name in NAMES}
    return dict(os.environ), of_jax, dict(fsspec.config.conf), list(warnings.filters), logs, hooks, clu

jax.devices()
before = settings()
import anystep
data = {"image": np.zeros((8, 8, 8, 1), np.uint8)}
anystep.train("tim_digits", "run", data, **%r).sample(steps=1)
assert settings() == before, [pair for pair in zip(before, settings()) if pair[0] != pair[1]]
assert compilation_cache._cache is None and os.listdir(os.environ["ANYSTEP_CACHE"] + "/xla")
"""


def test_a_script_without_a_main_guard_trains_with_workers_and_keeps_its_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    monkeypatch.delenv("NO_GCE_CHECK")  # nothing here imports TFDS
    (tmp_path / "script.py").write_text(SCRIPT % (QUICK | {"data.workers": 1}))
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "4/4" in result.stderr and "was stopped" not in result.stderr, result.stderr
