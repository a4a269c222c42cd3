"""The format of prepared data, and reading it.

prepared.json               format_version, the settings, and once all is written, the report
train-00000.array_record    one msgpack record for each example: key → text or (dtype, shape, bytes)
train-00000.json            that shard's names, shapes and sums; written after it, so it marks the shard as whole
"""

import json
from typing import Any

import msgpack
import numpy as np
from absl import logging
from etils import epath

from common.data import Batch, DataSpec
from common.errors import UserError, require
from input_pipeline.dataset import Dataset, stack
from input_pipeline.images import Shape

FORMAT_VERSION = 1
MANIFEST = "prepared.json"


def pack(example: dict[str, Any]) -> bytes:
    fields = {k: v if isinstance(v, str) else (v.dtype.str, v.shape, v.tobytes()) for k, v in example.items()}
    return msgpack.packb(fields)


def unpack(record: bytes) -> dict[str, Any]:
    fields = msgpack.unpackb(record)
    return {k: v if isinstance(v, str) else np.ndarray(v[1], v[0], v[2]) for k, v in fields.items()}


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        raise UserError(f"{path} is missing or damaged. Copy it again, or prepare into a new folder.") from None


def read_manifest(folder: epath.Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    require(isinstance(version, int), f"{folder / MANIFEST} was not written by prepare. Choose another folder.")
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"{folder} has format_version {version}, and this anystep reads up to {FORMAT_VERSION}. Upgrade anystep.",
    )
    return manifest


def is_whole(folder: epath.Path, shard: str) -> bool:
    records, index = folder / f"{shard}.array_record", folder / f"{shard}.json"
    return index.exists() and records.exists() and records.stat().length == read_json(index)["bytes"]


def _pad_text(examples: list[dict[str, Any]], length: int) -> Batch:
    texts = [example.pop("text") for example in examples]
    padded = np.zeros((len(texts), length, texts[0].shape[-1]), np.float16)
    for row, text in zip(padded, texts, strict=True):
        row[: len(text)] = text
    return {"text": padded, "text_mask": np.arange(length) < np.array([len(text) for text in texts])[:, None]}


def open_shards(folder: epath.Path, split: str, wanted: dict[str, Any], flip: bool) -> Dataset:
    """`wanted` has the values of config.data that the stored examples must agree with."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    manifest = read_manifest(folder)
    require("report" in manifest, f"{folder} is only partly prepared. Run the same prepare command to finish it.")
    settings, report = manifest["settings"], manifest["report"]
    for field, value in json.loads(json.dumps(wanted)).items():
        stored = settings[f"data.{field}"]
        require(
            value == stored,
            f"{folder} was prepared with data.{field} {stored}, not {value}. Set data.{field} to match.",
        )
    if flip and "latent" in report["keys"] and not settings["data.flip"]:
        logging.warning("Not flipping, since %s was prepared without data.flip and has no mirrored latents.", folder)
        flip = False

    paths, names, shapes = [], [], []
    for shard in manifest["shards"][split]:
        require(is_whole(folder, shard), f"{folder / shard} is missing or cut short. Copy it again, or rerun prepare.")
        if (index := read_json(folder / f"{shard}.json"))["names"]:
            paths.append(str(folder / f"{shard}.array_record"))
            names += index["names"]
            shapes += index["shapes"]
    records: Any = ArrayRecordDataSource(paths) if paths else []
    order = np.array(sorted(range(len(names)), key=names.__getitem__), int)  # a shard is grouped by shape

    def fetch(indices: np.ndarray, shape: Shape, places: np.ndarray) -> tuple[Batch, dict[int, str]]:
        examples = [unpack(records[position]) for position in order[indices].tolist()]
        text = _pad_text(examples, report["text_length"]) if "text" in examples[0] else {}
        return stack(examples) | text, {}

    sorted_shapes = np.array(shapes).reshape(-1, 2)[order]
    buckets = {(h, w): np.flatnonzero((sorted_shapes == (h, w)).all(1)) for h, w in settings["data.buckets"]}
    buckets = {shape: indices for shape, indices in buckets.items() if len(indices)}
    spec = DataSpec(**manifest["spec"] | {"class_names": tuple(manifest["spec"]["class_names"])})
    return Dataset(spec, sorted(names), fetch, "shards", settings.items, buckets, flip, encoders=settings["encoders"])
