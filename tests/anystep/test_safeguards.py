"""Damaged, changed or misplaced files give the right result or one line, and cost no work."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from PIL import Image, PngImagePlugin

import bridge
from common.errors import UserError
from common.storage.workdir import read_run
from common.training import checksums
from input_pipeline import identity
from input_pipeline.sources.captions import read_caption, read_prompts
from input_pipeline.sources.metadata import read_rows
from tests import runs

FIELDS = {"data__source": "data", "data__image_size": 8, "batch_size": 4, "checkpoint_every": 2, "method": "sdb"}
FIELDS["data__degrade"] = "outlines"
TRAIN = runs.flags("bridge_folder", "run", **FIELDS)
SAMPLE = "sample", "--workdir=run", "--steps=1"
EVALUATE = "evaluate", "--workdir=run", "--steps=1", "--count=8"


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8), dtype=np.uint8)).save(path)


@pytest.fixture(scope="module")
def original(anystep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for number in range(16):
        draw(folder / "data" / ("train" if number < 8 else "val") / f"{number}.bmp", number)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert anystep(*TRAIN) == 0
        assert anystep("export", "--workdir=run", "--out=export") == 0
    return folder.rename(folder.with_name("moved"))


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    """A copy of a project, with its data, a run of four steps and an export."""
    shutil.copytree(original, tmp_path / "project", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def said(anystep, capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert anystep(*arguments) == status
        errors = capsys.readouterr().err
        return errors.splitlines()[-1] if status else errors

    return run


def edit_json(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def flip_a_bit(path, place):
    contents = bytearray(path.read_bytes())
    contents[int(place * len(contents))] ^= 4
    path.write_bytes(contents)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def test_a_checksum_changes_with_every_bit_and_with_order():
    bits = np.arange(6, dtype=np.uint32).reshape(2, 3)
    flipped = [bits ^ (np.uint32(1 << bit) * (bits == place)) for bit in range(32) for place in range(6)]
    assert len(set(checksums.of_arrays([x.view(np.float32) for x in (bits, bits[::-1].copy())]))) == 2
    assert checksums.of_arrays(bits)[0] not in checksums.of_arrays(flipped)


def test_a_flipped_bit_never_loads_as_other_weights(here):
    whole, file = bridge.load("run").params, largest_file(here / "run/checkpoints/4/ema")
    steps = []
    for place in np.linspace(0.05, 0.95, 6):
        flip_a_bit(file, place)
        model = bridge.load("run")
        steps.append(model.step)
        if model.step == 4:
            jax.tree.map(np.testing.assert_array_equal, model.params, whole)
        flip_a_bit(file, place)
    assert 2 in steps
    flip_a_bit(here / "export/weights.safetensors", 0.9)
    with pytest.raises(UserError, match="not as it was written"):
        bridge.load("export")


@pytest.mark.parametrize("damage", ["cut", "empty"])
def test_training_falls_back_and_repeats_the_lost_steps(damage, here, said):
    losses, newest = runs.losses("run"), here / "run/checkpoints/4"
    if damage == "cut":
        os.truncate(largest_file(newest / "state"), 100)
    else:
        shutil.rmtree(newest)
        newest.mkdir()
    assert "Using step 2 instead" in said(*TRAIN)
    assert runs.losses("run") == losses and bridge.load("run").step == 4
    assert (here / "run/checkpoints/4.damaged").exists()


def test_with_no_sound_checkpoint_nothing_is_touched(here, said):
    for step in "24":
        os.truncate(largest_file(here / "run/checkpoints" / step / "ema"), 100)
    for command in TRAIN, (*SAMPLE, "--out=x.npz"):
        assert "No other is sound" in said(*command, status=2)
    assert sorted(os.listdir("run/checkpoints")) == ["2", "4"]


def test_an_edited_config_is_refused_and_the_stored_one_resumes(here, said):
    assert "--config.batch_size=4" in said(*TRAIN, "--config.batch_size=8", status=2)
    assert "at step 4 already" in said("--workdir=run", "--config.sampler=dbim", "--config.steps=3")
    assert (read_run("run").config.sampler, read_run("run").config.steps) == ("dbim(eta=0.0, order=1)", 4)


def test_init_from_brings_its_network(here, said):
    flags = [
        flag for flag in runs.flags("bridge_folder", "tuned", **FIELDS) if "network" not in flag and "sdb" not in flag
    ]
    said(*flags, "--config.init_from=export")
    assert (read_run("tuned").config.network, read_run("tuned").config.method) == (
        read_run("run").config.network,
        "sdb",
    )
    shutil.rmtree("export")
    assert "at step 4 already" in said(*flags, "--config.init_from=export")


def test_replaced_data_is_named_and_can_be_accepted(here, said):
    for number in range(7):
        draw(here / f"data/train/{number}.bmp", 100 + number)
    (here / "data/train/7.bmp").rename(here / "data/train/new.bmp")
    assert "1 added (new); 1 removed (7); 7 changed (0, 1, 2 and 4 more)" in said(*TRAIN, status=2)
    said(*TRAIN, "--accept_changed_data")
    (here / "data").rename(here / "elsewhere")
    assert "no longer there" in said("--workdir=run", status=2)
    said("--workdir=run", "--config.data.source=elsewhere")
    draw(here / "elsewhere/val/back.bmp", 0)
    assert "were trained on: back" in said(*EVALUATE, status=2)


def test_trained_images_are_not_scored_as_held_out(here, said):
    (here / "data/train/0.bmp").rename(here / "data/val/renamed.bmp")
    assert "were trained on: renamed" in said(*EVALUATE, status=2)
    said(*EVALUATE, "--accept_changed_data")


def test_past_the_digested_examples_a_moved_name_is_known(here, said, monkeypatch):
    monkeypatch.setattr(identity, "DIGESTED", 0)
    os.remove("run/data.json.gz")
    said(*TRAIN)
    (here / "data/train/0.bmp").rename(here / "data/val/0.bmp")
    assert "were trained on: 0" in said(*EVALUATE, status=2)


def test_a_relative_source_starts_where_training_did(here, said, tmp_path, monkeypatch):
    said(*TRAIN)
    for split in "train", "val":
        draw(tmp_path / "data" / split / "other.bmp", 50 + len(split))
    monkeypatch.chdir(tmp_path)
    command = "sample", "--workdir=project/run", "--steps=1", "--out=out"
    said(*command)
    assert len(list(tmp_path.glob("out/*.png"))) == 8
    shutil.rmtree(here / "data")
    assert "8 removed" in said(*command, status=2)


def test_an_export_names_no_folder_to_read(here, said):
    for command in ("sample", "--out=out"), ("evaluate",), ("evaluate", "--reference=data"):
        assert "not read on its word" in said(*command, "--workdir=export", status=2)
    named = "sample", "--workdir=export", "--out=out", "--steps=1", "--config.data.source=data"
    said(*named)
    edit_json(here / "export/config.json", lambda x: x["config"]["data"].update(layout="side_by_side('PATH/..')"))
    assert "reads outside PATH" in said(*named, status=2)


def test_sources_and_edits_are_never_replaced(here, said):
    translate = *SAMPLE, "--sources=data/val", "--out=data/val/out"
    for _ in range(2):
        said(*translate)
    assert len(list(here.glob("data/val/out/**/*.png"))) == 8
    (here / "link.png").symlink_to(here / "data/val/out/8.png")
    for source in "data/val/out/8.png", "data/val/out", "link.png":
        assert "would replace the source" in said(*SAMPLE, f"--sources={source}", "--out=data/val/out", status=2)
    Image.open("data/val/out/9.png").rotate(90).save("data/val/out/9.png")
    assert "9.png has been changed" in said(*translate, status=2)
    for manifest in "{", "[]", '{"files": 3}':
        (here / "data/val/out/.anystep.json").write_text(manifest)
        assert "damaged" in said(*translate, status=2)


def test_one_picture_and_an_archive_in_capitals(here, said):
    one = *SAMPLE, "--sources=data/val/8.bmp", "--out=one.png"
    for command in one, one, (*SAMPLE, "--out=X.NPZ"), (*SAMPLE, "--out=all.png"):
        said(*command)
    images, picture = np.load("X.NPZ")["arr_0"], Image.open("one.png")
    assert picture.size == (8, 8)
    np.testing.assert_array_equal(np.asarray(Image.open("all.png"))[10:18, :8], images[3, ..., 0])
    kept = PngImagePlugin.PngInfo()
    kept.add_text("Software", picture.info["Software"])
    picture.rotate(90).save("one.png", pnginfo=kept)
    assert "has been changed" in said(*one, status=2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x["config"].pop("network"), "config.network is missing"),
        (lambda x: x["config"]["data"].update(flop=1), "config.data.flop is an unknown key"),
        (lambda x: x["config"].update(steps="many"), "config.steps must be positive and whole"),
        (lambda x: x["config"].update(pipeline=[]), "config.pipeline"),
        (lambda x: x["config"].update(network="dit(16, 1000000, 2)"), "depth is past the limit"),
        (lambda x: x["data"].update(height=None), "data.height is missing or unknown, or has the wrong type"),
        (lambda x: x["data"].update(height=10**9), "limit"),
        (lambda x: x.pop("data"), "data is missing"),
        (lambda x: x.update(config=json.loads("[" * 500 + "]" * 500)), "nested too deeply"),
    ],
)
def test_a_wrong_stored_config_is_named(change, words, here, said):
    edit_json(here / "export/config.json", change)
    assert words in said("sample", "--workdir=export", "--sources=data", "--out=out", status=2)


def test_nuls_in_the_metrics_lose_only_their_own_line(here, said):
    lines = (here / "run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    (here / "run/metrics.jsonl").write_bytes(lines[0] + lines[1][:20] + b"\0" * 99 + b"".join(lines[2:]))
    said(*TRAIN, "--config.steps=5")
    assert runs.losses("run", "step") == [1, 3, 4, 5]


def test_a_link_to_itself_is_a_bad_file(here, said):
    (here / "data/val/loop.png").symlink_to("loop.png")
    assert "loop.png" in said(*TRAIN)
    assert "loop.png" in said(*SAMPLE, "--sources=data/val", "--out=out", status=2)
    assert "loop.png" in said("evaluate", "--samples=data/val", "--reference=data/train", status=2)


@pytest.mark.parametrize("read", [read_caption, read_prompts, lambda path: list(read_rows(path))])
def test_a_gigabyte_of_text_is_refused_unread(read, tmp_path):
    (tmp_path / "text").write_text("a" * 2**21)
    os.truncate(tmp_path / "text", 2**30)
    with pytest.raises(UserError, match="past the limit"):
        read(epath.Path(tmp_path / "text"))


def test_weights_that_are_not_finite_are_not_exported(here, said):
    weights = safetensors.numpy.load_file("export/weights.safetensors")
    safetensors.numpy.save_file(weights | {"head.bias": weights["head.bias"] * np.nan}, "export/weights.safetensors")
    assert "head.bias are not finite" in said("export", "--workdir=export", "--out=again", status=2)
    assert not (here / "again").exists()


def test_ctrl_c_stops_between_two_network_calls(here, monkeypatch):
    model, calls = bridge.load("run"), []
    sampler = model.samplers.compiled(None, (8, 8))

    def leg(*arguments, compiled=sampler.leg):
        calls.append(arguments[5])
        if len(calls) == 3:
            raise KeyboardInterrupt  # as Python does once it has control
        return compiled(*arguments)

    monkeypatch.setattr(sampler, "leg", leg)
    with pytest.raises(KeyboardInterrupt):
        model.translate(np.zeros((1, 8, 8, 1)), steps=100_000)
    assert [round(100_000 * float(knobs.end - knobs.begin)) for knobs in calls] == [1, 1, 1]


def test_a_cut_entry_of_the_compilation_cache_is_replaced(tmp_path):
    script = """
import jax
from common import runtime

with runtime.cached_compilation(), jax._src.config.persistent_cache_min_compile_time_secs(0):
    print(jax.jit(lambda x: x + 1)(1))
"""

    def run():
        environment = os.environ | {"ANYSTEP_CACHE": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], cwd=runs.ROOT, env=environment, capture_output=True)
        assert (done.stdout, done.stderr) == (b"2\n", b"")
        return largest_file(tmp_path)

    os.truncate(run(), 50)
    assert run().stat().st_size > 50
