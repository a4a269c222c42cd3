"""Data sets known by name: scikit-learn's digits, three photographs, Fashion-MNIST, and whatever TFDS has prepared."""

import gzip
import importlib.metadata
from typing import Any

import numpy as np
from etils import epath

from common.errors import UserError, require
from input_pipeline.images import ImageFile
from input_pipeline.sources.files import expand
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.words import RANKS

FASHION_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle_boot")


def _in_memory(names: list[str], images: np.ndarray, labels: np.ndarray, class_names: tuple[str, ...]) -> Listing:
    arrays = {"image": images[..., None], "label": labels.astype(np.int32)}
    return Listing(names, lambda index: {}, class_names, shape=(images.shape[1], images.shape[2]), arrays=arrays)


def digits() -> Listing:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (data.images * 255 / 16).round().astype(np.uint8)
    return _in_memory([f"{index:05d}" for index in range(len(images))], images, data.target, tuple("0123456789"))


def photographs() -> Listing:
    """Those that scikit-learn and Matplotlib ship. docs/data.md has their credits."""
    sklearn, matplotlib = map(importlib.metadata.distribution, ("scikit-learn", "matplotlib"))  # importing is slow
    found = {
        "test/grace_hopper": matplotlib.locate_file("matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
        "train/china": sklearn.locate_file("sklearn/datasets/images/china.jpg"),
        "train/flower": sklearn.locate_file("sklearn/datasets/images/flower.jpg"),
    }
    files = list(map(str, found.values()))
    return Listing(list(found), lambda index: {"image": ImageFile(files[index])}, files=files, version="photographs")


def _read_idx(path: epath.Path, header_bytes: int) -> np.ndarray:
    require(
        path.exists(),
        f"Fashion-MNIST's {path} is missing. Run `sudo apt install dataset-fashion-mnist`, or put the four .gz files "
        "of github.com/zalandoresearch/fashion-mnist in a folder and set data.source to fashion_mnist('FOLDER').",
    )
    try:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
    except (EOFError, ValueError, gzip.BadGzipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Download it again.") from None


def fashion_mnist(folder: str = "/usr/share/datasets/fashion-mnist") -> Listing:
    prefixes = {"test": "t10k", "train": "train"}
    images = [_read_idx(expand(folder) / f"{prefix}-images-idx3-ubyte.gz", 16) for prefix in prefixes.values()]
    labels = [_read_idx(expand(folder) / f"{prefix}-labels-idx1-ubyte.gz", 8) for prefix in prefixes.values()]
    names = [f"{split}/{i:05d}" for split, part in zip(prefixes, labels, strict=True) for i in range(len(part))]
    return _in_memory(names, np.concatenate(images).reshape(-1, 28, 28), np.concatenate(labels), FASHION_CLASSES)


def tfds(name: str, data_dir: str = "") -> Listing:
    """Reads what is on disk and nothing else: it needs neither TensorFlow nor the network."""
    import tensorflow_datasets as library
    from tensorflow_datasets.core import read_only_builder

    fix = f"Run `tfds build {name} --file_format=array_record`, and give tfds(...) the same data_dir."
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=expand(data_dir) if data_dir else None)
    except library.core.DatasetNotFoundError:
        raise UserError(f"TFDS has not prepared {name} in {data_dir or 'its default folder'}. {fix}") from None
    info, features = builder.info, builder.info.features
    require(info.file_format == library.core.FileFormat.ARRAY_RECORD, f"{name} is not stored as ArrayRecord. {fix}")
    require("train" in info.splits, f"{name} has no train split, only {list(info.splits)}. Choose another data set.")

    def feature(kind: type, *keys: str) -> str | None:
        return next((key for key in keys if key in features and isinstance(features[key], kind)), None)

    image = feature(library.features.Image, "image", *features.keys())
    label = feature(library.features.ClassLabel, "label")
    caption = None if label else feature(library.features.Text, "caption", "text")
    require(image, f"{name} has no image among its features {list(features.keys())}. Choose another data set.")
    decoders = {image: library.decode.SkipDecoding()}  # so that it is decoded as any other file is
    used = sorted(RANKS.keys() & set(info.splits))
    records = {split: builder.as_data_source(split, decoders=decoders) for split in used}
    names = [f"{split}/{index:09d}" for split in used for index in range(len(records[split]))]

    def example(index: int) -> dict[str, Any]:
        split, _, number = names[index].partition("/")
        record = records[split][int(number)]
        found: dict[str, Any] = {"image": ImageFile(f"{name}/{names[index]}", record[image])}
        if label and record[label] >= 0:  # test splits often hide their labels
            found["label"] = record[label]
        if caption:
            found["caption"] = record[caption].decode()
        return found

    shape = features[image].shape[:2]
    class_names = tuple(features[label].names) if label else ()
    version = f"{builder.data_dir} {[info.splits[split].num_bytes for split in used]}"
    return Listing(
        names, example, class_names, captioned=bool(caption), shape=shape if all(shape) else None, version=version
    )
