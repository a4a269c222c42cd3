"""Geometry, tiles, what is kept of a source, the mean and the spread."""

import dataclasses
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
from flax import nnx
from PIL import Image
from skimage import data as photographs

from anystep import runs
from bridge import shared, tiling, whole
from bridge.model import Model
from bridge.pipeline import BridgePipeline
from bridge.windows import Picture, all_of
from common.data import LUMA, DataSpec, to_float
from common.devices.parallel import mesh
from common.errors import UserError
from common.networks.protocol import Network
from common.networks.table import NETWORKS
from common.reporting.pictures import png_bytes
from common.sampling.sampler import Samplers
from common.storage.ownership import Output
from common.storage.workdir import Run
from common.values import Values
from configs import base
from input_pipeline import images
from input_pipeline.resizing import resized
from input_pipeline.sources import files

PHOTO = photographs.astronaut()
RANDOM = np.random.default_rng(0)


class Near(Network):
    """One convolution over squares of two pixels."""

    stride = 2

    def __init__(self, task, rngs):
        self.reach = 3
        self.conv = nnx.Conv(task.in_channels, 4 * task.out_channels, (6, 6), 2, rngs=rngs)

    def __call__(self, x, t, r, condition):
        count, height, width, _ = x.shape
        squares = jnp.sin(self.conv(x) + t[:, None, None, None]).reshape(count, height // 2, width // 2, 2, 2, -1)
        return squares.swapaxes(2, 3).reshape(count, height, width, -1)


class Copy(Network):
    """Sure that the target is the source, and a little brighter."""

    def __init__(self, task, rngs):
        self.lift = nnx.Param(jnp.zeros(()))

    def __call__(self, x, t, r, condition):
        return jnp.broadcast_to(condition.source, (*x.shape[:3], 3)) + jnp.array([0.1, 0, 0])


@pytest.fixture(autouse=True, scope="module")
def networks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NETWORKS, "near", Near)
        patch.setitem(NETWORKS, "copy", Copy)
        yield


def model_of(network="near", fit="patches", degrade="none", spec=None, **fields):
    config = base.bridge(network=network, precision="float32", data={"fit": fit, "degrade": degrade}, **fields)
    pipeline = BridgePipeline(Run(config, dataclasses.replace(DataSpec(16, 16, 3, source_channels=3), **spec or {})))
    shapes = pipeline.blueprint.shapes.items()
    params = {name: 0.1 * np.random.default_rng(0).standard_normal(x.shape, np.float32) for name, x in shapes}
    return Model(Samplers(pipeline, mesh()), params, 0)


def copier(**options):
    return model_of("copy", output="image", sampler="deterministic", **options)


@pytest.fixture(scope="module")
def x3():
    return model_of(spec={"scale": 3.0}, sampler="stochastic(rho=0.5)")


@pytest.mark.parametrize("steps", [1, 2, 6])
def test_tiles_give_what_one_pass_does(x3, steps):
    sources = [PHOTO[:27, 100:141]]
    one, tiled = (x3.translate(sources, steps=steps, tile=tile) for tile in (999, 56))
    assert one.shape == (1, 81, 123, 3) and one.std() > 0.1
    np.testing.assert_allclose(tiled, one, atol=1e-4)


def test_so_do_those_of_a_sampler_with_three_calls_a_step():
    model, sources = model_of(method="sdb", sampler="ddbm", base_noise=0.3), [PHOTO[:50, :61]]
    np.testing.assert_allclose(model.translate(sources, steps=8, tile=12), model.translate(sources, steps=8), atol=1e-3)


def test_a_patch_model_takes_any_size_in_few_shapes(x3):
    sizes = [(1, 1), (2, 21), *RANDOM.integers(6, 21, (20, 2)).tolist()]
    before = x3.samplers.compiled.cache_info().currsize
    made = x3.translate([PHOTO[:height, :width] for height, width in sizes], steps=1)
    assert [image.shape for image in made] == [(3 * height, 3 * width, 3) for height, width in sizes]
    assert x3.samplers.compiled.cache_info().currsize <= before + 2
    assert x3.translate(np.zeros((1, 1, 1500, 3)), mean=True).shape == (1, 3, 4500, 3)
    large = (tiling.exact(size, (64, 64), 4, 64).shape for size in RANDOM.integers(1281, 9000, (100, 2)).tolist())
    assert len(set(large)) <= 5


