"""`evaluate` at full size, as a user runs it. LPIPS has its own tests, and here cannot be downloaded."""

import csv
import json

import numpy as np
import pytest
import skimage
from PIL import Image

import anystep as library
from anystep import partners
from common.errors import UserError
from common.pretrained import lpips
from tests import runs

PHOTO = Image.fromarray(skimage.data.astronaut())
SIZES = {"baby": (43, 50), "bird": (56, 36)}  # the first is no multiple of four


@pytest.fixture(scope="module", autouse=True)
def offline():
    def load():
        raise UserError("No network.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lpips, "load", load)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("full_size")
    for name in "small", "large", "photos/train", "photos/val":
        (folder / name).mkdir(parents=True)
    for name, (width, height) in SIZES.items():
        target = PHOTO.crop((200, 100, 200 + width, 100 + height))
        target.save(folder / "large" / f"{name}.png"), target.save(folder / "photos" / "val" / f"{name}.png")
        target.crop((0, 0, width // 4 * 4, height // 4 * 4)).reduce(4).save(folder / "small" / f"{name}_x4.png")
    PHOTO.crop((0, 0, 64, 64)).save(folder / "photos" / "train" / "one.png")
    fields = {"network": "local(channels=8, blocks=1)", "loss_terms": "none", "precision": "float32", "batch_size": 16}
    fields |= {"data.image_size": 16, "evaluate_every": 4, "evaluate_steps": (1, 2)}
    library.train("bridge_restore", folder / "run", folder / "photos", **runs.SMALL | fields)
    return folder


@pytest.fixture
def evaluate(anystep, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*flags, status=0):
        capsys.readouterr()
        assert anystep("evaluate", *flags) == status
        printed = capsys.readouterr()
        return list(map(json.loads, printed.out.splitlines())), printed.err

    return run


def test_training_scores_the_held_out_split_and_compare_reads_it(folder, anystep):
    logged = runs.metrics(folder / "run")[-1]
    assert {"psnr_y/source", "psnr_y/mean", "ssim/1_steps", "psnr/2_steps"} <= logged.keys()
    assert (folder / "run" / "quality.png").exists()
    assert library.evaluate(folder / "run")[3]["psnr"] == pytest.approx(logged["psnr/2_steps"], abs=1e-3)
    assert anystep("compare", f"--workdirs={folder / 'run'}", f"--out={folder / 'compared'}") == 0
    rows = csv.DictReader((folder / "compared" / "comparison.csv").read_text().splitlines())
    assert [row["output"] + row["steps"] for row in rows if row["psnr_y"]] == ["source0", "mean1", "draw1", "draw2"]


def test_sources_are_scored_as_their_written_samples_are(evaluate, anystep, folder):
    (source, mean, draw), table = evaluate("--workdir=run", "--sources=small", "--reference=large", "--steps=2")
    assert [(x["output"], x["steps"]) for x in (source, mean, draw)] == [("source", 0), ("mean", 1), ("draw", 2)]
    assert "| source " in table and table.count("LPIPS is missing. No network.") == 1
    bicubic = []
    for name in SIZES:
        small = Image.open(f"small/{name}_x4.png")
        image = small.resize((4 * small.width, 4 * small.height), Image.Resampling.BICUBIC)
        pair = Image.open(f"large/{name}.png").crop((0, 0, *image.size)), image
        lumas = (skimage.color.rgb2ycbcr(np.asarray(x))[4:-4, 4:-4, 0] for x in pair)
        bicubic.append(skimage.metrics.peak_signal_noise_ratio(*lumas, data_range=255))
    assert source["psnr_y"] == pytest.approx(np.mean(bicubic), abs=1e-4)

    assert anystep("sample", "--workdir=run", "--sources=small", "--out=drawn", "--steps=2") == 0
    (written,), _ = evaluate("--samples=drawn", "--reference=large")
    (untouched, _), _ = evaluate("--samples=drawn", "--reference=large", "--sources=small")
    for name in "psnr", "ssim", "psnr_y", "ssim_y":
        assert (written[name], untouched[name]) == pytest.approx((draw[name], source[name]), abs=1e-4)
    only = library.evaluate("run", sources=folder / "small", reference=folder / "large", mean=True)
    assert [x["psnr"] for x in only] == [source["psnr"], mean["psnr"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sources=small", "Give those as --reference"),
        ("--reference=large", "Add --sources"),
        ("--sources=small --reference=photos/train", "goes by 'baby_x4', and the target photos/train/one.png by 'one'"),
        ("--sources=photos/val --reference=large", "4 times smaller"),
        ("--sources=small/bird_x4.png --reference=large/baby.png", "makes 36x56 of small/bird_x4.png (9x14)"),
    ],
)
def test_mistakes_are_refused_in_one_line(evaluate, flags, message):
    _, said = evaluate("--workdir=run", *flags.split(), status=2)
    assert message in said and said.count("\n") == 1


@pytest.mark.parametrize(
    ("sources", "targets", "expected"),
    [
        ("0801x4 0802x4", "0801 0802 0803", "0801 0802"),
        ("img_1_SRF_4_LR img_2_SRF_4_LR", "img_1_SRF_4_HR img_2_SRF_4_HR", "img_1_SRF_4_HR img_2_SRF_4_HR"),
        ("a/1 b/1", "a/1_GT b/1_GT", "a/1_GT b/1_GT"),
        ("a_1 b_1", "a_1 b_1 a b", "a_1 b_1"),
        ("frame_1", "frame_2", ""),
        ("12", "1", ""),
    ],
)
def test_names_match_without_an_ending_that_a_side_shares(sources, targets, expected):
    found = partners.matched(*({name: name for name in side.split()} for side in (sources, targets)))
    assert [target for _, target in found.values()] == expected.split()


def test_a_picture_has_the_enlarged_source_before_its_result(anystep, folder, tmp_path):
    flags = "sample", f"--workdir={folder / 'run'}", f"--sources={folder / 'small' / 'bird_x4.png'}", "--mean"
    assert anystep(*flags, f"--out={tmp_path / 'after.png'}") == 0
    assert anystep(*flags, f"--out={tmp_path / 'both.png'}", "--before") == 0
    before = Image.open(folder / "small" / "bird_x4.png").resize(SIZES["bird"], Image.Resampling.BICUBIC)
    expected = np.hstack([before, Image.open(tmp_path / "after.png")])
    np.testing.assert_array_equal(Image.open(tmp_path / "both.png"), expected)
