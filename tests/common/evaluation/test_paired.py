import numpy as np
import pytest
import skimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from common.errors import UserError
from common.evaluation import metrics
from common.evaluation.paired import PairScorer
from common.pretrained import lpips
from common.values import Values

PHOTO = skimage.data.astronaut()
WINDOW = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def load():
        raise UserError("No network.")

    monkeypatch.setattr(lpips, "load", load)


def expected(pairs, span):
    each = [
        (peak_signal_noise_ratio(a, b, data_range=span), structural_similarity(a, b, data_range=span, **WINDOW))
        for a, b in pairs
    ]
    return pytest.approx(np.mean(each, 0), abs=1e-4)


def test_pictures_of_any_size_score_as_in_scikit_image_with_two_programs():
    sizes = (300, 139), (131, 256), (40, 31), (138, 129)
    pairs = [(PHOTO[:h, :w], PHOTO[1 : h + 1, :w] // step * step) for step, (h, w) in enumerate(sizes, 9)]
    before = metrics.ssim_map._cache_size()
    (scores,) = PairScorer(Values(), 3, scale=4).score((target, [image]) for target, image in pairs)
    assert metrics.ssim_map._cache_size() <= before + 2
    assert [scores["psnr"], scores["ssim"]] == expected(pairs, 255)
    lumas = [[skimage.color.rgb2ycbcr(x)[4:-4, 4:-4, :1] for x in pair] for pair in pairs]
    assert [scores["psnr_y"], scores["ssim_y"]] == expected(lumas, 255)
    assert "lpips" not in scores and scores["warning"] == "LPIPS is missing. No network."


def test_measurements_are_scored_on_their_range(noise):
    values, target = Values(dtype="int16", ranges=((-1000, 3000),) * 3), noise(30, 20, 3).astype(np.int16) * 9
    image = target + noise(30, 20, 3)
    (scores,) = PairScorer(values, 3, scale=2).score([(values.scale(target), [values.scale(image)])])
    assert [scores["psnr"], scores["ssim"]] == expected([(target + 1000.0, image + 1000.0)], 4000)
    assert list(scores) == ["psnr", "ssim", "mse", "count", "protocol"]


def test_an_exact_image_does_not_hide_the_others(noise):
    x = noise(20, 20, 1)
    exact, partly = PairScorer(Values(), 1).score([(x, [x, x]), (x, [x, x ^ 1])])
    assert exact["psnr"] is None and exact["ssim"] == pytest.approx(1)
    assert partly["psnr"] == partly["psnr_y"] == pytest.approx(20 * np.log10(255), abs=1e-3)
    assert "psnr leaves out 1 images" in partly["warning"]