def test_blended_tiles_sum_to_the_image():
    sources = [PHOTO[:45, :70], PHOTO[:3, :5]]
    for source, made in zip(sources, copier().translate(sources, steps=2), strict=True):
        np.testing.assert_allclose(made, (to_float(source) + [0.1, 0, 0]).clip(-1, 1), atol=1e-5)


@pytest.mark.parametrize("scale", [2, 3, 4, 1.5])
def test_a_source_is_enlarged_as_pillow_does_it(scale):
    size = round(100 * scale), round(190 * scale)
    expected = to_float(np.asarray(Image.fromarray(PHOTO[:100, :190]).resize(size[::-1], Image.Resampling.BICUBIC)))
    window = slice(7, size[0]), slice(101, 283)
    np.testing.assert_array_equal(Picture(PHOTO[:100, :190], Values(), True).resized(size, window), expected[window])


@pytest.mark.parametrize("method", ["anystep", "sdb"])
def test_the_mean_is_the_denoiser_at_the_end_whatever_the_seed(method):
    model, sources = model_of(method=method), to_float(PHOTO[None, :64, :64])
    mean = model.translate(sources, mean=True, seed=1)
    np.testing.assert_allclose(mean, model.denoise(sources, 1.0, sources).clip(-1, 1), atol=1e-5)
    np.testing.assert_array_equal(mean, model.translate(sources, mean=True, seed=2, steps=7))


def test_a_padded_model_sees_what_it_saw_in_training():
    model, source = copier(fit="pad"), PHOTO[:128, :512]
    trained = to_float(np.asarray(images.pad(Image.fromarray(source), (16, 16), images.CENTRE)))
    np.testing.assert_allclose(whole.fitted(model.run, 1, Picture(source, Values(), True), None)[0], trained, atol=0.01)
    assert model.translate([source], steps=1).shape == (1, 128, 512, 3)


@pytest.mark.parametrize("degrade", ["blur", "noise", "none"])
def test_a_whole_image_model_keeps_detail_that_it_could_not_see(degrade):
    source = to_float(PHOTO[:90, 100:190]) * 0.8
    made = copier(fit="crop", degrade=degrade, spec={"scale": 1.0}).translate([source], steps=1)
    np.testing.assert_allclose(made[0], source + [0.1, 0, 0], atol=1e-4)


def test_colourising_keeps_the_luminance():
    model, grey = model_of(fit="crop", spec={"source_channels": 1, "shared": "luminance"}), photographs.camera()
    made = model.translate([grey], steps=1, own_units=True)[0]
    assert np.abs(made @ LUMA - grey).max() <= 0.51 and np.ptp(made, axis=-1).mean() > 10


@pytest.mark.parametrize("fit", ["crop", "patches"])
def test_inpainting_keeps_the_known_pixels(fit):
    source, hole = PHOTO[:64, 200:264].copy(), np.zeros((64, 64), bool)
    hole[16:48, 16:48] = hole[55, 5:60] = True
    source[hole], source[3, 3], source[9, 40] = 128, 128, 128
    model = model_of(fit=fit, spec={"shared": "unmasked"})
    made = model.translate([source], steps=1, own_units=True)[0]
    np.testing.assert_array_equal((made != source).any(-1), hole)


def test_a_hole_stays_sharp_when_it_shrinks_and_a_pictures_own_grey_is_none():
    source = np.full((100, 100, 1), 255, np.uint8)
    source[25:75, 25:75] = 128
    small = Values().restore(shared.resized_with_holes(Picture(source, Values(), True), (16, 16)))
    assert set(small.ravel()) == {128, 255} and (small[4:12, 4:12] == 128).all() and (small == 128).sum() == 64
    grey = Picture(photographs.camera()[..., None], Values(), True)
    assert shared.holes(grey, grey.size, all_of(grey.size)).sum() < 0.02 * (grey.pixels == 128).sum()


