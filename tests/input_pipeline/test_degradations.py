import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.values import Values
from input_pipeline import degradations
from input_pipeline.degradations import made_from


@pytest.mark.parametrize("side", [8, 28, 256])
def test_the_outline_of_a_disc_is_a_thin_ring_whatever_its_brightness(side):
    radius = np.hypot(*(np.indices((side, side)) - (side - 1) / 2))
    disc = (radius < side / 3)[None, ..., None]
    bright, dim = (degradations.outlines()(disc * np.uint8(level))[0, ..., 0] for level in (240, 120))
    assert set(np.unique(bright)) == {0, 255}
    assert np.abs(radius[bright > 0] - side / 3).max() < 1.5
    assert 0.7 < (bright > 0).sum() / (2 * np.pi * side / 3) < 1.3
    assert (bright != dim).mean() < 0.005


def test_a_nearly_flat_image_has_no_outline(noise):
    assert not degradations.outlines()(100 + noise(2, 28, 28, 3) % 3).any()


def test_greyscale_is_pillows(noise):
    images = noise(1, 8, 8, 3)
    np.testing.assert_allclose(
        degradations.greyscale()(images)[0, ..., 0], Image.fromarray(images[0]).convert("L"), atol=1
    )


def test_blur_turns_a_step_into_the_error_function():
    from scipy.stats import norm

    images = np.zeros((2, 40, 40, 3), np.uint8)
    images[0, :, 20:, 0] = 255
    blurred = degradations.blur(0.1)(images)
    np.testing.assert_allclose(blurred[0, 7, :, 0], 255 * norm.cdf(np.arange(40), 19.5, 4), atol=1)
    assert not blurred[1].any() and not blurred[..., 1:].any()


def test_masked_centre():
    images = np.zeros((1, 8, 16, 1), np.uint8)
    np.testing.assert_array_equal(
        degradations.masked_centre()(images)[0, ..., 0], np.pad(np.full((4, 8), 128), ((2,), (4,)))
    )
    assert not images.any()


@pytest.mark.parametrize("degrade", [lambda x: x + 0.5, lambda x: x[:, ::2, ::2], lambda x: x[..., 0]])
def test_a_plugins_degradation_must_keep_the_type_and_size(degrade):
    with pytest.raises(UserError, match="must keep"):
        made_from(degrade, (8, 8, 3), Values())
