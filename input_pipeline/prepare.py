"""Images → ArrayRecord shards of pixels, latents and text features. shards.py describes the format."""

import dataclasses
import functools
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict
from tqdm import tqdm

from common.data import Batch, images_per_encoding
from common.devices.hosts import barrier
from common.errors import require
from common.log import log
from common.storage.files import open_atomically, write_atomically
from common.storage.ownership import Output
from common.values import Values
from input_pipeline import loader, opening, shards, summary
from input_pipeline.dataset import FLIPPED, Dataset, unstack
from input_pipeline.images import PATCHES, Shape
from input_pipeline.sources.files import expand
from input_pipeline.sources.listing import Listing

Encode = Callable[[Batch], Batch]
Decoded = tuple[Batch, dict[int, str]]  # the examples that could be read, and why each of the others could not

SHARD_SIZE = 1024  # examples, unless that would make more than MAX_SHARDS
MAX_SHARDS = 256  # a reader keeps them all open


def _write_json(path: epath.Path, value: object) -> None:
    write_atomically(path, json.dumps(value).encode())


def _claim(out: epath.Path, manifest: Mapping[str, object]) -> None:
    """Starts a new output, or checks that the one there was started in the same way."""
    if new := not (out / shards.MANIFEST).exists():
        Output(out, "prepare", fix="Set --out to a new or empty folder.").require_new()
    barrier("checked")
    if new and jax.process_index() == 0:
        _write_json(out / shards.MANIFEST, manifest)
    barrier("claimed")
    before = shards.read_manifest(out)["settings"]
    for field, value in json.loads(json.dumps(manifest["settings"])).items():
        change = "other files" if field == "files" else f"{field} {before[field]}, not {value}"
        message = f"{out} was started with {change}. Undo the change, or set --out to a new folder."
        require(before[field] == value, message)


def _encoded(batch: Batch, encode: Encode | None, values: Values, flip: bool, keep_pixels: bool) -> Batch:
    if not encode:
        return batch
    image = values.for_batch(batch["image"])
    new = dict(encode({"image": image} | ({"caption": batch["caption"]} if "caption" in batch else {})))
    if "latent" in new and flip:
        mirrored = encode({"image": np.ascontiguousarray(image[:, :, ::-1])})
        new |= {FLIPPED + key: value for key, value in mirrored.items()}
    for key, value in new.items():
        with np.errstate(over="ignore"):
            new[key] = np.asarray(value, bool if key == "text_mask" else np.float16)
        message = f"The {key} of {batch['name'][0]} or a neighbour is not finite in float16. Check the encoder."
        require(np.isfinite(new[key]).all(), message)
    return {key: value for key, value in batch.items() if key != "image" or keep_pixels or "latent" not in new} | new


def _write_shard(out: epath.Path, shard: str, batches: Iterable[Decoded], encode: Encode, bar: tqdm) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    index: dict[str, Any] = {"names": [], "shapes": [], "bad_files": [], "keys": [], "text_length": 0}
    with tempfile.TemporaryDirectory() as scratch:  # ArrayRecord writes to a local disk, and `out` may be on gs://
        local = epath.Path(scratch) / shard
        writer = ArrayRecordWriter(str(local), "group_size:1,uncompressed")
        for batch, bad in batches:
            index["bad_files"] += bad.values()
            if batch:
                index["shapes"] += [batch["image"].shape[1:3]] * len(batch["name"])
                batch = encode(batch)
                index["keys"] = sorted(batch.keys() - {"name"})
            for example in unstack(batch):
                index["names"].append(example.pop("name"))
                if "text" in example:
                    index["text_length"] = max(index["text_length"], len(example["text"]))
                    example["text"] = example["text"][example.pop("text_mask")]
                writer.write(shards.pack(example))
            bar.update(len(batch.get("name", ())) + len(bad))
        writer.close()
        index["bytes"] = local.stat().length
        local.copy(out / f"{shard}.array_record", overwrite=True)
    _write_json(out / f"{shard}.json", index)


def _plan(dataset: Dataset, split: str, devices: int) -> dict[str, list[tuple[Shape, np.ndarray]]]:
    """Each shard's name, and the batches in it."""
    size = max(SHARD_SIZE, math.ceil(len(dataset) / MAX_SHARDS))
    parts = (np.arange(start, start + size) for start in range(0, len(dataset), size))
    chunks = (loader.chunk(dataset, part, lambda shape: devices * images_per_encoding(shape)) for part in parts)
    return {f"{split}-{number:05d}": own for number, own in enumerate(chunks)}


