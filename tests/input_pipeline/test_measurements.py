"""Pixels that are not 8-bit pictures: decoding, ranges, ids and resizing. Nothing here compiles."""

import io
import json
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from common.data import to_float
from common.errors import UserError
from common.storage.image_files import encoded
from common.values import Values
from input_pipeline import images, loader, opening, prepare, reading, survey
from input_pipeline.ids import look_like_ids
from input_pipeline.images import ImageFile

RANDOM = np.random.default_rng(0)
BANDS = (RANDOM.integers(1, 700, (20, 24, 5)) * np.arange(1, 6)).astype(np.uint16)
BYTES = RANDOM.integers(1, 255, (20, 24, 4)).astype(np.uint8)
DISC = np.hypot(*np.indices((64, 64)) - 30) < 20


def planes(pixels):
    return np.moveaxis(pixels, -1, 0)


def tiff(**options):
    return lambda path, pixels: tifffile.imwrite(path.with_suffix(".tif"), pixels.squeeze(), **options)


def planar_tiff(**options):
    return lambda path, pixels: tifffile.imwrite(path.with_suffix(".tif"), planes(pixels), **options)


def appended_pages(path, pixels):
    for plane in planes(pixels):
        tifffile.imwrite(path.with_suffix(".tif"), plane, append=True)


def pillow_pages(path, pixels):
    first, *rest = map(Image.fromarray, planes(pixels))
    first.save(path.with_suffix(".tif"), save_all=True, append_images=rest)


def png(path, pixels):
    path.with_suffix(".png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def ppm(path, pixels):
    height, width, channels = pixels.shape
    header = f"P{5 if channels == 1 else 6} {width} {height} 4095\n"
    path.with_suffix(".ppm").write_bytes(header.encode() + pixels.astype(">u2").tobytes())


def in_units(dataset, key="image"):
    return dataset.spec.sides[key][1].restore(to_float(next(loader.ordered_batches(dataset, 1000))[key]))


@pytest.mark.parametrize(
    ("save", "pixels", "format"),
    [
        (png, BANDS[..., :1], "png"),
        (png, BANDS[..., :3], "png"),
        (png, BANDS[..., :2], "png"),
        (png, BANDS[..., :4], "png"),
        (ppm, BANDS[..., :1], "png"),
        (ppm, BANDS[..., :3], "png"),
        (tiff(), BANDS[..., :1].astype(np.int16) - 1000, "tif"),
        (tiff(), BYTES[..., :1].view(np.int8), "tif"),
        (tiff(byteorder=">", compression="lzw", predictor=True), BANDS[..., :1], "tif"),
        (tiff(bigtiff=True, tile=(16, 16), compression="zstd"), BANDS[..., :1].astype(np.float32) / 4, "tif"),
        (tiff(), BANDS[..., :3], "tif"),
        (tiff(), BANDS[..., :4], "tif"),  # which tifffile marks as RGBA
        (tiff(), BYTES, "tif"),
        (tiff(), BANDS, "tif"),  # which it stores as a page for each row
        (tiff(photometric="rgb", extrasamples=[0], metadata=None), BYTES, "tif"),
        (tiff(photometric="minisblack", planarconfig="contig"), BYTES[..., :2], "tif"),
        (planar_tiff(photometric="minisblack", planarconfig="separate"), BANDS, "tif"),
        (planar_tiff(imagej=True, metadata={"axes": "CYX"}), BANDS, "tif"),
        (planar_tiff(ome=True, metadata={"axes": "CYX"}), BANDS, "tif"),
        (planar_tiff(), BANDS, "tif"),
        (appended_pages, BANDS, "tif"),
        (pillow_pages, BYTES, "tif"),
        (np.save, BANDS.astype(">f8") + 1e9, "npy"),
        (lambda path, pixels: np.save(path, planes(pixels)), BANDS.astype(np.int32) - 2**20, "npy"),
        (lambda path, pixels: np.save(path, pixels[..., 0]), BANDS[..., :1].astype(np.float16), "npy"),
    ],
)
def test_every_channel_comes_in_and_goes_out_with_every_value(tmp_path, open_data, save, pixels, format):
    save(tmp_path / "a", pixels)
    dataset = open_data(tmp_path, image_size=(20, 24))
    values, restored = dataset.spec.values, in_units(dataset)[0]
    assert (values.dtype, values.format, values.alpha) == (pixels.dtype.name, format, False)
    if pixels.dtype != np.uint8:
        assert values.ranges == tuple((x.min(), x.max()) for x in planes(pixels))
    np.testing.assert_allclose(restored, pixels, rtol=0, atol=1e-3)
    written = ImageFile("written", encoded(restored, values))
    np.testing.assert_array_equal(reading.as_stored(written, pixels.shape[-1]), restored)
    assert reading.header(written)[:4] == (pixels.shape[-1], values.dtype, format, values.planar)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("P", {}),
        ("CMYK", {}),
        ("YCbCr", {"compression": "jpeg"}),
        ("RGB", {"compression": "jpeg"}),
        ("RGB", {"compression": "tiff_lzw", "tiffinfo": {274: 6}}),
        ("RGB", {"save_all": True, "append_images": [Image.new("RGB", (24, 20))]}),
        ("1", {"compression": "group4"}),
        ("L", {"tiffinfo": {262: 0}}),
        ("P", {"compression": "zstd"}),
        ("RGBA", {}),
        ("LA", {"compression": "packbits"}),
    ],
)
def test_a_tiff_that_is_a_picture_has_pillows_pixels(tmp_path, read_all, mode, options):
    Image.fromarray(BYTES).convert("RGBA" if "A" in mode else "RGB").convert(mode).save(tmp_path / "a.tif", **options)
    seen = ImageOps.exif_transpose(Image.open(tmp_path / "a.tif")).convert("RGBA")
    seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen).convert("RGB")
    found = read_all(tmp_path, image_size=seen.size[::-1])["image"][0]
    np.testing.assert_array_equal(np.broadcast_to(found, np.shape(seen)), seen)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_deep_tiff_is_turned_as_a_picture_is(tmp_path, orientation):
    for name, pixels in ("deep", BYTES[..., 0].astype(np.uint16)), ("picture", BYTES[..., 0]):
        tifffile.imwrite(tmp_path / name, pixels, extratags=[(274, "H", 1, orientation)])
    deep, picture = (reading.as_stored(ImageFile(str(tmp_path / name)), 1) for name in ("deep", "picture"))
    np.testing.assert_array_equal(deep, picture)
    assert reading.upright_shape(ImageFile(str(tmp_path / "deep"))) == picture.shape[:2]


