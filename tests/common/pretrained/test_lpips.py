"""The figures are those of the authors' lpips 0.1.4, with net="vgg", on crops of scikit-image's astronaut."""

import jax
import numpy as np
import pytest
import skimage

from common.data import to_float
from common.evaluation import perceptual
from common.evaluation.paired import PairScorer
from common.networks.backend import selection
from common.pretrained import lpips
from common.values import Values

PHOTO = skimage.data.astronaut()


@pytest.fixture(scope="module")
def params():
    return jax.device_put(lpips.load())


@pytest.fixture(autouse=True)
def plain_convolutions():
    with selection.using("gpu"):  # a CPU's own take seconds to compile
        yield


def test_a_distance_is_the_authors_and_has_a_gradient(params):
    a, b = to_float(PHOTO[None, 100:116, 200:219, :1]), to_float(PHOTO[None, 100:116, 201:220, :1])
    measure = jax.jit(jax.value_and_grad(lambda x, params: lpips.distance(params, x, b)[0]))
    distance, gradient = measure(a, params)
    assert distance == pytest.approx(0.02847751, abs=1e-5)
    assert measure(a - 0.01 * gradient, params)[0] < distance


def test_padded_pictures_score_as_the_authors_do():
    square = PHOTO[60:124, 180:244]
    examples = [(PHOTO[100:137, 200:253], [PHOTO[101:138, 200:253]]), (square, [square // 32 * 32])]
    (scores,) = PairScorer(Values(), 3).score(examples)
    assert scores["lpips"] == pytest.approx((0.05045515 + 0.2265359) / 2, abs=1e-5) and "warning" not in scores


@pytest.mark.parametrize(
    ("target", "image", "expected"),
    [
        (np.s_[:275, 200:221], np.s_[1:276, 200:221], 0.05700166),
        (np.s_[200:221, :275], np.s_[201:222, :275], 0.02793722),
    ],
)
def test_tiles_change_nothing(params, monkeypatch, target, image, expected):
    monkeypatch.setattr(perceptual, "SIDES", (32, 224))
    assert perceptual.distances(params, [PHOTO[image]], PHOTO[target]) == pytest.approx([expected], abs=1e-6)
