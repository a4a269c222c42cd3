"""Writes samples. New files are never mixed with old ones, and only anystep's own files are replaced."""

import concurrent.futures
import contextlib
import io
import json
import posixpath
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from common.data import Batch
from common.errors import require
from common.files import open_atomically, write_atomically
from common.pictures import SIGNATURE, png_bytes

MANIFEST = ".anystep.json"
STAGING = ".anystep-partial"


def check_replaceable(out: epath.Path) -> None:
    """Call before any work is done."""
    if not out.exists():
        return
    if out.is_dir():
        require(out.suffix != ".npz", f"{out} is a folder. Give another --out.")
        foreign = sorted({name for name in _files(out) if not _is_hidden(name)} - set(_written(out)))
        require(not foreign, f"{out} holds {''.join(foreign[:1])}, which anystep did not write. Give another --out.")
    else:
        with out.open("rb") as file:  # a PNG is signed near its start and an archive at its end
            start = file.read(64)
            file.seek(max(0, out.stat().length - len(SIGNATURE)))
            signed = f"Software\0{SIGNATURE}".encode() in start or file.read() == SIGNATURE.encode()
        require(signed, f"{out} exists and anystep did not write it. Give another --out.")


def write_npz(out: epath.Path, batches: Iterable[Batch]) -> int:
    """`arr_0` as the ADM evaluation suite reads it, with `labels` or `sources`. Images wait on disk, not in memory."""
    columns: dict[str, list[Any]] = {}
    count, shapes = 0, set()
    with tempfile.TemporaryFile() as pixels:
        for batch in batches:
            for image in batch["image"]:
                shapes.add(image.shape)
                require(len(shapes) == 1, "An .npz holds images of one size. Give a folder as --out.")
                pixels.write(image.tobytes())
                count += 1
            for key, name in ("label", "labels"), ("source_id", "sources"):
                if key in batch:
                    columns.setdefault(name, []).extend(batch[key])
        with open_atomically(out) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = SIGNATURE.encode()
            with archive.open("arr_0.npy", "w", force_zip64=True) as member:
                header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shapes.pop())}
                np.lib.format.write_array_header_1_0(member, header)
                pixels.seek(0)
                shutil.copyfileobj(pixels, member)
            for name, values in columns.items():
                buffer = io.BytesIO()
                np.save(buffer, np.array(values, np.int64))
                archive.writestr(f"{name}.npy", buffer.getvalue())
    return count


def write_pngs(out: epath.Path, batches: Iterable[Batch], settings: dict[str, Any]) -> int:
    """One file for each `name`. A batch is written while the next is made."""
    count = 0
    with replacing(out, settings) as staging, concurrent.futures.ThreadPoolExecutor() as threads:

        def write(name: str, image: np.ndarray) -> None:
            (staging / f"{name}.png").write_bytes(png_bytes(image))

        pending: Iterable[None] = ()
        for batch in batches:
            count += len(list(pending))
            _make_folders(staging, batch["name"])
            pending = threads.map(write, batch["name"], batch["image"])
        return count + len(list(pending))


@contextlib.contextmanager
def replacing(out: epath.Path, settings: dict[str, Any]) -> Iterator[epath.Path]:
    """A folder to fill. Only once it is whole do its files replace the earlier ones in `out`."""
    staging = out / STAGING
    staging.rmtree(missing_ok=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        old, new = _written(out), _files(staging)
        _write_manifest(out, old + new, {})  # so that a kill in between leaves nothing unaccounted for
        for name in old:
            (out / name).unlink()
        _make_folders(out, new)
        for name in new:
            (staging / name).replace(out / name)
        _write_manifest(out, sorted(new), settings)
    finally:
        staging.rmtree(missing_ok=True)


def _make_folders(root: epath.Path, names: Iterable[str]) -> None:
    for folder in set(map(posixpath.dirname, names)):
        (root / folder).mkdir(parents=True, exist_ok=True)


def _write_manifest(out: epath.Path, names: list[str], settings: dict[str, Any]) -> None:
    write_atomically(out / MANIFEST, json.dumps({"settings": settings, "files": names}).encode())


def _written(out: epath.Path) -> list[str]:
    if not (out / MANIFEST).exists():
        return []
    listed = set(json.loads((out / MANIFEST).read_text())["files"])
    return [name for name in _files(out) if name in listed]


def _files(folder: epath.Path) -> list[str]:
    return [str((root / name).relative_to(folder)) for root, _, names in folder.walk() for name in names]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))
