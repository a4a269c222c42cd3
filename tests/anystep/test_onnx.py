"""ONNX models against the sampling that users call, on other inputs than an export's own check takes."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from etils import epath
from PIL import Image
from skimage import data as photographs

import anystep as api
from anystep import binding, runs
from anystep.commands import export
from anystep.onnx import resizing, shared, writing
from anystep.onnx.graphs import Builder, placeholder, typed
from bridge.shared import holes
from bridge.windows import Picture, all_of
from common.data import DataSpec, to_float
from common.storage import exports
from common.storage.workdir import Run
from common.values import Values
from configs import base
from tests.runs import DIT, ROOT, UNET

PHOTO = photographs.astronaut()
LOCAL = "local(channels=4, blocks=1)"


def stored(folder, config, data):
    """An export with seeded weights, of which none is zero."""
    pipeline, random = runs.build(Run(config, data)), np.random.default_rng(0)
    params = {name: 0.1 * random.standard_normal(x.shape, np.float32) for name, x in pipeline.blueprint.shapes.items()}
    exports.write_export(epath.Path(folder), binding.settled(pipeline), params, 0)
    return folder


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def shapes(session):
    return {x.name: x.shape for x in session.get_inputs()}


def computed(build, x):
    op, given = Builder(), placeholder(x.dtype, x.shape, "x")
    result = typed(op.Cast(build(op, given), to=1), np.float32, [None] * 4)
    result.name = "y"
    model = writing.ir.to_proto(op.model([given], [result]))
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    config = base.tim(network=DIT, precision="float32", sampler="stochastic", condition_dropout=0.1)
    return stored(tmp_path_factory.mktemp("onnx") / "classes", config, DataSpec(8, 8, 1, ("cat", "dog", "émeu")))


def test_classes_with_guidance_and_step_noise(classes, tmp_path, anystep, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 0)
    out = tmp_path / "x.onnx"
    assert anystep("export", f"--workdir={classes}", f"--out={out}", "--steps=3", "--guidance=2", "--size=8x12") == 0
    assert sorted(x.name for x in tmp_path.iterdir()) == ["x.onnx", "x.onnx.data"]
    session = onnxruntime.InferenceSession(out)
    assert shapes(session) == {"noise": ["batch", 8, 12, 1], "labels": ["batch"], "step_noise": [3, "batch", 8, 12, 1]}
    metadata = session.get_modelmeta().custom_metadata_map
    facts = [json.loads(metadata[key]) for key in ("class_names", "steps", "value_range")]
    assert facts == [["cat", "dog", "émeu"], 3, [[0, 255]]]

    # One step draws nothing more. Its file takes the place of both.
    monkeypatch.undo()
    api.export(classes, out, steps=1)
    assert [x.name for x in tmp_path.iterdir()] == ["x.onnx"]
    noise, labels = normal(5, 8, 8, 1), np.array([2, 0, 1, 1, 0])
    (images,) = onnxruntime.InferenceSession(out).run(["images"], {"noise": noise, "labels": labels})
    np.testing.assert_allclose(images, api.load(classes).sample(labels.tolist(), noise=noise, steps=1), atol=1e-4)

    changed = out.read_bytes().replace(b"cat", b"cow")
    out.write_bytes(changed)
    assert anystep("export", f"--workdir={classes}", f"--out={out}") == 2 and out.read_bytes() == changed


def test_a_residual_bridge_enlarges_any_size_and_the_example_runs_it(tmp_path):
    config = base.bridge(method="residual", network=LOCAL, detail_network=LOCAL, data={"fit": "patches"})
    config.loss_terms, config.precision = "lpips", "float32"
    folder = stored(tmp_path / "x4", config, DataSpec(16, 16, 3, source_channels=3, scale=4.0))
    api.export(folder, out := tmp_path / "x4.onnx")
    session, model = onnxruntime.InferenceSession(out), api.load(folder)
    for source in to_float(PHOTO[None, 100:115, 200:213]), np.tanh(normal(3, 9, 11, 3)):
        noise = normal(len(source), 4 * source.shape[1], 4 * source.shape[2], 3)
        (images,) = session.run(None, {"noise": noise, "source": source})
        np.testing.assert_allclose(images, model.translate(source, noise=noise), atol=1e-4)

    Image.fromarray(PHOTO[:10, :13]).save(tmp_path / "small.png")
    command = sys.executable, ROOT / "examples/translate_with_onnx.py", out, "small.png", "large.png"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert Image.open(tmp_path / "large.png").size == (52, 40)


def test_an_sdb_coloriser_works_in_blended_tiles(tmp_path):
    config = base.bridge(method="sdb", network=UNET, precision="float32", data={"fit": "patches"})
    folder = stored(tmp_path / "colour", config, DataSpec(8, 8, 3, source_channels=1, shared="luminance"))
    api.export(folder, out := tmp_path / "colour.onnx", steps=2)
    source, noise = to_float(PHOTO[None, 100:105, 200:227, :1]), normal(1, 5, 27, 3)
    (images,) = onnxruntime.InferenceSession(out).run(None, {"noise": noise, "source": source})
    np.testing.assert_allclose(images, api.load(folder).translate(source, noise=noise, steps=2), atol=1e-4)


def test_holes_are_found_as_on_the_host():
    images = np.stack([PHOTO[300:400, 100:220]] * 3)
    images[1, 10:14, 20:90] = images[1, 14:80, 20:23] = images[1, 90, 5] = 128
    images[2, np.random.default_rng(0).random((100, 120)) < 0.02] = 128
    expected = [holes(Picture(x, Values(), True), (100, 120), all_of((100, 120))) for x in images]
    data = DataSpec(8, 8, 3, source_channels=3, shared="unmasked")
    filled = computed(lambda op, x: shared.kept(op, data, op.Add(x, 9.0), x), to_float(images))
    assert np.array_equal(filled[..., :1] > 5, expected) and expected[1].any() and expected[2].any()


@pytest.mark.parametrize("scale", [0.5, 1.5, 3, 4])
@pytest.mark.parametrize("kind", ["bytes", "continuous", "ids"])
def test_sources_are_resized_as_pillow_does(scale, kind):
    values = Values() if kind == "bytes" else Values(kind, "float32", ranges=((0, 255),) * 3)
    picture, size = Picture(PHOTO[100:150, 200:274], values, True), (round(50 * scale), round(74 * scale))
    resized = computed(lambda op, x: resizing.resized(op, x, scale, values, True), values.scale(picture.pixels)[None])
    np.testing.assert_allclose(resized[0], picture.resized(size, all_of(size)), atol=1e-5)


def test_a_model_that_differs_is_not_written(classes, tmp_path, anystep, monkeypatch, capsys):
    monkeypatch.setattr(writing, "TOLERANCE", -1)
    assert anystep("export", f"--workdir={classes}", f"--out={tmp_path}/x.onnx", "--steps=1") == 2
    assert "differs from JAX" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_mistakes_are_named(classes, tmp_path, anystep, monkeypatch, capsys):
    def refusal(*flags, workdir=classes, out="x.onnx"):
        assert anystep("export", f"--workdir={workdir}", f"--out={tmp_path / out}", *flags) == 2
        return capsys.readouterr().err

    (tmp_path / "theirs.onnx").write_text("a model")
    (tmp_path / "other.onnx.data").write_text("weights")
    assert "did not write" in refusal(out="theirs.onnx") and "did not write" in refusal(out="other.onnx")
    assert "ends in .onnx" in refusal("--steps=2", out="folder")
    assert "Only a bridge" in refusal("--mean") and "multiples of 4" in refusal("--size=9x8")
    run = export.read_run(epath.Path(classes))
    with monkeypatch.context() as patch:
        patch.setattr(export, "read_run", lambda _: Run(run.config, dataclasses.replace(run.data, captioned=True)))
        assert "text model" in refusal()
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    assert ".[onnx]" in refusal()
