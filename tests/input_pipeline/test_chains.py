import io
import itertools

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from common.data import DataSpec
from common.errors import UserError
from common.storage import migration
from common.values import Values
from input_pipeline import loader, opening
from input_pipeline.chains import Chain
from input_pipeline.degradations import DEGRADATIONS

SCAN = Values(dtype="uint16", ranges=((0, 4000),))


def degraded(text, images, values=None, patch=None):
    spec = DataSpec(*(patch or images.shape[1:3]), images.shape[-1], values=values or Values())
    return Chain.of(text, spec, bool(patch)).enlarged(images, images.shape[1:3], [[row] for row in range(len(images))])


def through_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@pytest.mark.parametrize("channels", [1, 3])
def test_later_links_act_at_the_small_size_as_pillow_would(noise, channels):
    images = noise(3, 36, 48, channels)
    for image, source in zip(images, degraded("downsample(2) + jpeg(quality=60)", images), strict=True):
        small = Image.fromarray(image.squeeze()).resize((24, 18), Image.Resampling.BICUBIC)
        expected = through_jpeg(small, 60).resize((48, 36), Image.Resampling.BICUBIC)
        np.testing.assert_array_equal(source.squeeze(), expected)


def test_noise_is_gaussian_in_the_files_units():
    grey = degraded("noise(sigma=25)", np.full((1, 200, 200, 1), 128, np.uint8)).ravel()
    levels = np.arange(50, 210, 10)
    np.testing.assert_allclose((grey[:, None] <= levels).mean(0), stats.norm.cdf(levels + 0.5, 128, 25), atol=0.007)
    black = degraded("noise(sigma=25)", np.zeros((1, 200, 200, 1), np.uint8))
    assert black.mean() == pytest.approx(25 / np.sqrt(2 * np.pi), rel=0.03)
    units = (degraded("noise(100)", np.zeros((1, 200, 200, 1), np.float32), SCAN) + 1) * 2000
    assert units.std() == pytest.approx(100, rel=0.02) and np.abs(units - units.round()).max() < 1e-2


def test_a_range_is_drawn_for_each_image():
    spreads = degraded("noise(sigma=(5, 30))", np.full((200, 32, 32, 1), 128, np.uint8)).std((1, 2, 3))
    assert stats.kstest(spreads, stats.uniform(5, 25).cdf).pvalue > 0.01


def test_shrinking_rounds_measurements_and_blends_no_ids(noise):
    scan = SCAN.scale(noise(1, 8, 8, 1).astype(np.uint16) + 500)
    units = (Chain.of("downsample(2)", DataSpec(8, 8, 1, values=SCAN), False)(scan) + 1) * 2000
    assert units.shape == (1, 4, 4, 1) and np.abs(units - units.round()).max() < 1e-2
    empty_band = Values(dtype="uint16", ranges=((0, 0),))
    assert (degraded("downsample(2)", empty_band.scale(np.zeros((1, 8, 8, 1), np.uint16)), empty_band) == -1).all()
    assert set(np.unique(degraded("downsample(2)", noise(2, 8, 8, 1) % 2 * 200, Values("ids")))) == {0, 200}


def test_whole_images_get_fresh_noise_at_every_step(tmp_path, write, open_data):
    write("a.png", 128)
    stream = loader.train_batches(open_data(tmp_path, degrade="noise(25)"), batch_size=2, seed=0)
    assert len({row.tobytes() for batch in itertools.islice(stream, 3) for row in batch["source"]}) == 6


def test_a_share_is_of_the_patch(noise):
    images = noise(1, 40, 64, 3) % 128
    np.testing.assert_array_equal(degraded("blur(0.125)", images, patch=(8, 8)), degraded("blur(pixels=1)", images))
    holes = degraded("masked_centre", images, patch=(8, 8))[0, ..., 0] == 128
    np.testing.assert_array_equal(holes, np.tile(np.pad(np.ones((4, 4)), 2), (5, 8)))


@pytest.mark.parametrize("white", [255, 1])
def test_the_users_masks(tmp_path, write, white):
    left, images = np.indices((16, 16))[1] < 4, np.zeros((40, 8, 8, 1), np.uint8)
    file, _ = write("masks/left.png", left * np.uint8(white)), write("masks/top.png", left.T * np.uint8(white))
    (tmp_path / "masks/empty.png").touch()

    def holes(text, **options):
        return degraded(text, images, **options)[..., 0] == 128

    assert (holes(f"masked('{file}')") == left[::2, ::2]).all()
    assert (holes(f"masked('{file}', holes='black')") != left[::2, ::2]).all()
    assert {x.tobytes() for x in holes(f"masked('{file.parent}')")} == {x[::2, ::2].tobytes() for x in (left, left.T)}
    assert set(holes(f"masked('{file}')", patch=(8, 8)).sum((1, 2))) == {0, 8, 16, 24, 32}
    assert opening.anchored_masks("masked(path='masks')", str(tmp_path)) == f"masked(path='{file.parent}')"


def test_plugins_take_the_generators_if_they_name_them(monkeypatch):
    def fill(images, rngs):
        return np.stack([np.full_like(x, rng.integers(256)) for x, rng in zip(images, rngs, strict=True)])

    monkeypatch.setitem(DEGRADATIONS.data, "fill", lambda: fill)
    monkeypatch.setitem(DEGRADATIONS.data, "invert", lambda: np.invert)
    made = degraded("fill + invert", np.zeros((3, 4, 4, 1), np.uint8))[:, 0, 0, 0]
    assert made.tolist() == [255 - np.random.default_rng([row]).integers(256) for row in range(3)]


@pytest.mark.parametrize(
    ("text", "values", "words"),
    [
        ("noise((50, 5))", None, "a range such as"),
        ("jpeg(0)", None, "from 1 to 100"),
        ("jpeg", SCAN, "8-bit"),
        ("noise(25)", Values(dtype="float32", ranges=((0, 1),)), "own units"),
        ("downsample(0.25)", None, "such as 4"),
        ("downsample(16)", None, "Raise data.image_size"),
        ("auto + noise", None, "part of a sum"),
        ("blur(2)", None, r"blur\(pixels=2\)"),
        ("masked('nowhere')", None, "nowhere"),
    ],
)
def test_mistakes(text, values, words):
    with pytest.raises(UserError, match=words):
        Chain.of(text, DataSpec(8, 8, 1, values=values or Values()), False)


@pytest.mark.parametrize(
    ("degrade", "shared"),
    [("greyscale", "luminance"), ("masked_centre", "unmasked"), ("blur", ""), ("greyscale + noise(5)", "")],
)
def test_what_is_shared_is_known_made_found_or_migrated(tmp_path, write, noise, open_data, degrade, shared):
    write("target/a.png", image := noise(16, 16, 3))
    write("source/a.png", degraded(degrade, image[None]).squeeze())
    assert open_data(tmp_path / "target", degrade=degrade).spec.shared == shared
    assert open_data(tmp_path, degrade="auto").spec.shared == shared
    if "+" not in degrade:
        stored = {"config": {"pipeline": "bridge", "data": {"degrade": degrade}}, "data": {}}
        assert migration.run_from_1(stored)["data"]["shared"] == shared


def test_copies_share_nothing_in_particular(tmp_path, write, noise, open_data):
    grey = noise(16, 16, 1).repeat(3, -1)
    write("target/a.png", grey), write("source/a.png", grey)
    assert open_data(tmp_path, degrade="auto").spec.shared == ""
