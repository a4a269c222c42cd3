"""The commands, as users call them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import bridge
import tim
from anystep import requests
from anystep.runs import build, read_config
from common.data import DataSpec, to_uint8
from common.errors import UserError
from common.storage.workdir import Run
from configs import base
from input_pipeline import opening
from tests import runs

GRIDS = {"sample_every": 2, "evaluate_every": 2, "evaluate_count": 200, "evaluate_steps": "1,2"}
GRIDS["optimizer"] = base.tim().optimizer


@pytest.fixture(scope="module")
def digits(anystep, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("tim") / "run"
    assert anystep(*runs.flags("tim_digits", workdir, **GRIDS)) == 0
    return workdir


@pytest.fixture(scope="module")
def outlines(anystep, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("bridge") / "run"
    assert anystep(*runs.flags("bridge_digits", workdir, **GRIDS)) == 0
    return workdir


def sampled(anystep, workdir, out, *flags):
    assert anystep("sample", f"--workdir={workdir}", f"--out={out}", *flags) == 0
    return dict(np.load(out)) if out.suffix == ".npz" else sorted(file.name for file in out.glob("*.png"))


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def save_pictures(folder, sizes, mode="RGB"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, (name, size) in enumerate(sizes.items()):
        pixels = np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(folder / name)


def test_a_workdir_has_what_the_docs_say(digits):
    lines = runs.metrics(digits)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    diagnostics = "loss_r_eq_t loss_r_lt_t derivative_norm gradient_norm images_per_second data_wait_seconds"
    assert {"loss", "frechet/1_steps", *diagnostics.split()} <= lines[-1].keys()
    assert lines[0]["loss"] == pytest.approx((3 * lines[0]["loss_r_eq_t"] + lines[0]["loss_r_lt_t"]) / 4)
    assert json.loads((digits / "config.json").read_text())["format_version"] == 2
    assert {file.name for file in (digits / "samples").iterdir()} == {"00000002.png", "00000004.png", "latest.png"}
    assert any((digits / "tensorboard").glob("events.*")) and (digits / "quality.png").exists()


def test_an_image_depends_on_the_seed_and_its_number_alone(anystep, digits, tmp_path):
    many = sampled(anystep, digits, tmp_path / "many.npz", "--count=300", "--steps=2")
    assert (many["arr_0"].shape, many["arr_0"].dtype) == ((300, 8, 8, 1), np.uint8)
    assert many["labels"].tolist() == [i % 10 for i in range(300)]
    assert many["class_names"].tolist() == list("0123456789")
    assert len(np.unique(many["arr_0"], axis=0)) == 300
    model = tim.load(digits)
    same, other = (
        abs(to_uint8(model.sample([0, 1, 2], steps=2, seed=seed)) - many["arr_0"][:3].astype(int)).max((1, 2, 3))
        for seed in (0, 1)
    )
    assert same.max() <= 1 < other.min()  # in grey levels, of which four steps of training use few


def test_new_settings_do_not_compile_again(digits):
    model = tim.load(digits)
    first = model.sample([1, 7, 3], steps=1)
    assert not np.array_equal(first, model.sample([1, 7, 3], steps=1, guidance=3.0))
    model.sample([4, 5, 6, 7], steps=5, seed=9)
    assert model.samplers.compiled(None, (8, 8)).leg._cache_size() == 1


def test_a_model_with_other_weights_does_not_use_the_cast_ones(digits):
    model = tim.load(digits)
    assert model.sample([1, 7, 3], steps=1).any()
    model.params = model.params | {name: 0 * model.params[name] for name in ("head.kernel", "head.bias")}
    np.testing.assert_allclose(model.sample([1, 7, 3], steps=1), 0, atol=1e-6)


def test_any_aspect_ratio_and_sampler(anystep, digits, tmp_path):
    flags = "--size=8x20", "--sampler=stochastic(rho=0.5)", "--labels=1,7", "--count=3"
    samples = sampled(anystep, digits, tmp_path / "x.npz", *flags)
    assert (samples["arr_0"].shape, samples["labels"].tolist()) == ((3, 8, 20, 1), [1, 7, 1])


def test_samples_replace_only_earlier_samples(anystep, digits, tmp_path):
    assert len(sampled(anystep, digits, tmp_path / "out", "--count=4")) == 4
    assert sampled(anystep, digits, tmp_path / "out", "--count=3") == ["000000_0.png", "000001_1.png", "000002_2.png"]
    for _ in range(2):
        sampled(anystep, digits, tmp_path / "ours.npz", "--count=4")
    (tmp_path / "out" / "000003.png").write_text("mine")
    np.savez(tmp_path / "theirs.npz", np.zeros(1))
    for out in "out", "theirs.npz":
        assert anystep("sample", f"--workdir={digits}", f"--out={tmp_path / out}") == 2
    assert (tmp_path / "out" / "000003.png").read_text() == "mine"
    assert np.load(tmp_path / "theirs.npz")["arr_0"].shape == (1,)


def test_an_export_samples_as_its_run(anystep, digits, tmp_path, monkeypatch):
    assert anystep("export", f"--workdir={digits}", f"--out={tmp_path}/export") == 0
    expected = tim.load(digits).sample([1, 7, 3])
    np.testing.assert_array_equal(tim.load(tmp_path / "export").sample([1, 7, 3]), expected)

    repository = tmp_path / "hub" / "models--someone--digits"  # as the Hub's client keeps a download
    shutil.copytree(tmp_path / "export", repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    np.testing.assert_array_equal(tim.load("hf://someone/digits").sample([1, 7, 3]), expected)


def test_a_future_format_is_refused(digits, tmp_path):
    stored = json.loads((digits / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"format_version": 3}))
    with pytest.raises(UserError, match="format version 3.*Upgrade"):
        tim.load(tmp_path)


def test_evaluate_a_workdir_and_its_samples(anystep, digits, tmp_path, capsys):
    sampled(anystep, digits, tmp_path / "real.npz", "--count=300", "--seed=5")
    reference = f"--reference={tmp_path}/real.npz"
    assert anystep("evaluate", f"--workdir={digits}", "--steps=1,2", "--count=300", reference) == 0
    direct = printed(capsys)
    assert [line["steps"] for line in direct] == [1, 2]
    assert {"checkpoint_step": 4, "seed": 0, "count": 300, "features": "pixels"}.items() <= direct[0][
        "protocol"
    ].items()
    for out in "fake.npz", "fake":
        sampled(anystep, digits, tmp_path / out, "--count=300", "--steps=1")
        assert anystep("evaluate", f"--samples={tmp_path / out}", reference) == 0
        assert printed(capsys)[0]["frechet"] == pytest.approx(direct[0]["frechet"], rel=1e-5)


def test_fine_tuning_on_a_folder_with_other_classes(anystep, digits, tmp_path):
    for name in "cats", "dogs":
        save_pictures(tmp_path / "data" / name, {f"{i}.png": (12, 9) for i in range(3)}, "L")
    fields = {"data__source": tmp_path / "data", "data__image_size": 8, "init_from": digits, "learning_rate": 1e-12}
    assert anystep(*runs.flags("tim_folder", tmp_path / "run", precision="float32", **fields)) == 0
    parent, child, x = tim.load(digits), tim.load(tmp_path / "run"), np.ones((2, 8, 8, 1))
    assert child.run.data.class_names == ("cats", "dogs")
    names = sampled(anystep, tmp_path / "run", tmp_path / "out", "--labels=dogs,cats", "--count=3", "--steps=1")
    assert names == ["000000_dogs.png", "000001_cats.png", "000002_dogs.png"]
    np.testing.assert_allclose(child.predict(x, 0.7, 0.2, [0, 1]), parent.predict(x, 0.7, 0.2), atol=1e-6)
    assert [row["label"] for row in child.requests(["dogs", "0"], None, None)] == [1, 0]
    assert anystep(*runs.flags("tim_folder", tmp_path / "other", transport="tim", **fields)) == 2


@pytest.mark.parametrize(
    ("old", "new", "kept"), [(("cats", "dogs"), ("ants", "dogs"), [9, 1, 9]), (("0", "1"), ("cats", "dogs"), [0, 1, 9])]
)
def test_fine_tuning_keeps_classes_by_name(old, new, kept):
    pipeline = build(Run(read_config("tim_digits", {"network": runs.DIT}), DataSpec(8, 8, 1, new)))
    params = pipeline.inherit({"labels.embedding": np.array([0, 1, 9])}, DataSpec(8, 8, 1, old))
    assert params["labels.embedding"].tolist() == kept


def test_scores_draw_on_the_whole_split():
    dataset = opening.open_dataset(read_config("bridge_digits", {}).data)
    names = [example["name"] for example in requests.examples(dataset, 3)]
    assert names == [dataset.name(len(dataset) * i // 3) for i in range(3)]


def test_bridge_samples_are_named_after_their_sources_and_keep_their_size(anystep, outlines, tmp_path):
    save_pictures(tmp_path / "in", {"b é.jpg": (30, 50), "a.png": (8, 8)})
    names = sampled(anystep, outlines, tmp_path / "out", f"--sources={tmp_path}/in", "--count=2", "--steps=1")
    assert names == ["a_0.png", "a_1.png", "b é_0.png", "b é_1.png"]
    images = [np.asarray(Image.open(tmp_path / "out" / name)) for name in names]
    assert [image.shape for image in images] == [(8, 8), (8, 8), (30, 50), (30, 50)]
    assert not np.array_equal(images[0], images[1])
    assert (
        anystep("sample", f"--workdir={outlines}", f"--sources={tmp_path}/in", f"--out={tmp_path}/x.png", "--trace")
        == 0
    )


def test_a_bridge_takes_its_held_out_split(anystep, outlines, tmp_path, capsys):
    ids = sampled(anystep, outlines, tmp_path / "x.npz", "--count=2")["sources"]
    assert 100 < len(ids) < 300 and ids.tolist() == [i // 2 for i in range(len(ids))]
    assert anystep("evaluate", f"--workdir={outlines}", "--steps=1", "--count=200") == 0
    (result,) = printed(capsys)
    assert result["afd"] > 0 and {"mse", "psnr", "ssim"} <= result.keys() and result["protocol"]["split"] == "held_out"
    assert result["protocol"]["size"] == "the training size (8x8)"
    assert anystep("evaluate", f"--workdir={outlines}", "--mean", "--count=200") == 0
    source, mean = printed(capsys)
    assert (source["output"], mean["output"]) == ("source", "mean") and source["psnr"] == result["untouched"]["psnr"]
    for _ in range(2):
        assert anystep("sample", f"--workdir={outlines}", f"--out={tmp_path}/path.png", "--trace") == 0
    assert Image.open(tmp_path / "path.png").height == 8 * 50 + 2


def test_the_any_step_denoiser_is_exact_at_the_start_of_the_path(outlines):
    x = np.linspace(-1, 1, 128).reshape(2, 8, 8, 1)
    denoised = bridge.load(outlines).denoise(x, np.array([0.0, 1.0]), x)
    np.testing.assert_allclose(denoised[0], x[0], atol=1e-4)
    assert np.isfinite(denoised).all()


def test_sdb_on_pairs_that_differ_in_channels(anystep, tmp_path):
    sizes = {f"{i}.png": (8, 8) for i in range(4)}
    save_pictures(tmp_path / "data" / "source", sizes, "L")
    save_pictures(tmp_path / "data" / "target", sizes)
    fields = {
        "data__source": tmp_path / "data",
        "data__image_size": 8,
        "preconditioning": "estimated",
        "base_noise": 0.5,
    }
    for steps in 2, 4:
        assert anystep(*runs.flags("bridge_folder", tmp_path / "run", method="sdb", steps=steps, **fields)) == 0
    model = bridge.load(tmp_path / "run")
    assert model.run.config.preconditioning.startswith("estimated(target_std=0.5")  # uniform pixels have 0.58
    first, second = (model.translate(np.zeros((2, 8, 8, 1)), steps=3, seed=seed) for seed in (0, 1))
    assert first.shape == (2, 8, 8, 3) and not np.allclose(first, second)


def test_a_sweep_shares_training_and_resumes(anystep, tmp_path):
    (tmp_path / "sweep.py").write_text("def get_sweep(): return {'a': {}, 'b': {'sampler': 'euler'}}")
    flags = ["sweep", f"--sweep={tmp_path}/sweep.py", *runs.flags("tim_digits", tmp_path / "s", evaluate_count=200)]
    for _ in range(2):
        assert anystep(*flags) == 0
    assert not (tmp_path / "s" / "b_seed_0" / "checkpoints").exists()
    lines = (tmp_path / "s" / "b_seed_0" / "evaluations.jsonl").read_text().splitlines()
    assert [json.loads(line)["protocol"]["sampler"] for line in lines] == ["euler"] * 4
    assert "config.sampler" in (tmp_path / "s" / "comparison" / "comparison.csv").read_text()


def test_a_configs_guidance_lapses_if_the_model_cannot_be_guided(anystep, tmp_path, capsys):
    assert anystep(*runs.flags("tim_digits", tmp_path / "w", guidance=2, condition_dropout=0, sample_every=4)) == 0
    assert "unguided" in capsys.readouterr().err
    model = tim.load(tmp_path / "w")
    np.testing.assert_array_equal(model.sample([1], steps=2), model.sample([1], steps=2, guidance=1))
    for flag in "--guidance=3", "--config.guidance=3":
        assert anystep("sample", f"--workdir={tmp_path}/w", f"--out={tmp_path}/x.npz", flag) == 2


def test_derivatives(anystep, digits, tmp_path, capsys):
    assert anystep("derivatives", f"--workdir={digits}", f"--out={tmp_path}/d", "--count=4") == 0
    errors = {(line["precision"], line["epsilon"]): line["relative_error"] for line in printed(capsys)}
    assert errors["float32", None] == 0 < errors["float32", 0.005] < 1e-2
    assert (tmp_path / "d" / "derivatives.png").exists()


def test_a_profile_that_reaches_the_last_step_is_written(anystep, tmp_path):
    assert anystep(*runs.flags("tim_digits", tmp_path, profile_step=2)) == 0
    assert any((tmp_path / "tensorboard").rglob("*.xplane.pb"))


def test_benchmark(anystep, capsys):
    assert anystep("benchmark", *(flag for flag in runs.flags("tim_digits", "") if "workdir" not in flag)) == 0
    (result,) = printed(capsys)
    assert result["peak_memory_bytes"] > result["state_bytes_per_device"] > 0
    assert {"train_seconds_per_step", "sample_seconds_per_batch", "compile_seconds"} <= result.keys()


TRAIN, SAMPLE = "--config=tim_digits --workdir=NEW", "sample --workdir=RUN --out=NEW"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{TRAIN} --config.stepz=3", "Did you mean 'steps'"),
        (f"{TRAIN} --config.steps=many", "steps must be positive and whole, not 'many'"),
        (f"{TRAIN} --config.steps=0", "must be positive"),
        (f"{TRAIN} --steps=3", "--config.steps"),
        (f"{TRAIN} --config.transport=edn", "option_6"),
        (f"{TRAIN} --config.transport=edm(sigma=1)", "sigma_data"),
        (f"{TRAIN} --config.sampler=heun", "deterministic"),
        (f"{TRAIN} --config.precision=half", "bfloat16"),
        (f"{TRAIN} --config.autoencoder_precision=half", "autoencoder_precision"),
        (f"{TRAIN} --config.data.held_out_share=1", "data.held_out_share must be in [0, 1)"),
        (f"{TRAIN} --config.remat=some", "elementwise"),
        (f"{TRAIN} --config.batch_size=33", "--config.batch_size"),
        (f"{TRAIN} --config.parallel=mesh(fsdp=3)", "--config.parallel"),
        (f"{TRAIN} --config.network=dit_tiny(patch=3)", "image_size"),
        (f"{TRAIN} --config.network=dit(65536,8,8)", "--config.network"),
        (f"{TRAIN} --config.model_guidance=ema(scale=2)", "diverges"),
        (f"{TRAIN} --config.init_from=NEW/nothing", "no config.json"),
        ("--config=tim_digitz --workdir=NEW", "tim_digits"),
        ("--config=tim_folder --workdir=NEW", "--config.data.source=PATH"),
        ("--config=bridge_digits --workdir=NEW --config.base_noise=1", "method=sdb"),
        ("--config=tim_digits", "needs --workdir"),
        ("--config=tim_digits --workdir=RUN", "--config.network="),
        ("smaple", "sample"),
        ("sample --workdir=NEW --out=NEW", "no config.json"),
        (f"{SAMPLE} --labels=10", "0 to 9"),
        (f"{SAMPLE} --labels=-1", "0 to 9"),
        (f"{SAMPLE} --steps=0", "--steps"),
        (f"{SAMPLE} --steps=2147483648", "100,000"),
        (f"{SAMPLE} --count={10**20}", "100000000"),
        (f"{SAMPLE}.png --count=5000", "limit of 4,096"),
        (f"{SAMPLE}.JPG", "writes no .jpg"),
        (f"{TRAIN} --config.steps=2147483648", "limit"),
        (f"{TRAIN} --config.network=dit(64,1000000,4)", "depth is past the limit"),
        pytest.param(f"{TRAIN} --config.network=dit({'-' * 20_000}1)", "Cannot read network", id="nested choice"),
        pytest.param(f"{TRAIN} --config.data.buckets={'[' * 20_000}", "must be a list", id="nested value"),
        ("--workdir=NEW", "add --config=FILE"),
        (f"{SAMPLE} --size=10x8", "multiples of 4"),
        (f"{SAMPLE} --sources=NEW", "Only a bridge"),
        (f"{SAMPLE} --config.transport=edm", "transport"),
        (f"{SAMPLE} --sed=1", "seed"),
        ("evaluate", "--workdir"),
    ],
)
def test_a_mistake_gets_one_line(command, words, anystep, digits, tmp_path, capsys):
    capsys.readouterr()
    assert anystep(*command.replace("NEW", str(tmp_path / "new")).replace("RUN", str(digits)).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "new").exists()
