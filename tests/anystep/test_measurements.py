"""Measurements through the commands and the Python calls, on two tiny runs."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import tifffile
from etils import epath
from PIL import Image

import anystep as library
from anystep import data
from anystep.runs import read_config
from bridge import likeness
from common.errors import UserError
from common.evaluation.features import _for_any_channels, pyramid
from common.storage import migration
from common.storage.workdir import read_run
from common.values import Values
from tests import runs

RANDOM = np.random.default_rng(0)
QUICK = runs.SMALL | {"network": runs.DIT, "batch_size": 8, "steps": 2, "precision": "float32"}
SCANS = RANDOM.integers(4096, size=(24, 8, 8), dtype=np.uint16)
SCANS[:, 0, :2] = 0, 4095
LINES = np.where(SCANS > 3600, 2000, -1000).astype(np.int16)
BANDS = RANDOM.uniform(size=(100, 8, 8, 5)).astype(np.float32) * (1, 10, 100, 1000, 0) + 3


def write_scans(folder, scans):
    folder.mkdir(parents=True)
    for number, scan in enumerate(scans):
        Image.fromarray(scan).save(folder / f"{number:02d}.png")
    return folder


def write_pairs(folder, scans):
    write_scans(folder / "target", scans), (folder / "source").mkdir()
    for number, lines in enumerate(LINES[: len(scans)]):
        tifffile.imwrite(folder / "source" / f"{number:02d}.tif", lines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measurements")
    write_pairs(folder / "data" / "train", SCANS[:16]), write_pairs(folder / "data" / "val", SCANS[16:])
    return folder


@pytest.fixture(scope="module")
def bridge(folder):
    return library.train("bridge_folder", folder / "bridge", folder / "data", **QUICK | {"data.image_size": 8})


@pytest.fixture(scope="module")
def tim(folder):
    return library.train("tim_folder", folder / "tim", {"image": BANDS}, **QUICK)


def scores(anystep, capsys, *flags):
    assert anystep("evaluate", *flags) == 0
    return json.loads(capsys.readouterr().out)


def test_inspect_gives_each_sides_range_in_the_files_units(folder, anystep, capsys):
    flags = "--config=bridge_folder", f"--config.data.source={folder / 'data'}", f"--out={folder / 'sheet.png'}"
    assert anystep("inspect", *flags, "--config.data.image_size=12") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["value_range"], report["source_value_range"]) == ([[0, 4095]], [[-1000, 2000]])


def test_a_bridge_writes_its_targets_format_type_and_units(bridge, folder, anystep, caplog):
    expected = (bridge.translate(LINES[:8, ..., None], steps=1)[..., 0] + 1) / 2 * 4095
    for out in "out", "out", "out.npz", "out.png":
        flags = f"--workdir={folder / 'bridge'}", f"--sources={folder / 'data/val/source'}", f"--out={folder / out}"
        assert anystep("sample", *flags, "--steps=1") == 0
    written = np.stack([Image.open(file) for file in sorted((folder / "out").glob("*.png"))])
    assert written.dtype == np.uint16 and "unlike" not in caplog.text
    np.testing.assert_allclose(written, expected, atol=0.51)
    np.testing.assert_array_equal(np.load(folder / "out.npz")["arr_0"][..., 0], written, strict=True)
    in_units = bridge.translate(LINES[:8].astype(float), steps=1, own_units=True)
    np.testing.assert_array_equal(in_units[..., 0], written, strict=True)


def test_sources_unlike_the_training_ones(bridge, caplog):
    sources = LINES[:8, ..., None]
    bridge.translate(1000 - sources, steps=1)
    assert caplog.text.count("inverted") == 1
    assert bridge.untouched(sources[0] + 300).max() == pytest.approx(1.2)
    for wrong, fix in (sources * 10, "another scale"), (sources * 1.0, "own_units=True"), (sources > 0, "uint8"):
        with pytest.raises(UserError, match=fix):
            bridge.translate(wrong)


def test_a_picture_model_tells_its_sources_apart():
    white_lines = np.where(LINES[..., None] > 0, 1.0, -1.0)
    usual = likeness.statistics(white_lines)
    for source, words in (
        (-white_lines[0], "inverted"),
        ((white_lines[0] + 1) / 2, r"[0, 1]"),
        (-np.ones((8, 8, 1)), "contrast"),
    ):
        assert words in likeness.difference(source, usual, Values())[0]
    assert not any(likeness.difference(source, usual, Values()) for source in white_lines)


def test_scores_are_on_the_stored_range(bridge, folder, anystep, capsys):
    result = scores(anystep, capsys, f"--workdir={folder / 'bridge'}", "--steps=1", "--count=8")
    made = bridge.translate(LINES[[0, 4]].repeat(4, 0)[..., None], steps=1, own_units=True)[..., 0]
    error = np.mean((made - SCANS[[16, 20]].repeat(4, 0).astype(float)) ** 2)
    assert result["psnr"] == pytest.approx(10 * np.log10(4095**2 / error), abs=1e-3)
    assert result["protocol"]["value_range"] == [[0, 4095]]


def test_a_perfect_answer_in_8_bits_is_not_perfect(folder, anystep, capsys):
    rounded = ((SCANS[16:] / 4095 * 255).round() / 255 * 4095).round().astype(np.uint16)
    flags = f"--samples={write_scans(folder / 'rounded', rounded)}", f"--reference={folder / 'data/val/target'}"
    errors = np.mean((rounded - SCANS[16:].astype(float)) ** 2, (1, 2))
    assert scores(anystep, capsys, *flags)["psnr"] == pytest.approx(10 * np.log10(4095**2 / errors).mean(), abs=1e-3)
    wide = scores(anystep, capsys, *flags, "--config.data.value_range=0,65535")
    assert wide["psnr"] == pytest.approx(10 * np.log10(65535**2 / errors).mean(), abs=1e-2)


def test_masks_of_0_and_1_are_scored_on_that_range(tmp_path, anystep, capsys):
    masks = np.zeros((8, 8, 8), np.uint8)
    masks[:, :4] = 1
    flags = f"--samples={write_scans(tmp_path / 'a', 1 - masks)}", f"--reference={write_scans(tmp_path / 'b', masks)}"
    assert scores(anystep, capsys, *flags)["psnr"] == pytest.approx(0)


def test_a_reference_may_hold_only_mu_and_sigma(tmp_path, anystep, capsys):
    images = RANDOM.integers(256, size=(40, 2, 2, 1), dtype=np.uint8)
    features = images.reshape(40, 4) / 127.5 - 1
    np.savez(tmp_path / "x.npz", images)
    np.savez(tmp_path / "stats.npz", mu=features.mean(0) + 0.5, sigma=np.cov(features.T))
    flags = f"--samples={tmp_path / 'x.npz'}", f"--reference={tmp_path / 'stats.npz'}"
    result = scores(anystep, capsys, *flags)
    assert result["frechet"] == pytest.approx(4 * 0.5**2, abs=1e-5) and not result.keys() & {"kid", "precision"}
    assert result["protocol"]["reference_statistics"] == "stored" and result["protocol"]["value_range"] == [[0, 255]]
    assert anystep("evaluate", *flags, "--features=pyramid") == 2
    assert "statistics of 4 features" in capsys.readouterr().err


def test_five_channels_from_python(tim, folder, anystep):
    low, high = np.transpose(tim.run.data.values.ranges)
    np.testing.assert_allclose(high, (4, 13, 103, 1003, 3), rtol=1e-2)
    expected = low + (tim.sample(count=4, steps=1) + 1) / 2 * (high - low)
    np.testing.assert_allclose(tim.sample(count=4, steps=1, own_units=True), expected, rtol=1e-5)
    for out in "bands", "bands.png":
        assert anystep("sample", f"--workdir={folder / 'tim'}", f"--out={folder / out}", "--steps=1", "--count=4") == 0
    np.testing.assert_allclose(np.load(folder / "bands" / "000000.npy"), expected[0], rtol=1e-5)
    assert Image.open(folder / "bands.png").mode == "RGB"
    kept = data.of_run(tim.run, folder / "tim", (), "held_out")
    batch = kept.finish(kept.fetch(np.array([0]), (8, 8), None)[0])
    np.testing.assert_allclose(tim.run.data.values.restore(batch["image"])[0], BANDS[int(kept.name(0))], atol=1e-3)


def test_the_pyramid_tells_which_channel_has_detail():
    image = np.zeros((16, 16, 5), np.float32)
    image[::2, :, 3] = 0.01
    features = next(pyramid().embed([image]))["features"].reshape(32, 5)
    assert not features[:, [0, 1, 2, 4]].any()
    np.testing.assert_allclose(features[:20, 3], [0.005] * 16 + [4 * 0.005] * 4, rtol=0.1)


def ranges_for_training(folder, workdir, source, earlier, **fields):
    config = read_config("bridge_folder", {"data.source": str(source), "data.image_size": 8} | fields)
    train, held_out, _ = data.for_training(config, epath.Path(folder / workdir), False, True, None, earlier)
    assert train.spec == held_out.spec
    return train.spec.values.ranges


def test_resuming_keeps_the_range_and_fine_tuning_keeps_it_if_it_fits(bridge, folder):
    write_pairs(folder / "dimmer", SCANS // 2), write_pairs(folder / "brighter", SCANS * 2)
    assert ranges_for_training(folder, "bridge", folder / "brighter", bridge.run) == ((0, 4095),)
    assert ranges_for_training(folder, "tuned", folder / "dimmer", bridge.run) == ((0, 4095),)
    assert ranges_for_training(folder, "tuned", folder / "brighter", bridge.run) == ((0, 8190),)


def test_a_run_of_format_1_reads_deep_files_as_it_did(bridge, folder):
    stored = json.loads((folder / "bridge" / "config.json").read_text())
    spec = {name: x for name, x in stored["data"].items() if "values" not in name and "statistics" not in name}
    old = bridge.run.data.from_json(migration.spec_from_1(spec))
    config = read_config("tim_folder", {"data.source": str(folder / "data/val/target"), "data.image_size": 8})
    train = data.opening.open_dataset(config.data, known=old)
    np.testing.assert_array_equal(
        train.fetch(np.arange(8), (8, 8), None)[0]["image"][..., 0], (SCANS[16:] / 257).round()
    )


@pytest.mark.parametrize("damage", [{"format": "../x"}, {"dtype": "O"}, {"ranges": [[0, 1]] * 2}, {"ids": [["a"]]}])
def test_damaged_values_are_refused(bridge, folder, tmp_path, damage):
    stored = json.loads(epath.Path(shutil.copy(folder / "bridge" / "config.json", tmp_path)).read_text())
    stored["data"]["values"] |= damage
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="config.json"):
        read_run(tmp_path)


def test_a_network_for_pictures_sees_other_channels_one_by_one():
    def apply(params, images):
        assert images.shape[-1] in (1, 3)
        return {"features": images.max((1, 2))}

    features = _for_any_channels(apply)({}, BANDS[:2].astype(np.float32))["features"]
    np.testing.assert_allclose(features[:, 0], BANDS[:2].max((1, 2)).mean(-1), rtol=1e-6)


def test_floats_up_to_255_are_refused_by_a_picture_model_with_the_fix(bridge, monkeypatch):
    pictures = bridge.run.data.with_values({"source": Values()})
    monkeypatch.setattr(bridge, "run", dataclasses.replace(bridge.run, data=pictures))
    lines = np.where(LINES[:8, ..., None] > 0, np.uint8(255), np.uint8(0))
    with pytest.raises(UserError, match="from 0 to 255.*sources / 127.5 - 1"):
        bridge.translate(lines * 1.0)
    np.testing.assert_array_equal(bridge.translate(lines, steps=1), bridge.translate(lines / 127.5 - 1, steps=1))
