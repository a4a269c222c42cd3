"""The format of prepared data, and reading it.

prepared.json               format_version, the settings, and once all is written, the report
train-00000.array_record    one msgpack record for each example: key → text or (dtype, shape, bytes);
                            pixels have the files' type and units
train-00000.json            that shard's names and shapes; written after it, so it marks the shard as whole
empty_caption.npz           with a text encoder, its `text` and `text_mask` for "", with the padding
"""

import concurrent.futures
import functools
import json
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import numpy as np
from etils import epath

from common.data import Batch, DataSpec
from common.errors import UserError, require
from common.log import log
from common.storage import migration
from common.storage.files import read_object
from input_pipeline.dataset import FLIPPED, PIXELS, Dataset, digests_of
from input_pipeline.images import Shape
from input_pipeline.records import Records

FORMAT_VERSION = 2
MANIFEST = "prepared.json"
EMPTY_CAPTION = "empty_caption.npz"


def pack(example: Mapping[str, str | np.ndarray]) -> bytes:
    fields = {k: v if isinstance(v, str) else (v.dtype.str, v.shape, v.tobytes()) for k, v in example.items()}
    return msgpack.packb(fields)


def unpack(record: bytes) -> Batch:
    fields = msgpack.unpackb(record)
    return {k: v if isinstance(v, str) else np.ndarray(v[1], v[0], v[2]) for k, v in fields.items()}


def read_json(path: epath.Path) -> dict[str, Any]:
    return read_object(path, "Copy it again, or prepare into a new folder.")


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{folder / MANIFEST} was not written by prepare. Choose another folder.")
    newer = f"{folder} has format_version {version}, and this anystep reads up to {FORMAT_VERSION}. Upgrade anystep."
    require(version <= FORMAT_VERSION, newer)
    parts = all(isinstance(manifest.get(key), dict) for key in ("settings", "spec", "shards"))
    require(parts, f"{folder / MANIFEST} is damaged. Copy it again, or prepare into a new folder.")
    if version == 1:
        manifest["settings"] = migration.prepared_from_1(manifest["settings"])
        manifest["spec"] = migration.spec_from_1(manifest["spec"])
    return manifest


def index_if_whole(folder: epath.Path, shard: str) -> dict[str, Any] | None:
    records, path = folder / f"{shard}.array_record", folder / f"{shard}.json"
    if not (path.exists() and records.exists()):
        return None
    index = read_json(path)
    return index if records.stat().length == index.get("bytes") else None


def _batch(records: Iterator[bytes], flips: np.ndarray, text_length: int) -> Batch:
    """Each record is copied once, straight into its row, and mirrored on the way."""
    batch: Batch = {}
    for row, (record, flip) in enumerate(zip(records, flips.tolist(), strict=True)):
        example = unpack(record)
        for key, value in example.items():
            if isinstance(value, str):
                batch.setdefault(key, []).append(value)
            elif key == "text":
                if not row:
                    batch["text"] = np.zeros((len(flips), text_length, value.shape[-1]), np.float16)
                    batch["text_mask"] = np.zeros((len(flips), text_length), bool)
                batch["text"][row, : len(value)], batch["text_mask"][row, : len(value)] = value, True
            elif not key.startswith(FLIPPED):
                if not row:
                    batch[key] = np.empty((len(flips), *value.shape), value.dtype)
                if flip and key in PIXELS:
                    for channel in range(value.shape[-1]):  # five times as fast as all channels together
                        batch[key][row, ..., channel] = value[:, ::-1, channel]
                else:
                    batch[key][row] = example.get(FLIPPED + key, value) if flip else value
    return batch


def _index(folder: epath.Path, shard: str) -> dict[str, Any]:
    if index := index_if_whole(folder, shard):
        return index
    raise UserError(f"{folder / shard} is missing or cut short. Copy it again, or rerun prepare.")


def _constants(folder: epath.Path) -> dict[str, Batch]:
    if not (folder / EMPTY_CAPTION).exists():  # the first releases did not store it
        return {}
    try:
        with (folder / EMPTY_CAPTION).open("rb") as file:
            return {"empty_caption": dict(np.load(file))}
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{folder / EMPTY_CAPTION} is damaged. Copy it again, or rerun prepare.") from None


def open_shards(folder: epath.Path, split: str, wanted: Mapping[str, object], flip: bool) -> Dataset:
    """`wanted` has the values of config.data that the stored examples must agree with."""
    manifest = read_manifest(folder)
    require("report" in manifest, f"{folder} is only partly prepared. Run the same prepare command to finish it.")
    settings, report = manifest["settings"], manifest["report"]
    for field, value in json.loads(json.dumps(wanted)).items():
        stored = settings[f"data.{field}"]
        message = f"{folder} was prepared with data.{field} {stored}, not {value}. Set data.{field} to match."
        require(value == stored, message)
    if flip and "latent" in report["keys"] and not settings["data.flip"]:
        log.warning("Not flipping, since %s was prepared without data.flip and has no mirrored latents.", folder)
        flip = False

    with concurrent.futures.ThreadPoolExecutor(32) as threads:
        indices = list(threads.map(functools.partial(_index, folder), manifest["shards"][split]))
    names, shapes = ([value for index in indices for value in index[key]] for key in ("names", "shapes"))
    paths = [str(folder / f"{shard}.array_record") for shard in manifest["shards"][split]]
    counts = [len(index["names"]) for index in indices]
    records = Records(paths, counts, sum(index["bytes"] for index in indices) // max(1, len(names)))
    order = np.array(sorted(range(len(names)), key=names.__getitem__), int)  # a shard is grouped by shape

    def fetch_flipped(indices: np.ndarray, flips: np.ndarray) -> Batch:
        return _batch(records.read(order[indices]), flips, report["text_length"])

    def fetch(indices: np.ndarray, shape: Shape, places: np.ndarray) -> tuple[Batch, dict[int, str]]:
        return fetch_flipped(indices, np.zeros(len(indices), bool)), {}

    def digests(index: int) -> list[str]:
        example = unpack(*records.read(order[[index]]))
        return digests_of({key: np.asarray(value).tobytes() for key, value in example.items()})

    sorted_shapes = np.array(shapes).reshape(-1, 2)[order]
    buckets = {(h, w): np.flatnonzero((sorted_shapes == (h, w)).all(1)) for h, w in settings["data.buckets"]}
    buckets = {shape: indices for shape, indices in buckets.items() if len(indices)}
    try:
        spec = DataSpec.from_json(manifest["spec"])
    except UserError as error:
        raise UserError(f"In {folder / MANIFEST}, {error} Copy it again, or prepare into a new folder.") from None
    stored = {"encoders": settings["encoders"], "constants": _constants(folder), "fetch_flipped": fetch_flipped}
    return Dataset(spec, sorted(names), fetch, "shards", settings.items, digests, buckets, flip, **stored)
