"""Scores a stream of images against a reference set, and says how the score was made."""

import collections
import contextlib
import functools
import hashlib
import itertools
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from common.arrays import padded_indices
from common.choices import choose
from common.data import Batch, to_float
from common.devices.hosts import on_all_hosts
from common.errors import require
from common.evaluation import metrics
from common.evaluation.features import FEATURES
from common.evaluation.image_sets import Arrays, ImageSet, read_npz
from common.log import log
from common.storage.cache import cache_dir
from common.storage.files import open_atomically

__all__ = ["ImageSet", "Scorer", "read_npz"]

PROTOCOL_VERSION = 1  # raise it with any change that moves a score or alters the cache's contents
MAX_REFERENCE_POINTS = 50_000  # for KID, precision and recall; the Fréchet distance uses every image
GAUSSIANS = {"features": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}  # output → its names in ADM's files


class Scorer:
    """Making one only checks the choice of `features`. The reference is read at the first score, or from the cache.

    >>> images = np.random.default_rng(0).integers(0, 256, (16, 2, 2, 1), np.uint8)
    >>> reference = ImageSet("noise", fingerprint="seed 0", batches=lambda: iter([{"image": images}]))
    >>> scores = Scorer("pixels", reference).score([{"image": images}])
    >>> round(scores["frechet"], 6), scores["precision"], scores["count"]
    (0.0, 1.0, 16)
    """

    def __init__(self, features: str, reference: ImageSet):
        self.network = choose(FEATURES, features, "features")
        self.reference = reference

    def score(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """The metrics by name, with the `count`, the `protocol` and perhaps a `warning`.

        Batches hold `image` [B, H, W, C], uint8 or float32 with the data's range at ±1. With `source_id` [B] they also
        get AFD, and with a `target` like `image`, MSE, PSNR and SSIM. KID, precision and recall need four
        images in each set.
        """
        reference = self._reference  # first, so that a bad one costs no sampling
        rows: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        moments: dict[str, metrics.Moments] = {}
        shapes = set(map(tuple, reference["shapes"].tolist()))
        for outputs in self._embed(_noting_pairs(batches, rows), "The samples", moments, shapes):
            width, stored = outputs["features"].shape[1], len(reference["features_mean"])
            other = f"{self.reference.description} holds statistics of {stored} features, and {self.network.name} has"
            require(width == stored, f"{other} {width}. Give the --features that they were made with.")
            for name in outputs.keys() - {"spatial"}:
                rows[name].append(outputs[name])
        columns = {name: np.concatenate(rows.pop(name)) for name in list(rows)}
        count, width = columns["features"].shape
        require(all(len(column) == count for column in columns.values()), "Give source_id and target for all or none.")

        distances = {
            name: metrics.frechet(moments[name], reference[f"{name}_mean"], reference[f"{name}_root"])
            for name in moments
            if f"{name}_mean" in reference
        }
        scores: dict[str, float | str | None] = {"frechet": distances["features"]}
        if self.network.name == "inception":
            scores |= {"fid": distances["features"]} | (
                {"sfid": distances["spatial"]} if "spatial" in distances else {}
            )
            scores["inception_score"] = metrics.inception_score(columns["logits"])
        if "radii" in reference and count > metrics.NEIGHBOURS:
            reference_cloud = metrics.Cloud(*(reference[name] for name in metrics.Cloud._fields))
            scores |= metrics.kid_precision_recall(metrics.cloud(columns["features"]), reference_cloud)
        if "source_id" in columns and (afd := metrics.afd(columns["features"], columns["source_id"])) is not None:
            scores["afd"] = afd
        if "mse" in columns:
            scores |= _pooled(columns)
        scores["count"] = count
        if (fewest := count if reference["stored"] else min(count, int(reference["count"]))) < 2 * width:
            scores["warning"] = (
                f"{fewest} {'samples' if fewest == count else 'reference images'} are too few for {width} features: "
                f"the Fréchet distance is biased upwards. Use at least {2 * width}, or read KID, which is unbiased."
            )
        return scores | {"protocol": self._protocol(count, max(shape[-1] for shape in shapes))}

    def read_reference(self) -> int:
        """Reads it now, if it was not yet. Returns its size."""
        return int(self._reference["count"])

    def _protocol(self, count: int, channels: int) -> dict[str, object]:
        return {
            "version": PROTOCOL_VERSION,
            "features": self.network.name,
            "feature_weights": self.network.weights_digest,
            "resizing": self.network.resizing,
            "value_range": [list(pair) for pair in self.reference.value_range or [(0, 255)] * channels],
            "count": count,
            "reference": self.reference.description,
            "reference_fingerprint": _digest(self.reference.fingerprint)[:16],
            "reference_count": self.read_reference() or None,
            "reference_statistics": "stored" if self._reference["stored"] else "computed",
        }

    @functools.cached_property
    def _reference(self) -> Arrays:
        """Its summary. A missing, damaged or unwritable cache costs time and nothing else."""
        network = self.network
        key = _digest(self.reference.fingerprint, network.name, network.weights_digest, PROTOCOL_VERSION)
        path, summary = cache_dir() / "statistics" / f"{key}.npz", {}
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as stored:
            summary = dict(np.load(stored))
        if on_all_hosts(bool(summary)):  # they compute together
            return summary
        summary = self._summarise_reference()
        try:
            with open_atomically(path) as file:
                np.savez(file, allow_pickle=False, **summary)
        except OSError as error:
            log.warning("Statistics are not cached (%s). Set ANYSTEP_CACHE to a writable folder.", error)
        return summary

    def _summarise_reference(self) -> Arrays:
        if not self.reference.has_images:
            return _summary_of_statistics(self.reference.inception_statistics())
        moments: dict[str, metrics.Moments] = {}
        shapes: set[tuple[int, ...]] = set()
        stored = self.reference.inception_statistics() if self.network.name == "inception" else {}
        outputs = self._embed(self.reference.batches(), f"The reference {self.reference.description}", moments, shapes)
        points = _reservoir((output["features"] for output in outputs), MAX_REFERENCE_POINTS)
        summary = metrics.cloud(points)._asdict() if len(points) > metrics.NEIGHBOURS else {}
        for name, own in moments.items():
            given = set(GAUSSIANS[name]) <= stored.keys()
            mean, covariance = (stored[key] for key in GAUSSIANS[name]) if given else (own.mean, own.covariance)
            fits = mean.shape == own.mean.shape and covariance.shape == own.mean.shape * 2
            require(fits, f"{self.reference.description} holds statistics that are not Inception's. Remove them.")
            summary |= {f"{name}_mean": mean, f"{name}_root": metrics.covariance_root(covariance)}
        facts = {"count": moments["features"].count, "shapes": sorted(shapes), "stored": {"mu", "sigma"} <= set(stored)}
        return summary | {name: np.array(value) for name, value in facts.items()}

    def _embed(
        self, batches: Iterable[Batch], subject: str, moments: dict[str, metrics.Moments], shapes: set[tuple[int, ...]]
    ) -> Iterator[Arrays]:
        """The network's outputs. On the way it adds to `moments`, and to the image `shapes` seen so far."""

        def images() -> Iterator[np.ndarray]:
            for batch in batches:
                pixels = np.asarray(batch["image"])
                valid = pixels.dtype in (np.uint8, np.float32) and pixels.ndim == 4
                require(
                    valid, f"{subject} must be uint8 or float32 [count, height, width, channels], not {pixels.dtype}."
                )
                shapes.add(pixels.shape[1:])
                mixed = f"The features {self.network.name!r} need images of one shape, not {sorted(shapes)}."
                require(self.network.resizing != "none" or len(shapes) == 1, f"{mixed} Resize them, or use inception.")
                yield from pixels

        # Updating a covariance is quicker on many rows.
        for chunk in itertools.batched(self.network.embed(images()), 16):
            outputs = {name: np.concatenate([part[name] for part in chunk]) for name in chunk[0]}
            require(np.isfinite(outputs["features"]).all(), "The features are not finite. Check the network's weights.")
            for name in outputs.keys() & GAUSSIANS.keys():
                moments.setdefault(name, metrics.Moments(outputs[name].shape[1])).add(outputs[name])
            yield outputs
        count = moments["features"].count if moments else 0
        require(count > 1, f"{subject}: a score needs 2 images, not {count}. Give more.")


def _summary_of_statistics(stored: Arrays) -> Arrays:
    summary = {"count": np.array(0), "shapes": np.zeros((0, 3), int), "stored": np.array(True)}
    for name, (mean, covariance) in GAUSSIANS.items():
        if {mean, covariance} <= stored.keys():
            summary |= {f"{name}_mean": stored[mean], f"{name}_root": metrics.covariance_root(stored[covariance])}
    return summary


def errors(batches: Iterable[Batch]) -> dict[str, float | None]:
    """Only the MSE, PSNR and SSIM that `Scorer.score` would give."""
    rows: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    collections.deque(_noting_pairs(batches, rows), maxlen=0)
    return _pooled({name: np.concatenate(column) for name, column in rows.items()})


def _pooled(columns: Arrays) -> dict[str, float | None]:
    mse, ssim = (float(columns[name].mean(dtype=np.float64)) for name in ("mse", "ssim"))
    return {"mse": mse, "psnr": metrics.psnr(mse), "ssim": ssim}


def _noting_pairs(batches: Iterable[Batch], rows: dict[str, list[np.ndarray]]) -> Iterator[Batch]:
    """Passes batches on, keeping in `rows` the few numbers an image that the paired metrics need."""
    longest: dict[tuple[int, ...], int] = {}  # of the batches so far, for each shape of image
    for batch in batches:
        yield batch
        if "source_id" in batch:
            rows["source_id"].append(np.asarray(batch["source_id"]))
        if "target" in batch:
            image, target = batch["image"], batch["target"]
            alike = (target.shape, target.dtype) == (image.shape, image.dtype)
            require(
                alike,
                f"Targets must be {image.dtype} {image.shape} like the images, not {target.dtype} {target.shape}.",
            )
            longest[image.shape[1:]] = size = max(len(image), longest.get(image.shape[1:], 0))
            pair = [to_float(pixels[padded_indices(len(image), size)]) for pixels in (image, target)]
            for name, metric in (("mse", metrics.mse), ("ssim", metrics.ssim)):
                rows[name].append(np.asarray(metric(*pair))[: len(image)])


def _reservoir(batches: Iterable[np.ndarray], size: int) -> np.ndarray:
    """All rows, or a uniform choice of `size`. The first ones would not do: data sets are often sorted by class."""
    kept: list[np.ndarray] = []
    random = np.random.default_rng(0)
    for index, row in enumerate(row for batch in batches for row in batch):
        if index < size:
            kept.append(row.copy())
        elif (slot := random.integers(index + 1)) < size:
            kept[slot] = row.copy()
    return np.stack(kept)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
