import json

import numpy as np
import pytest
from PIL import Image

from anystep.runs import read_config
from common.reporting import lettering
from input_pipeline import loader, opening


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Each channel has its own range, and the held-out images lie outside it."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name in "cat/train/a", "cat/train/b", "dog/train/c", "dog/test/d":
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers((10, 20, 30), (41, 51, 61), (96, 96, 3), np.uint8) + np.uint8(100 * ("test" in name))
        Image.fromarray(pixels).save(tmp_path / "pets" / f"{name}.png")
    (tmp_path / "pets/dog/train/empty.jpg").touch()
    (tmp_path / "pets/breeds.csv").touch()
    return {"data.source": "pets", "data.image_size": "96"}


@pytest.fixture
def inspect(anystep, capsys):
    def run(fields, *flags, config="tim_folder", status=0):
        overrides = [f"--config.{name}={value}" for name, value in fields.items()]
        assert anystep("inspect", f"--config={config}", *overrides, *flags) == status
        out, errors = capsys.readouterr()
        return json.loads(out or "null"), errors

    return run


def test_the_report(pets, inspect):
    report, said = inspect(pets)
    (bad,), notes = report.pop("bad_files"), " ".join(report.pop("notes"))
    counts = {"train": 3, "held_out": 1, "classes": ["cat", "dog"], "captioned": False, "paired": False}
    assert report == counts | {"channels": 3, "value_range": [[0, 255]] * 3}
    assert "empty.jpg" in bad and "breeds.csv" in notes and "blank" not in notes
    assert all(text in said for text in ("cat (2), dog (1)", "all 96 × 96", "empty.jpg", "dog/test/"))


def test_prepared_and_built_in_data(pets, inspect, anystep, capsys):
    assert anystep("prepare", "--config=tim_folder", "--config.data.source=pets", "--out=shards") == 0
    assert "1 held-out images, read as 64 × 64 with 3 channels, in 2 classes" in capsys.readouterr().err
    assert inspect({"data.source": "shards"})[0]["classes"] == ["cat", "dog"]
    report, _ = inspect({}, config="bridge_digits")
    assert (report["train"] + report["held_out"], report["paired"], report["value_range"]) == (1797, True, [[0, 255]])


def test_the_sheet_is_the_first_batch_and_is_never_data_or_in_anyones_place(pets, inspect):
    first = inspect(pets, "--out=pets/sheet.png")[0]
    config = read_config("tim_folder", pets)
    batch = next(loader.train_batches(opening.open_dataset(config.data), batch_size=config.batch_size, seed=0))
    np.testing.assert_array_equal(np.asarray(Image.open("pets/sheet.png"))[:96, 98:194], batch["image"][1])
    again = inspect(pets, "--out=pets/sheet.png")[0]
    assert (again["train"], again["classes"]) == (first["train"], first["classes"])
    assert "did not write" in inspect(pets, "--out=pets/cat/train/a.png", status=2)[1]


def test_white_on_transparency_is_remarked(tmp_path, inspect):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:6, 2:6] = 255
    Image.fromarray(pixels).save(tmp_path / "sprite.png")
    assert "1 of 1 images that were read are blank" in inspect({"data.source": tmp_path})[1]


@pytest.mark.parametrize(
    "name, safe", [("../a b/c:", "a_b_c"), ("猫", "猫"), ("é" * 200, "é" * 32), ("..", ""), ("x\udc80\0", "x")]
)
def test_a_class_name_stays_inside_one_file_name(name, safe):
    assert lettering.for_file_name(name) == safe
