import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.values import Values
from input_pipeline import images, loader, reading
from input_pipeline.sources.files import find_images


def read(path, channels=3, kind="continuous"):
    [file] = find_images(str(path)).values()
    return images.to_array(reading.decode(images.ImageFile(file), channels, Values(kind)))


@pytest.mark.parametrize(
    "name, kind", [("a.webp", "WEBP"), ("a.bmp", "BMP"), ("a.tif", "TIFF"), ("a.jpg", "PNG"), ("a.PNG", "PNG")]
)
def test_lossless_formats(tmp_path, noise, read_all, name, kind):
    pixels = noise(8, 8, 3)
    Image.fromarray(pixels).save(tmp_path / name, kind, lossless=True)
    np.testing.assert_array_equal(read_all(tmp_path)["image"][0], pixels)


@pytest.mark.parametrize("name, mode", [("a.JPEG", "RGB"), ("a.Jpg", "RGB"), ("a.jpg", "CMYK"), ("a.tif", "CMYK")])
def test_jpeg_and_cmyk(tmp_path, read_all, name, mode):
    Image.new("RGB", (8, 8), (200, 100, 30)).convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(read_all(tmp_path)["image"][0, 4, 4], (200, 100, 30), atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jpg"])
@pytest.mark.parametrize("orientation, turns", [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, name, orientation, turns):
    upright = np.kron([[0, 50], [100, 150], [200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_allclose(read(tmp_path, 1)[..., 0], upright, atol=2)
    assert reading.upright_shape(images.ImageFile(str(tmp_path / name))) == upright.shape


def test_grey_and_palette_take_the_runs_channels(tmp_path, noise, write, read_all):
    grey = noise(8, 8)
    write("a.png", grey)
    np.testing.assert_array_equal(read_all(tmp_path)["image"][0], grey[..., None])
    np.testing.assert_array_equal(read_all(tmp_path, channels=3)["image"][0], np.dstack([grey] * 3))
    palette, image = noise(256, 3), Image.fromarray(grey)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / "b.png")
    np.testing.assert_array_equal(read_all(tmp_path)["image"], [np.dstack([grey] * 3), palette[grey]])
    np.testing.assert_allclose(
        read_all(tmp_path, channels=1)["image"][1, ..., 0], palette[grey] @ [0.299, 0.587, 0.114], atol=0.6
    )


@pytest.mark.parametrize("bands", [2, 4])
def test_alpha_is_composited_on_white(noise, write, bands):
    pixels = noise(8, 8, bands)
    alpha = pixels[..., -1:] / 255
    np.testing.assert_allclose(
        read(write("a.png", pixels), bands - 1), pixels[..., :-1] * alpha + 255 * (1 - alpha), atol=1
    )


def test_palette_transparency_is_white(tmp_path):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([9, 9, 9, 200, 0, 0])
    image.save(tmp_path / "a.png", transparency=0)
    assert read(tmp_path).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize(
    "name, dtype, step", [("a.png", "<u2", 257), ("a.tif", "<u2", 257), ("a.tif", ">u2", 257), ("a.tif", "f4", 1 / 255)]
)
def test_as_eight_bit_deep_images_are_scaled_from_their_whole_range(tmp_path, noise, read_all, name, dtype, step):
    grey = noise(8, 8) // 2
    Image.fromarray((grey.astype(float) * step).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(read_all(tmp_path, pixels="eight_bit")["image"][0], grey[..., None])


def test_floats_of_unknown_range_are_not_clipped(tmp_path):
    Image.fromarray(np.float32([[0, 40]])).save(tmp_path / "metres.tif")
    with pytest.raises(UserError, match="metres.tif.*from 0 to 1"):
        read(tmp_path, kind="eight_bit")


def test_fits(tmp_path, noise, write, read_all):
    pixels = noise(8, 13, 3)
    write("a.png", pixels)
    np.testing.assert_array_equal(read_all(tmp_path)["image"][0], pixels[:, 2:10])
    padded = read_all(tmp_path, fit="pad", image_size=(12, 13))["image"][0]
    np.testing.assert_array_equal(padded, np.pad(pixels, ((2, 2), (0, 0), (0, 0))))
    write("a.png", np.repeat(np.uint8([[0] * 8 + [200] * 24]), 8, 0))
    np.testing.assert_allclose(read_all(tmp_path, fit="stretch")["image"][0, 0, [0, 3, 7], 0], [0, 200, 200], atol=3)


@pytest.mark.parametrize("fit", images.FITS)
def test_resizing_is_antialiased(tmp_path, write, read_all, fit):
    write("stripes.png", np.tile(np.uint8([0, 255]), (56, 28)))
    np.testing.assert_allclose(read_all(tmp_path, fit=fit)["image"], 127.5, atol=8)


def test_adm_crop_halves_before_it_resamples(tmp_path, noise, write, read_all):
    pixels = noise(45, 70, 3)
    write("a.png", pixels)
    image = Image.fromarray(pixels).resize((35, 22), Image.BOX).resize((17, 11), Image.BOX)
    expected = np.asarray(image.resize((12, 8), Image.BICUBIC))[:, 2:10]
    np.testing.assert_array_equal(read_all(tmp_path, fit="adm")["image"][0], expected)


def test_a_pair_shares_its_crop_and_flip(tmp_path, noise, write, open_data):
    pixels = noise(8, 11, 3)
    write("source/a.png", 255 - pixels), write("target/a.png", pixels)
    dataset = open_data(tmp_path, degrade="auto", fit="random_crop", flip=True)
    batch = next(loader.train_batches(dataset, batch_size=96, seed=0))
    np.testing.assert_array_equal(batch["source"], 255 - batch["image"])
    crops = {pixels[:, left : left + 8][:, ::way].tobytes() for left in range(4) for way in (1, -1)}
    assert {image.tobytes() for image in batch["image"]} == crops


def test_bad_files_are_named_at_the_start(tmp_path, noise, write, open_data, caplog):
    write("good.png")
    for name in ("cut.jpg", "short.png"):
        path = write(name, noise(64, 64, 3))
        path.write_bytes(path.read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    (tmp_path / "link.png").symlink_to("nowhere")
    for fit in ("crop", "random_crop"):
        caplog.clear()
        assert open_data(tmp_path, fit=fit).names == ["good"]
        assert all(text in caplog.text for text in ("cut.jpg", "short.png", "empty.png", "link.png", "4 of 5"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 14_000])
def test_pixel_limit(tmp_path, open_data, side):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))  # a header alone: nothing is decoded
    with pytest.raises(UserError, match="huge.pgm.*100,000,000 pixels"):
        open_data(tmp_path)