@pytest.mark.parametrize("save", [png, tiff()])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535)])
def test_alpha_is_composited_or_kept(tmp_path, open_data, save, white):
    sprite = np.dstack([RANDOM.integers(0, 200, (64, 64, 3)), DISC * white]).astype(white.dtype)
    save(tmp_path / "a", sprite)
    np.testing.assert_array_equal(
        in_units(open_data(tmp_path, image_size=64))[0], np.where(DISC[..., None], sprite[..., :3], white)
    )
    kept = open_data(tmp_path, image_size=64, channels=4)
    assert kept.spec.values.alpha
    np.testing.assert_array_equal(in_units(kept)[0], sprite)


def test_unseen_colours_do_not_seep_into_a_sprites_edge(tmp_path, write, read_all):
    write("a.png", np.where(DISC[..., None], np.uint8([200, 0, 0, 255]), np.uint8([0, 255, 0, 0])))
    (sprite,) = read_all(tmp_path, image_size=20, channels=4)["image"]
    assert len(np.unique(sprite[..., 3])) > 2 and (sprite[sprite[..., 3] > 0, :3] == (200, 0, 0)).all()


def test_a_band_that_pillow_wrote_as_alpha_can_be_kept_as_one(tmp_path, write, open_data):
    write("a.tif", BYTES)
    assert "data.channels=4" in open_data(tmp_path).notes[-1]
    assert open_data(tmp_path, channels=4).spec.values == Values(format="tif")


def nan(path):
    np.save(path, np.float32([[1, np.nan]]))


def cut_short(path):
    tiff(compression="zlib", rowsperstrip=2)(path, BANDS[..., :1])
    path.with_suffix(".tif").write_bytes(path.with_suffix(".tif").read_bytes()[:-200])


