import itertools

import numpy as np
import pytest
import scipy.linalg
import skimage
import torch

from common.data import to_float
from common.evaluation import metrics


@pytest.fixture
def features():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(12, 48)) / 4
    samples, reference = random.normal(0.3, 0.9, (700, 12)) @ mixing, random.normal(size=(500, 12)) @ mixing
    return tuple((x + random.normal(1, 0.1, x.shape)).astype(np.float32) for x in (samples, reference))


def frechet(samples, reference):
    moments = metrics.Moments(samples.shape[1])
    for part in np.array_split(samples, 3):
        moments.add(part)
    return metrics.frechet(moments, reference.mean(0), metrics.covariance_root(np.cov(reference.T)))


def test_frechet_matches_scipy(features):
    x, y = features
    a, b = np.cov(x.T), np.cov(y.T)
    expected = ((x.mean(0) - y.mean(0)) ** 2).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet(x, y) == pytest.approx(expected, rel=1e-5)


def test_frechet_with_singular_covariances_is_the_squared_shift(features):
    few = features[0][:10]
    assert frechet(few + 0.5, few) == pytest.approx(48 * 0.25, rel=1e-5)


def test_inception_score_matches_torch_fidelity(fidelity):
    logits = np.random.default_rng(0).normal(0, 3, (600, 20)).astype(np.float32)
    expected = fidelity.metric_isc.isc_features_to_metric(torch.tensor(logits), splits=3, shuffle=False)
    assert metrics.inception_score(logits, split_size=200) == pytest.approx(expected["inception_score_mean"], rel=1e-6)


def test_inception_score_counts_certain_classes():
    assert metrics.inception_score(np.eye(7) * 1e4) == pytest.approx(7)


@pytest.mark.parametrize("block_pairs", [metrics.BLOCK_PAIRS, 45_000])
def test_kid_precision_and_recall_match_torch_fidelity(fidelity, features, monkeypatch, block_pairs):
    monkeypatch.setattr(metrics, "BLOCK_PAIRS", block_pairs)
    x, y = features
    scores = metrics.kid_precision_recall(metrics.cloud(x), metrics.cloud(y))
    expected = fidelity.metric_prc.prc_features_to_metric(torch.tensor(x), torch.tensor(y), verbose=False)
    assert 0.2 < scores["recall"] < scores["precision"] < 0.99
    assert scores["precision"] == pytest.approx(expected["precision"], abs=1e-6)
    assert scores["recall"] == pytest.approx(expected["recall"], abs=1e-6)

    kid = metrics.kid_precision_recall(metrics.cloud(x[:500]), metrics.cloud(y))["kid"]  # it takes equal counts only
    assert kid == pytest.approx(fidelity.metric_kid.kernel_mmd(x[:500].astype(float), y.astype(float)), rel=1e-4)


def test_kid_with_unequal_counts_matches_scikit_learn(features):
    from sklearn.metrics.pairwise import polynomial_kernel

    x, y = (points.astype(float) for points in features)
    within = sum(polynomial_kernel(points)[np.triu_indices(len(points), 1)].mean() for points in (x, y))
    kid = metrics.kid_precision_recall(*map(metrics.cloud, features))["kid"]
    assert kid == pytest.approx(within - 2 * polynomial_kernel(x, y).mean(), rel=1e-4)


def test_afd_weighs_sources_equally_and_skips_single_images(features):
    x, ids = features[0][:8], np.array([9, 4, 9, 7, 4, 9, 9, 1])
    spreads = [np.mean([np.linalg.norm(a - b) for a, b in itertools.permutations(x[ids == i], 2)]) for i in (4, 9)]
    assert metrics.afd(x, ids) == pytest.approx(np.mean(spreads), rel=1e-6)
    assert metrics.afd(x, np.arange(8)) is None


@pytest.mark.parametrize("shape, sigma", [((40, 56, 3), 1.5), ((28, 28, 1), 1.5), ((8, 8, 1), 0.9)])
def test_paired_metrics_match_scikit_image(noise, shape, sigma):
    x = skimage.util.img_as_ubyte(skimage.filters.gaussian(noise(*shape), 1, channel_axis=-1))
    y = x // 8 * 7 + noise(*shape) // 8
    pair = to_float(x[None]), to_float(y[None])
    options = {"gaussian_weights": True, "sigma": sigma, "use_sample_covariance": False, "channel_axis": -1}
    mse = metrics.mse(*pair).item()
    assert mse == pytest.approx(skimage.metrics.mean_squared_error(x, y) / 127.5**2, rel=1e-4)
    assert metrics.psnr(mse) == pytest.approx(skimage.metrics.peak_signal_noise_ratio(x, y), rel=1e-4)
    assert metrics.ssim(*pair).item() == pytest.approx(skimage.metrics.structural_similarity(x, y, **options), abs=1e-4)
