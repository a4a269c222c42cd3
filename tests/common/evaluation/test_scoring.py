import json

import numpy as np
import pytest
import scipy.linalg
import skimage

from common.data import to_float
from common.errors import UserError
from common.evaluation import features, metrics, scoring
from common.evaluation.scoring import ImageSet, Scorer, read_npz


def flat(images):
    return to_float(images).reshape(len(images), -1)


def frechet(x, mean, covariance):
    own = np.cov(x.T)
    return ((x.mean(0) - mean) ** 2).sum() + np.trace(own + covariance - 2 * scipy.linalg.sqrtm(own @ covariance).real)


@pytest.fixture
def small_inception(monkeypatch):
    """Stands in for the network, with outputs that are easy to predict."""

    def apply(params, images):
        x = flat(images) * params["gain"]
        return {"features": x[:, :6], "spatial": x[:, 6:10], "logits": x[:, 10:]}

    def network(gain=1.0):
        return features.FeatureNetwork("inception", "some", lambda: (apply, {"gain": np.float32(gain)}))

    monkeypatch.setattr("common.evaluation.scoring.FEATURES", {**features.FEATURES, "inception": network})


def test_scores_and_protocol_whatever_the_batches(noise, image_set):
    reference, images = noise(90, 4, 4, 1), noise(60, 4, 4, 1) // 2
    whole = {"image": images, "target": reference[:60], "source_id": np.arange(60) % 20}
    scorer = Scorer("pixels", image_set(reference))
    scores = scorer.score({name: rows[i : i + 7] for name, rows in whole.items()} for i in range(0, 60, 7))
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert list(scores) == ["frechet", "kid", "precision", "recall", "afd", "mse", "psnr", "ssim", "count", "protocol"]
    x, y = flat(images), flat(reference)
    assert scores["frechet"] == pytest.approx(frechet(x, y.mean(0), np.cov(y.T)), rel=1e-5)
    assert scores["afd"] == pytest.approx(metrics.afd(x, whole["source_id"]))
    assert scores["psnr"] == pytest.approx(skimage.metrics.peak_signal_noise_ratio(reference[:60], images), rel=1e-5)
    protocol = scores.pop("protocol")
    assert protocol.items() >= {"features": "pixels", "count": 60, "reference_count": 90, "resizing": "none"}.items()
    at_once = scorer.score([whole])
    assert scores == pytest.approx({name: at_once[name] for name in scores}, rel=1e-4)


def test_a_perfect_copy(noise, image_set):
    images = noise(40, 4, 4, 1)
    scores = Scorer("pixels", image_set(images)).score([{"image": images, "target": images, "source_id": range(40)}])
    expected = {"frechet": 0, "precision": 1, "recall": 1, "mse": 0, "ssim": 1}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert scores["psnr"] is None and "afd" not in scores


def test_too_few_images_for_the_width_are_named(noise, image_set):
    assert (
        "20 samples"
        in Scorer("pixels", image_set(noise(40, 4, 4, 1))).score([{"image": noise(20, 4, 4, 1)}])["warning"]
    )
    scores = Scorer("pixels", image_set(noise(20, 4, 4, 1), "two")).score([{"image": noise(40, 4, 4, 1)}])
    assert "20 reference images" in scores["warning"]