def header_alone(path):
    with path.with_suffix(".npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**5,) * 2})


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (nan, "1 values that are NaN"),
        (cut_short, "cut short"),
        (header_alone, "past the limit"),
        (lambda path: np.save(path, np.array([[{}]])), "holds object"),
        (lambda path: np.save(path, np.zeros((40, 28, 28))), "which axis has the channels"),
        (lambda path: np.save(path, np.zeros((9, 8, 8, 3))), "not one image"),
        (lambda path: planar_tiff(imagej=True, metadata={"axes": "ZYX"})(path, BANDS), "Z = 5.*channels=5"),
        (lambda path: (png(path, BANDS[..., :1]), png(path.with_name("b"), BYTES[..., :1])), "different types"),
        (lambda path: (np.save(path, BANDS), np.save(path.with_name("b"), BANDS / 9)), "different types"),
        (lambda path: (np.save(path, BANDS), np.save(path.with_name("b"), BANDS[..., :4])), "numbers of channels"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, open_data, save, message):
    save(tmp_path / "a")
    with pytest.raises(UserError, match=message):
        open_data(tmp_path)


def test_the_config_says_which_axis_has_the_channels(tmp_path, open_data):
    np.save(tmp_path / "a", cube := RANDOM.integers(999, size=(40, 28, 28)))
    np.testing.assert_array_equal(planes(in_units(open_data(tmp_path, channels=40, image_size=28))[0]), cube)


def test_a_deep_photograph_among_others_is_one_of_them(tmp_path, write, read_all):
    write("a.png", BYTES[..., :3]), write("b.png", BYTES[..., 1:]), np.save(tmp_path / "a_depth", BANDS)
    png(tmp_path / "c", BYTES[..., :3] * np.uint16(257))
    first, _, deep = read_all(tmp_path)["image"]
    np.testing.assert_array_equal(deep, first)


def test_the_range_is_the_training_splits_and_others_pass_it_unclipped(tmp_path, open_data, config, caplog):
    for folder, pixels in ("train", BANDS), ("val", BANDS + 100):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a", np.dstack([pixels[..., 0], np.full((20, 24), 7, np.uint16)]))
    np.save(tmp_path / "val" / "other_scale", BANDS[..., :2] * 30)
    train, held_out = (open_data(tmp_path, split, image_size=(20, 24)) for split in opening.SPLITS)
    low, high = int(BANDS[..., 0].min()), int(BANDS[..., 0].max())
    assert train.spec.values.ranges == held_out.spec.values.ranges == ((low, high), (7, 7))
    (scaled,) = next(loader.ordered_batches(held_out, 9))["image"]
    np.testing.assert_allclose(scaled[..., 0], (BANDS[..., 0] + 100.0 - low) / (high - low) * 2 - 1, atol=1e-6)
    assert (scaled[..., 1] == -1).all() and "other_scale.npy is uint16" in caplog.text
    np.save(tmp_path / "train" / "brighter", BANDS[..., :2] + 50)
    assert opening.open_dataset(config(tmp_path), known=train.spec).spec.values == train.spec.values


def test_a_given_window_may_leave_most_of_an_image_outside(tmp_path, open_data):
    np.save(tmp_path / "a", scan := np.where(DISC, 40, RANDOM.integers(-1050, -950, DISC.shape)).astype(np.int16))
    dataset = open_data(tmp_path, image_size=64, value_range=(0, 80))
    np.testing.assert_array_equal(in_units(dataset)[0, ..., 0], scan.clip(0, 80))
    with pytest.raises(UserError, match="all outside"):
        open_data(tmp_path, value_range=(2000, 3000))


def test_a_large_set_is_sampled_for_its_range(monkeypatch):
    monkeypatch.setattr(survey, "MOST_READ", 100)
    read = []

    def image(row):
        read.append(row)
        return BANDS[:4, :4, :1]

    found = survey.survey(survey.Side(pixels="continuous", size=10**7, image=image))
    assert found.values.ranges and "100 of the 10,000,000" in found.notes[0]
    assert len(read) < 500 and max(read) == 10**7 - 1


@pytest.mark.parametrize("marker", [np.float32(-9999), np.finfo(np.float32).min, np.finfo(np.float64).min])
def test_a_marker_of_no_data_is_remarked_on(tmp_path, open_data, marker):
    np.save(tmp_path / "a", np.where(DISC[:20, :24], marker, BANDS[..., 0]))
    np.save(tmp_path / "b", np.full((20, 24), marker))
    assert "data.value_range" in open_data(tmp_path).notes[-1]
    given = open_data(tmp_path, value_range=(0, 700))
    assert 200 < in_units(given)[0, 0, 0, 0] and in_units(given).max() < 600
    assert Values.from_json(json.loads(json.dumps(vars(given.spec.values))), 1) == given.spec.values


def test_prepared_data_keeps_two_bytes_and_every_level(tmp_path, config, open_data):
    (tmp_path / "raw").mkdir()
    np.save(tmp_path / "raw" / "a", pixels := RANDOM.integers(4096, size=(256, 256, 2), dtype=np.uint16))
    prepare.prepare(config(tmp_path / "raw", image_size=256), tmp_path / "out")
    assert (tmp_path / "out" / "train-00000.array_record").stat().st_size < 1.6 * pixels.nbytes
    for fields in {}, {"value_range": (0, 9000)}:
        dataset = open_data(tmp_path / "out", image_size=256, **fields)
        np.testing.assert_array_equal(in_units(dataset)[0], pixels)
    assert dataset.spec.values.ranges == ((0, 9000),) * 2


def palette(path, ids):
    image = Image.fromarray(ids[..., 0])
    image.putpalette(BYTES[..., :3].tobytes()[:768])
    image.save(path.with_suffix(".png"))


@pytest.mark.parametrize("fit", images.FITS)
@pytest.mark.parametrize(
    ("save", "ids"),
    [
        (png, np.uint8([7, 26])),
        (png, np.uint16([300, 26001])),
        (np.save, np.int64([-1, 3])),
        (np.save, np.float32([0, 1])),
        (palette, np.uint8([2, 9])),
    ],
)
def test_resizing_invents_no_id(tmp_path, write, noise, open_data, fit, save, ids):
    write("target/a.png", noise(45, 67, 3)), (tmp_path / "source").mkdir()
    save(tmp_path / "source" / "a", ids[DISC[..., None].astype(int)])
    dataset = open_data(tmp_path, degrade="auto", fit=fit, image_size=20)
    stored = reading.as_stored(ImageFile(str(*(tmp_path / "source").iterdir())), dataset.spec.source_channels)
    resized = dataset.fetch(np.array([0]), (20, 20), np.array([images.CENTRE]))[0]["source"]
    assert set(np.unique(resized)) == set(np.unique(stored)) and dataset.spec.values == Values()


def test_lines_are_blended_unless_the_config_calls_them_ids(tmp_path, write, read_all):
    write("a.png", np.eye(64, dtype=np.uint8) * 255)
    assert len(np.unique(read_all(tmp_path, image_size=20)["image"])) > 2
    assert set(np.unique(read_all(tmp_path, image_size=20, pixels="ids")["image"])) == {0, 255}


def test_what_is_taken_for_ids():
    from scipy.ndimage import gaussian_filter

    cells = RANDOM.permutation(144).reshape(12, 12).repeat(9, 0).repeat(9, 1)
    gradients = np.indices((32, 32))[1] * 130, np.indices((256, 256))[1] // 9
    others = *gradients, gaussian_filter(DISC * 255, 1), RANDOM.poisson(4, (64, 64)), np.full((64, 64), 9)
    assert all(look_like_ids([pixels[..., None]] * 2, False) for pixels in (cells, DISC * 1, BANDS[..., 0] % 5))
    assert not any(look_like_ids([pixels[..., None]] * 2, False) for pixels in others)
    assert not look_like_ids((DISC[..., None] * level for level in range(900, 909)), False)


def test_an_id_map_that_is_made_holds_only_ids():
    made = Values("ids", ids=((7,), (26,))).restore(np.float32([[0], [15], [18], [200]]) / 127.5 - 1)
    assert made.ravel().tolist() == [7, 7, 26, 26]


def test_resizing_keeps_a_ramps_levels_and_does_not_ring(tmp_path, open_data):
    np.save(tmp_path / "a", np.tile(np.arange(1000, 1128, dtype=np.int16), (128, 1)))
    np.save(tmp_path / "b", np.where(DISC, 3000, -1000).astype(np.int16))
    dataset = open_data(tmp_path, image_size=48, pixels="continuous")
    ramp, disc = dataset.fetch(np.arange(2), (48, 48), np.zeros((2, 2)))[0]["image"]
    np.testing.assert_allclose(ramp[9, 2:-2, 0], (1000 + (np.arange(48) + 0.5) * 128 / 48 - 0.5)[2:-2], atol=0.55)
    assert (disc.min(), disc.max()) == (-1000, 3000)


def test_degradations_keep_a_scans_levels(tmp_path, open_data):
    from scipy.ndimage import gaussian_filter

    np.save(tmp_path / "a", scan := RANDOM.integers(4096, size=(20, 20, 5), dtype=np.uint16))

    def source(degrade):
        return in_units(open_data(tmp_path, image_size=20, degrade=degrade, value_range=(0, 4096)), "source")[0]

    masked = scan.copy()
    masked[5:15, 5:15] = 2048
    np.testing.assert_array_equal(source("masked_centre"), masked)
    np.testing.assert_allclose(source("blur(0.1)"), gaussian_filter(scan * 1.0, (2, 2, 0), mode="nearest"), atol=0.51)
    np.testing.assert_allclose(source("greyscale")[..., 0], scan.mean(-1), atol=0.51)
    assert set(np.unique(source("outlines"))) == {0, 255}


@pytest.mark.parametrize("fit", images.FITS)
@pytest.mark.parametrize("shape", [(1, 20_000), (20_000, 1)])
def test_a_strip_is_never_enlarged_whole(monkeypatch, fit, shape):
    sizes, resize = [], Image.Image.resize

    def noted(image, size, *args):
        sizes.append(size[0] * size[1] if len(args) > 1 else size[0] * max(size[1], image.height))
        return resize(image, size, *args)

    monkeypatch.setattr(Image.Image, "resize", noted)
    ramp = np.linspace(0, 200, 20_000).astype(np.uint8).reshape(shape)
    result = np.asarray(images.FITS[fit](Image.fromarray(ramp), (256, 256), images.CENTRE))
    assert result.shape == (256, 256) and max(sizes) <= 256**2
    assert fit == "pad" or abs(result.mean() - 99.5) < 1


def test_a_header_is_read_without_the_pixels():
    tifffile.imwrite(file := io.BytesIO(), np.zeros((2000, 2000), np.float32), compression="zlib")
    tracemalloc.start()
    assert reading.header(ImageFile("a.tif", file.getvalue())).dtype == "float32"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


@pytest.mark.parametrize("unit", [np.float32(3e38), np.float64(1e60), np.float64(1e-60)])
def test_a_range_of_any_size_survives_resizing(tmp_path, open_data, unit):
    np.save(tmp_path / "a", np.tile(np.linspace(-1, 1, 64, dtype=unit.dtype), (64, 1)) * unit)
    resized = in_units(open_data(tmp_path, image_size=16))[0, 0, 2:-2, 0]
    np.testing.assert_allclose(resized / unit, np.linspace(-1, 1, 64).reshape(16, 4).mean(1)[2:-2], atol=1e-5)


def test_low_ids_are_spread_over_the_range(tmp_path, write, read_all, open_data):
    write("a.png", DISC.astype(np.uint8))
    assert set(np.unique(read_all(tmp_path)["image"])) == {-1, 1}
    assert set(np.unique(in_units(open_data(tmp_path)))) == {0, 1}


def test_a_gif_is_a_mask_only_if_it_is_grey(tmp_path, write, open_data):
    for colour, kind in ((255, 255, 255), "ids"), ((200, 40, 40), "continuous"):
        write("a.gif", DISC[..., None] * np.uint8(colour))
        assert open_data(tmp_path).spec.values.kind == kind


def test_channels_may_be_meant_for_the_sources_alone(tmp_path, write, open_data):
    write("target/a.png", BYTES[..., :3]), (tmp_path / "source").mkdir()
    np.save(tmp_path / "source" / "a", RANDOM.uniform(size=(31, 20, 24)))
    spec = open_data(tmp_path, degrade="auto", channels=31).spec
    assert (spec.source_channels, spec.channels) == (31, 3)
    np.save(tmp_path / "source" / "a", BANDS)
    with pytest.raises(UserError, match="data.channels is 31"):
        open_data(tmp_path, degrade="auto", channels=31)


@pytest.mark.parametrize("shape", [(8, 8, 13), (13, 8, 8)])
def test_a_square_patch_may_have_more_bands_than_rows(tmp_path, open_data, shape):
    np.save(tmp_path / "a", RANDOM.uniform(size=shape))
    assert open_data(tmp_path).spec.channels == 13


def test_a_refusal_pairs_pictures_with_the_arrays_beside_them(tmp_path, write, open_data, config, follow):
    for name in "ab":
        write(f"{name}.png", BYTES[..., :3]), np.save(tmp_path / f"{name}_depth", BANDS[..., 0])
    with pytest.raises(UserError) as refusal:
        open_data(tmp_path, degrade="auto")
    assert len(opening.open_dataset(config(degrade="auto", **follow(refusal)[0]))) == 2
