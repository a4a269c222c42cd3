"""config.data → Dataset."""

import dataclasses
import gzip
import hashlib
import zlib

import numpy as np

from common.choices import choose
from common.data import DataSpec
from input_pipeline.degradations import DEGRADATIONS

FASHION = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle_boot"


@dataclasses.dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    images: np.ndarray
    labels: np.ndarray
    degrade: object
    flip: bool
    fingerprint: str
    encoders: dict = dataclasses.field(default_factory=dict)

    def __len__(self):
        return len(self.images)

    def name(self, index):
        return f"{index:05d}"

    def read(self, indices, flips):
        images = self.images[indices]
        images[flips] = images[flips, :, ::-1]
        if self.degrade:
            return {"image": images, "source": self.degrade(images)}
        return {"image": images, "label": self.labels[indices]}


def open_dataset(data, split="train"):
    if data.source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        keep = np.array([zlib.crc32(b"%05d" % i) < data.held_out_share * 2**32 for i in range(1797)]) ^ (split == "train")
        images, labels = (digits.images * 255 / 16).round().astype(np.uint8)[keep, ..., None], digits.target[keep]
        classes = tuple("0123456789")
    else:
        prefix = "/usr/share/datasets/fashion-mnist/" + ("train" if split == "train" else "t10k")
        images = np.frombuffer(gzip.open(prefix + "-images-idx3-ubyte.gz").read(), np.uint8, offset=16).reshape(-1, 28, 28, 1)
        labels = np.frombuffer(gzip.open(prefix + "-labels-idx1-ubyte.gz").read(), np.uint8, offset=8)
        classes = tuple(FASHION.split())
    degrade = choose(DEGRADATIONS, data.degrade, "data.degrade")
    spec = DataSpec(*images.shape[1:], () if degrade else classes, 1 if degrade else 0)
    fingerprint = hashlib.sha256(images.tobytes() + data.degrade.encode()).hexdigest()[:16]
    return Dataset(spec, images, labels.astype(np.int32), degrade, data.flip, fingerprint)