def _report(out: epath.Path, plans: Mapping[str, Iterable[str]]) -> dict[str, Any]:
    indices = {split: [shards.read_json(out / f"{shard}.json") for shard in plan] for split, plan in plans.items()}
    every = list(itertools.chain(*indices.values()))
    bad_files = [message for index in every for message in index["bad_files"]]
    for message in bad_files:
        log.warning("%s", message)
    examples = {split: sum(len(index["names"]) for index in own) for split, own in indices.items()}
    fix = "Replace the files named above, and prepare into a new folder."
    require(examples["train"], f"No training image can be read. {fix}")
    return {
        "examples": examples,
        "bad_files": bad_files,
        "keys": max((index["keys"] for index in indices["train"]), key=len),
        "text_length": max(index["text_length"] for index in every),
    }


def require_preparable(data: ConfigDict) -> None:
    fix = "Train on the images as they are, or to store each one resized, add --config.data.fit=crop."
    require(data.fit != PATCHES, f"Patches are cut afresh at every step, so there is nothing to prepare. {fix}")


def prepare(
    data: ConfigDict,
    out: epath.PathLike,
    *,
    encode: Encode | None = None,
    encoders: Mapping[str, str] | None = None,
    keep_pixels: bool = True,
    devices: int = 1,
    listing: Listing | None = None,
) -> dict[str, Any]:
    """Writes both splits of config.data to `out`, or what an earlier call left unwritten, and returns the report.

    `encode` maps a batch with `image` or `caption` or both to the keys to store beside them, and `encoders` names
    what it runs, on so many `devices`. Sources that data.degrade makes are not stored, but made when read.
    Many hosts take turns at the shards.
    """
    out, is_first_host = expand(out), jax.process_index() == 0
    require_preparable(data)
    listing = opening.settled(data, listing)
    datasets = {split: opening.open_originals(data, split, check=False, listing=listing) for split in opening.SPLITS}
    train = datasets["train"]
    require(train.storage != "shards", f"{data.source} is prepared already. Set data.source to the original images.")
    as_trained = opening.with_degradation(train, data)  # refuses a data.degrade that does not suit these images
    if data.fit == "random_crop":
        log.warning("Prepared data holds one crop of each image, so random_crop stores the centre.")
    plans = {split: _plan(dataset, split, devices) for split, dataset in datasets.items()}
    settings = {
        "data.image_size": (train.spec.height, train.spec.width),
        "data.channels": train.spec.channels,
        "data.buckets": opening.bucket_shapes(data),
        **{f"data.{field}": getattr(data, field) for field in ("fit", "flip", "degrade", "held_out_share")},
        "encoders": dict(encoders or {}),
        "keep_pixels": keep_pixels,
        "files": [dataset.fingerprint for dataset in datasets.values()],
    }
    manifest = {
        "format_version": shards.FORMAT_VERSION,
        "settings": settings,
        "spec": dataclasses.asdict(train.spec),
        "shards": {split: list(plan) for split, plan in plans.items()},
    }
    _claim(out, manifest)
    summary.announce(data.source, as_trained, datasets["held_out"])

    for split, dataset in datasets.items():
        to_store = functools.partial(
            _encoded, encode=encode, values=train.spec.values, flip=dataset.flip, keep_pixels=keep_pixels
        )
        mine = list(plans[split].items())[jax.process_index() :: jax.process_count()]
        to_do = {shard: chunks for shard, chunks in mine if not shards.index_if_whole(out, shard)}
        chunks = list(itertools.chain(*to_do.values()))
        batches = loader.read_chunks(dataclasses.replace(dataset, scales=False), chunks)
        total = sum(len(indices) for _, own in mine for _, indices in own)
        done = total - sum(len(indices) for _, indices in chunks)
        with tqdm(None, f"Preparing {split}", total, initial=done, unit="image", disable=not is_first_host) as bar:
            for shard, own in to_do.items():
                _write_shard(out, shard, itertools.islice(batches, len(own)), to_store, bar)
    barrier("written")
    report = _report(out, plans)
    if is_first_host:
        if encode and "text" in report["keys"]:
            with open_atomically(out / shards.EMPTY_CAPTION) as file:
                np.savez(file, **encode({"caption": [""]}))
        _write_json(out / shards.MANIFEST, manifest | {"report": report})
    barrier("reported")
    return report