def test_the_spread_is_that_of_the_draws_and_no_sample(x3, anystep, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "open_model", lambda *arguments: x3)
    monkeypatch.chdir(tmp_path)
    sources = [PHOTO[:27, :41], PHOTO[100:127, :41]]
    (tmp_path / "small").mkdir()
    for name, source in zip("ab", sources, strict=True):
        Image.fromarray(source).save(f"small/{name}.png")
    for out in "out", "out", "out.npz", "out.png":
        flags = "--workdir=run", "--sources=small", f"--out={out}", "--steps=2", "--spread=3", "--tile=56"
        assert anystep("sample", *flags) == 0
    draws = x3.translate(np.repeat(sources, 3, 0), steps=2, tile=999).reshape(2, 3, 81, 123, 3)
    expected = draws.std(1, ddof=1)
    np.testing.assert_allclose(x3.spread(sources, 3, steps=2, tile=999), expected, atol=1e-4)
    np.testing.assert_allclose(tifffile.imread("out/b.spread.tif"), 127.5 * expected[1], atol=0.02)
    np.testing.assert_allclose(np.load("out.npz")["spread"], 127.5 * expected, atol=0.02)
    shown = 255 * np.sqrt(2 * np.sqrt(np.square(expected[1]).mean(-1))).clip(max=1)
    np.testing.assert_allclose(Image.open("out/b.spread.png"), shown, atol=0.6)
    assert list(files.find_images("out")) == ["a", "b"] and (tmp_path / "out.spread.png").exists()


def test_options_that_do_not_apply_are_refused(x3):
    for model, options, words in (
        (x3, {"size": (16, 16)}, "own resolution"),
        (x3, {"tile": 0}, "positive"),
        (x3, {"noise": np.zeros((1, 8, 8, 3))}, r"\(1, 24, 24, 3\)"),
        (copier(fit="crop"), {"tile": 64}, "Only a patch model"),
    ):
        with pytest.raises(UserError, match=words):
            model.translate([PHOTO[:8, :8]], **options)


def test_a_large_png_is_whole_and_signed(tmp_path):
    pixels = np.tile(PHOTO, (2, 3, 1))
    (tmp_path / "x.png").write_bytes(png_bytes(pixels))
    np.testing.assert_array_equal(Image.open(tmp_path / "x.png"), pixels)
    Output(tmp_path / "x.png", "sample").require_replaceable_file()


@pytest.mark.parametrize("flag", ["mean", "spread=4", "tile=64"])
def test_only_a_bridge_takes_these(flag, anystep, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runs, "open_model", lambda *arguments: mock.Mock())
    assert anystep("sample", "--workdir=run", f"--out={tmp_path}/out", f"--{flag}") == 2
    assert f"Only a bridge takes --{flag[:4]}" in capsys.readouterr().err


@pytest.mark.parametrize("values", [Values(alpha=True), Values(dtype="uint16", ranges=((0, 255),) * 4)])
def test_opacity_and_measurements_are_enlarged_as_in_training(values):
    pixels = np.dstack([PHOTO[:20, :30], 255 * (RANDOM.random((20, 30)) < 0.5)]).astype(values.dtype)
    trained = to_float(resized(values.for_batch(pixels)[None], (40, 60), values)[0])
    np.testing.assert_allclose(Picture(pixels, values, True).resized((40, 60), all_of((40, 60))), trained, atol=1e-5)


@pytest.mark.parametrize("photo", [PHOTO[:200, :200], photographs.camera()[300:, 300:, None]])
def test_dead_pixels_are_holes(photo):
    dead = RANDOM.random((*photo.shape[:2], 1)) < 0.05
    source = Picture(np.where(dead, np.uint8(128), photo), Values(), True)
    found = shared.holes(source, source.size, all_of(source.size))
    assert found[dead].all() and (source.pixels[found[..., 0]] == 128).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_colouriser_of_inexact_greys_keeps_their_detail(channels):
    """As when its sources were JPEGs, so that the run does not know that they share the luminance."""
    run = model_of(fit="crop", degrade="auto", spec={"source_channels": channels}).run
    grey = 0.5 * to_float(photographs.camera()[100:200, 200:300, None])
    source, colour = Picture(grey.repeat(channels, -1), Values()), np.float32([0.4, -0.2, 0])
    seen = whole.fitted(run, 1, source, None)[0]
    ((_, made),) = whole.enlarged(run, seen + colour, seen, source, source.size)
    np.testing.assert_allclose(made, grey + colour, atol=1e-4)
