"""Tables 5 and 6 of the SDB paper, on Fashion-MNIST's pixels. Run with -s to see the figures."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from common.evaluation.scoring import Scorer

FOLDER = Path("/usr/share/datasets/fashion-mnist")
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="It needs Debian's dataset-fashion-mnist.")

SOURCES, REPEATS = 1000, 4


def read(name, offset):
    with gzip.open(FOLDER / f"{name}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=offset)


@pytest.fixture(scope="module")
def classes():
    """The 1,000 test images of each class."""
    images, labels = read("t10k-images-idx3", 16).reshape(-1, 784), read("t10k-labels-idx1", 8)
    return images[labels.argsort(kind="stable")].reshape(10, 1000, 28, 28, 1)


def measure(scorer, models):
    """AFD and the Fréchet distance of each model's images [sources, repeats, 28, 28, 1]."""
    ids = np.arange(SOURCES).repeat(REPEATS)
    scores = [scorer.score([{"image": images.reshape(-1, 28, 28, 1), "source_id": ids}]) for images in models]
    afd, frechet = (np.array([score[name] for score in scores]) for name in ("afd", "frechet"))
    print(f"\nAFD {afd.round(2)}\nFréchet {frechet.round(2)}")
    return afd, frechet


def test_afd_counts_modes_that_frechet_does_not_see(classes, image_set):
    scorer = Scorer("pixels", image_set(read("train-images-idx3", 16).reshape(-1, 28, 28, 1)[:SOURCES]))
    pools = classes.reshape(SOURCES, 10, 28, 28, 1)  # a source stands for ten images of one class
    random, modes = np.random.default_rng(0), np.array([1, 2, 5, 10])
    models = [pools[np.arange(SOURCES)[:, None], random.integers(k, size=(SOURCES, REPEATS))] for k in modes]
    afd, _ = measure(scorer, models)
    assert afd[0] == 0
    np.testing.assert_allclose(afd / afd[-1] * 0.9, 1 - 1 / modes, atol=0.03)

    # One image a source keeps the number of distinct images, and so the estimate's bias, the same for every k.
    frechet = np.array([scorer.score([{"image": images[:, 0]}])["frechet"] for images in models])
    print(f"Fréchet of one image a source {frechet.round(2)}")
    assert frechet.max() < 1.1 * frechet.min()


def test_afd_rises_with_jitter(classes, image_set):
    real = classes[:, : SOURCES // 10].reshape(SOURCES, 1, 28, 28, 1)
    random = np.random.default_rng(0)

    def jitter(strength):
        """ColorJitter's brightness and contrast; grey images have no saturation or hue."""
        brightness, contrast = random.uniform(1 - strength, 1 + strength, (2, SOURCES, REPEATS, 1, 1, 1))
        x = (real * brightness).clip(0, 255)
        mean = x.mean((2, 3), keepdims=True)
        return (mean + contrast * (x - mean)).clip(0, 255).round().astype(np.uint8)

    afd, frechet = measure(Scorer("pixels", image_set(real[:, 0])), map(jitter, np.arange(1, 9) / 10))
    assert (np.diff(afd) > 0).all() and (np.diff(frechet) > 0).all()