def test_the_cache_follows_data_weights_and_version(noise, cache, small_inception, monkeypatch):
    images, reads = noise(40, 4, 4, 1), []

    def batches():
        reads.append(1)
        yield {"image": images}

    def score(choice="inception", fingerprint="one"):
        return Scorer(choice, ImageSet("test", fingerprint, batches)).score([{"image": images // 2}])

    first = score()
    assert score() == first and len(reads) == 1
    (file,) = (cache / "statistics").iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert score() == first and len(reads) == 2
    score(fingerprint="two"), score("inception(gain=2.0)"), score("pixels")
    monkeypatch.setattr(scoring, "PROTOCOL_VERSION", -1)
    score()
    assert len(reads) == 6


def test_an_unwritable_cache_still_scores(noise, image_set, cache, caplog):
    cache.write_text("a file, not a folder")
    assert Scorer("pixels", image_set(noise(40, 4, 4, 1))).score([{"image": noise(40, 4, 4, 1)}])["frechet"] > 0
    assert "ANYSTEP_CACHE" in caplog.text


def test_adm_statistics_serve_inception_alone(noise, tmp_path, small_inception):
    reference, images = noise(40, 4, 4, 1), noise(40, 4, 4, 1)
    stored = {"mu": np.ones(6), "sigma": 2 * np.eye(6), "mu_s": -np.ones(4), "sigma_s": 3 * np.eye(4)}
    np.savez(tmp_path / "adm.npz", reference, **stored)
    scores = Scorer("inception", read_npz(tmp_path / "adm.npz")).score([{"image": images}])
    x, y = flat(images), flat(reference)
    assert scores["fid"] == scores["frechet"] == pytest.approx(frechet(x[:, :6], stored["mu"], stored["sigma"]), 1e-5)
    assert scores["sfid"] == pytest.approx(frechet(x[:, 6:10], stored["mu_s"], stored["sigma_s"]), 1e-5)
    assert scores["inception_score"] == pytest.approx(metrics.inception_score(x[:, 10:]))
    assert scores["protocol"]["reference_statistics"] == "stored"

    scores = Scorer("pixels", read_npz(tmp_path / "adm.npz")).score([{"image": images}])
    assert scores["frechet"] == pytest.approx(frechet(x, y.mean(0), np.cov(y.T)), 1e-5) and "fid" not in scores

    np.savez(tmp_path / "other.npz", reference, mu=np.ones(5), sigma=np.eye(5))
    with pytest.raises(UserError, match="not Inception's"):
        Scorer("inception", read_npz(tmp_path / "other.npz")).score([{"image": images}])


def test_a_large_sorted_reference_is_thinned_evenly(noise, image_set, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_REFERENCE_POINTS", 200)
    dark, bright = noise(500, 2, 2, 1) // 4, noise(500, 2, 2, 1) // 4 + 192
    scores = Scorer("pixels", image_set(np.concatenate([dark, bright]))).score([{"image": bright}])
    assert scores["recall"] == pytest.approx(0.5, abs=0.1) and scores["protocol"]["reference_count"] == 1000


@pytest.mark.parametrize(
    "batches, message",
    [
        ([], "needs 2 images, not 0"),
        ([{"image": np.zeros((1, 4, 4, 1), np.uint8)}], "needs 2 images, not 1"),
        ([{"image": np.zeros((9, 2, 8, 1), np.uint8)}], "one shape"),
        ([{"image": np.zeros((9, 4, 4, 1))}], "must be uint8"),
        ([{"image": np.zeros((9, 4, 4, 1), np.uint8), "target": np.zeros((9, 4, 4, 3), np.uint8)}], "Targets"),
        ([{"image": np.zeros((9, 4, 4, 1), np.uint8), "source_id": np.arange(8)}], "all or none"),
    ],
)
def test_samples_that_cannot_be_scored(noise, image_set, batches, message):
    with pytest.raises(UserError, match=message):
        Scorer("pixels", image_set(noise(40, 4, 4, 1))).score(batches)


def test_two_pairs_are_scored_without_neighbours(noise, image_set):
    targets = noise(2, 4, 4, 1)
    scores = Scorer("pixels", image_set(targets)).score([{"image": targets ^ 1, "target": targets}])
    assert scores["psnr"] == pytest.approx(20 * np.log10(255), abs=1e-3) and "precision" not in scores


def test_a_short_last_batch_compiles_nothing(noise, image_set, monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_PAIRS", 23 * 5)
    compiled, images = (metrics.mse, metrics.ssim, metrics._within, metrics._between), noise(23, 5, 3, 1)
    before = [function._cache_size() for function in compiled]
    Scorer("pixels", image_set(images)).score({"image": x, "target": x // 2} for x in np.split(images, [10, 20]))
    assert [function._cache_size() - 1 for function in compiled] == before
