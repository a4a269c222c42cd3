"""The files that `evaluate` is given, on one scale."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from common.data import Batch
from common.errors import require
from common.evaluation.features import default_features, features_of_width
from common.evaluation.image_sets import ImageSet, read_npz
from common.values import Rows, Values
from input_pipeline import reading, survey
from input_pipeline.images import ImageFile, to_array, unopened
from input_pipeline.sources import files


def is_npz(path: str) -> bool:
    return path.lower().endswith(".npz")


def read(path: str, channels: int, values: Values) -> ImageSet:
    """An .npz, or the images in a folder at their own sizes."""
    images = _archive(path, channels, values) if is_npz(path) else _folder(path, channels, values)
    scale = ascii(values.ranges) if values.ranges else ""
    return images._replace(fingerprint=images.fingerprint + scale, value_range=values.ranges)


def _archive(path: str, channels: int, values: Values) -> ImageSet:
    stored = read_npz(files.expand(path))

    def checked(image: np.ndarray) -> np.ndarray:
        comparable = image.shape[-1] == channels or values.is_bytes and {image.shape[-1], channels} == {1, 3}
        require(comparable, f"The images in {path} have {image.shape[-1]} channels, not {channels}. Convert them.")
        require(np.isfinite(image).all(), f"{path} has values that are NaN or infinite. Fill them with a number.")
        return values.for_batch(reading.on_scale(image, values, f"An image in {path}"))

    def batches() -> Iterator[Batch]:
        return (batch | {"image": np.stack(list(map(checked, batch["image"])))} for batch in stored.batches())

    return stored._replace(batches=batches)


def _folder(path: str, channels: int, values: Values) -> ImageSet:
    found, fingerprint = files.find_images(path), []

    def batches() -> Iterator[Batch]:
        for file in found.values():
            yield {"image": values.for_batch(to_array(reading.decode(ImageFile(file), channels, values)))[None]}

    for name, file in found.items():
        try:
            stat = epath.Path(file).stat()
        except OSError as error:
            raise unopened(file, error) from None
        fingerprint.append((name, stat.length, stat.mtime))
    return ImageSet(path, ascii((str(files.expand(path).resolve()), channels, fingerprint)), batches)


def shared_values(samples: str, reference: str, data: ConfigDict) -> tuple[int, Values]:
    """With no run to ask, the reference sets the scale, unless config.data does."""
    own, other = _surveyed(samples, data), _surveyed(reference, data)
    require(own, f"{samples} holds statistics and no images. Give it as the --reference.")
    assert own
    if not other:
        fix = "Give the one that they were made with as --config.data.value_range=LOW,HIGH."
        require(own.values.is_bytes or data.value_range, f"{reference} holds statistics, and no value range. {fix}")
        return own.channels, own.values
    stored = [found.channels for path, found in ((samples, own), (reference, other)) if is_npz(path)]
    return max(stored or [own.channels, other.channels]), other.values


def _surveyed(path: str, data: ConfigDict) -> survey.Found | None:
    """None for statistics alone."""
    side = survey.Side(False, data.channels, data.pixels, data.value_range)
    if not is_npz(path):
        found = list(files.find_images(path).values())
        return survey.survey(side._replace(size=len(found), image=lambda row: ImageFile(found[row])))
    stored = read_npz(files.expand(path))
    if not stored.has_images:
        return None
    first = next(stored.batches())["image"]
    channels, values = first.shape[-1], Values(dtype=first.dtype.name)
    if first.dtype == np.uint8 and not data.value_range:
        return survey.Found(channels, values)
    ends = np.array([(x["image"].min((0, 1, 2)), x["image"].max((0, 1, 2))) for x in stored.batches()])
    require(np.isfinite(ends).all(), f"{path} has values that are NaN or infinite. Fill them with a number.")
    ranges: Rows = tuple(zip(ends.min((0, 1)).tolist(), ends.max((0, 1)).tolist(), strict=True))
    ranges = survey.given_ranges(side, channels) if data.value_range else ranges
    return survey.Found(channels, dataclasses.replace(values, ranges=ranges, extremes=(ends.min(), ends.max())))


def features_for(chosen: str, reference: ImageSet, shape: tuple[int, ...]) -> str:
    """Settles `auto`, for samples [H, W, C]."""
    if chosen != "auto":
        return chosen
    if reference.has_images:
        return default_features(shape[0], shape[1], shape[2], measured=bool(reference.value_range))
    width = len(reference.inception_statistics()["mu"])
    found = features_of_width(width, shape)
    require(found, f"{reference.description} holds statistics of {width} features. Say which with --features.")
    return str(found)
