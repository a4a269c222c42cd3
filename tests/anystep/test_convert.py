"""`tim_convert`, from a tiny diffusion model of ε."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tim
from anystep import synthetic
from anystep.runs import build, read_config
from tests import runs
from tests.test_devices import assert_same_run, two_hosts

NOISE = np.random.default_rng(0).standard_normal((16, 8, 8, 1), np.float32)
LABELS = list(range(8)) * 2


@pytest.fixture(scope="module")
def parent(anystep, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("parent")
    fields = {"objective": "diffusion", "transport": "ddpm", "output": "direct", "sampler": "multistep"}
    network = "dit(width=32, depth=1, heads=2, patch=4, positions=True)"
    flags = runs.flags("tim_digits", workdir, **fields, network=network, steps=300, log_every=100, guidance=1.2)
    assert anystep(*flags) == 0
    return workdir


def converting(parent, workdir, **fields):
    fields = {"init_from": parent, "sample_every": 0, "log_every": 1, "steps": 4} | fields
    overrides = [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]
    return ["--config=tim_convert", f"--workdir={workdir}", *overrides]


def test_it_starts_as_the_model_was(anystep, parent, tmp_path):
    assert anystep(*converting(parent, tmp_path, steps=1, learning_rate=1e-30)) == 0
    before, after = tim.load(parent), tim.load(tmp_path)
    assert np.abs(before.predict(NOISE, 0.6, 0.1, LABELS) - before.predict(NOISE, 0.6, 0.6, LABELS)).max() > 0.01
    for r in 0.6, 0.1:
        np.testing.assert_allclose(
            after.predict(NOISE, 0.6, r, LABELS), before.predict(NOISE, 0.6, 0.6, LABELS), 0, 1e-5
        )
    old, new = (x.sample(LABELS, noise=NOISE, sampler="ddim", guidance=1) for x in (before, after))
    np.testing.assert_allclose(new, old, atol=1e-2)
    # Its paths are guided, so its samples need not be.
    assert after.run.config.top_noise > 0 and after.run.guidance == 1 and "guidance=1.2" in after.run.config.paths


def test_its_jumps_come_near_the_models_many_steps(anystep, parent, tmp_path):
    assert anystep(*converting(parent, tmp_path, steps=600, log_every=200, learning_rate=3e-3, sample_every=600)) == 0
    before, after = tim.load(parent), tim.load(tmp_path)
    wanted = before.sample(LABELS, noise=NOISE, steps=12)
    for steps in 1, 2, 4:
        old, new = (np.abs(x.sample(LABELS, noise=NOISE, steps=steps) - wanted).mean() for x in (before, after))
        assert new < 0.7 * old
    assert (tmp_path / "samples" / "latest.png").exists()


def test_it_resumes_exactly_without_its_parent(anystep, parent, tmp_path):
    copy, fields = shutil.copytree(parent, tmp_path / "parent"), {"schedule": "constant", "paths": "own(3, (1,), 1, 1)"}
    fields["condition_dropout"] = 0.0  # so that it cannot itself be guided, as its paths are
    assert anystep(*converting(copy, tmp_path / "whole", steps=40, **fields)) == 0
    assert anystep(*converting(copy, tmp_path / "parts", steps=21, **fields)) == 0
    shutil.rmtree(copy)
    assert anystep(*converting(copy, tmp_path / "parts", steps=30, **fields)) == 0
    assert anystep(f"--workdir={tmp_path / 'parts'}", "--config.steps=40") == 0
    assert runs.losses(tmp_path / "parts") == runs.losses(tmp_path / "whole")


def test_two_sharded_hosts_give_the_same_run(anystep, parent, tmp_path):
    hosts = two_hosts(converting(parent, tmp_path / "two", parallel="mesh(fsdp=2)"))
    assert anystep(*converting(parent, tmp_path / "one")) == 0
    for host in hosts:
        runs.finish(host)
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-2)


def test_it_goes_on_with_data_alone(anystep, parent, tmp_path, capsys):
    assert anystep(*converting(parent, tmp_path / "paths")) == 0
    assert anystep(*converting(tmp_path / "paths", tmp_path / "again")) == 2
    assert "convert the original" in capsys.readouterr().err
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(20, 12, 12, 3), dtype=np.uint8)):
        Image.fromarray(image).save(tmp_path / "photos" / f"{number}.png")
    assert anystep(*converting(tmp_path / "paths", tmp_path / "data", data__source=tmp_path / "photos")) == 0
    assert np.isfinite(runs.losses(tmp_path / "data", "derivative_norm")).all()
    assert tim.load(tmp_path / "data").run.config.top_noise == tim.load(tmp_path / "paths").run.config.top_noise


def test_made_up_batches_take_the_loss_on_data():
    pipeline = build(synthetic.assumed_run(read_config("tim_convert", {"data.image_size": 32})))
    assert (pipeline.period, pipeline.terms) == (4, {})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"init_from": ""}, "--config.init_from"),
        ({"objective": "diffusion"}, "no jumps"),
        ({"repa": "dinov2"}, "needs data"),
        ({"data__image_size": 16}, "its own size"),
        ({"data__flip": True}, "nothing reads data.flip"),
        ({"paths": "own(steps=4)"}, "a tuple"),
        ({"top_noise": 0.001}, "Raise it"),
    ],
)
def test_a_mistake_is_named(anystep, parent, tmp_path, capsys, fields, cause):
    assert anystep(*converting(parent, tmp_path / "run", **fields)) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()
