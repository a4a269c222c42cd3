import dataclasses
import gzip
import socket
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

from common.data import DataSpec
from common.errors import UserError
from input_pipeline import loader


def test_digits(open_data, read_all):
    real, batch = load_digits(), read_all("digits", image_size=0)
    np.testing.assert_allclose(batch["image"][..., 0], real.images * 255 / 16, atol=0.5)
    np.testing.assert_array_equal(batch["label"], real.target)
    assert 70 < len(open_data("digits", "held_out", held_out_share=0.05)) < 110
    assert read_all("digits", image_size=(16, 12), channels=3)["image"].shape == (1797, 16, 12, 3)
    assert not list(loader.ordered_batches(open_data("digits", "held_out"), 4))


def test_fashion_mnist(tmp_path, noise, read_all):
    parts = {"train": noise(3, 28, 28), "t10k": noise(2, 28, 28)}
    for prefix, images in parts.items():
        header = np.array([2051, *images.shape], ">u4").tobytes()
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
        labels = np.array([2049, len(images)], ">u4").tobytes() + bytes([len(images)] * len(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    for split, images in zip(("train", "held_out"), parts.values(), strict=True):
        batch = read_all(f"fashion_mnist('{tmp_path}')", split, image_size=0)
        np.testing.assert_array_equal(batch["image"][..., 0], images)
        assert set(batch["label"]) == {len(images)}


def test_tfds(tmp_path, monkeypatch, noise, write, open_data, read_all, as_if_large):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    pixels = noise(5, 8, 8, 3)

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(8, 8, 3)),
                "label": tfds.features.ClassLabel(names=list("abcde")),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples([0, 1, 2]), "validation": self._generate_examples([3, 4])}

        def _generate_examples(self, indices):
            return ((index, {"image": write(f"{index}.png", pixels[index]), "label": index}) for index in indices)

    Toy(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    source = f"tfds('toy', data_dir='{tmp_path}')"
    dataset = open_data(source, image_size=0)
    assert dataset.spec == DataSpec(8, 8, 3, tuple("abcde"))
    train = next(loader.train_batches(dataclasses.replace(dataset, workers=1), batch_size=3, seed=0))
    for batch, labels in ((train, [0, 1, 2]), (read_all(source, "held_out"), [3, 4])):
        assert sorted(batch["label"]) == labels
        np.testing.assert_array_equal(batch["image"], pixels[batch["label"]])
    with pytest.raises(UserError, match="tfds build absent"):
        open_data(f"tfds('absent', data_dir='{tmp_path}')")
    assert not attempts and "tensorflow" not in sys.modules
