"""Writes samples: as an archive, as a folder of images, or as one picture.

A batch has each `image` in the data's type and units, and perhaps a `spread`: an uncertainty map for a source's name.
"""

import concurrent.futures
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import numpy as np

from common.data import Batch
from common.errors import at_most, require
from common.reporting.lettering import class_title
from common.reporting.pictures import png_bytes, sheet, titled_sheet, viewable, viewable_spread
from common.storage.files import open_atomically, write_atomically
from common.storage.image_files import encoded
from common.storage.ownership import SPREAD, Output, archive_signature, make_folders
from common.values import Values
from configs import limits


class _Stack:
    """Images that wait on disk, not in memory, to be one array of an archive."""

    def __init__(self, file: IO[bytes]):
        self.file, self.count, self.like = file, 0, ("", tuple[int, ...]())

    def extend(self, images: Iterable[np.ndarray]) -> None:
        for image in images:
            like = image.dtype.str, image.shape
            require(not self.count or like == self.like, "An .npz holds images of one size. Give a folder as --out.")
            self.file.write(np.ascontiguousarray(image).data)
            self.count, self.like = self.count + 1, like

    def write(self, archive: zipfile.ZipFile, name: str) -> None:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": self.like[0], "fortran_order": False, "shape": (self.count, *self.like[1])}
            np.lib.format.write_array_header_1_0(member, header)
            self.file.seek(0)
            shutil.copyfileobj(self.file, member)


def write_npz(out: Output, batches: Iterable[Batch], class_names: Sequence[str] = ()) -> int:
    """`arr_0` as the ADM evaluation suite reads it, with `labels` or `sources`, and any `spread`."""
    columns: dict[str, list[int]] = {}
    with tempfile.TemporaryFile() as one, tempfile.TemporaryFile() as other:
        images, spreads = _Stack(one), _Stack(other)
        for batch in batches:
            images.extend(batch["image"])
            spreads.extend(batch.get("spread", {}).values())
            for key, name in ("label", "labels"), ("source_id", "sources"):
                if key in batch:
                    columns.setdefault(name, []).extend(batch[key])
        out.require_replaceable_file()
        with open_atomically(out.path) as file, zipfile.ZipFile(file, "w") as archive:
            images.write(archive, "arr_0")
            if spreads.count:
                spreads.write(archive, "spread")
            arrays = {name: np.array(values, np.int64) for name, values in columns.items()}
            for name, array in (arrays | ({"class_names": np.array(class_names, str)} if class_names else {})).items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array, allow_pickle=False)
            archive.comment = archive_signature(archive).encode()
    return images.count


def write_files(out: Output, batches: Iterable[Batch], values: Values, settings: Mapping[str, object]) -> int:
    """One file for each `name`. A batch is written while the next is made."""
    count = 0
    with out.replacing(settings) as staging, concurrent.futures.ThreadPoolExecutor() as threads:

        def write(name: str, image: np.ndarray) -> None:
            (staging / f"{name}.{values.format}").write_bytes(encoded(image, values))

        pending: Iterable[None] = ()
        for batch in batches:
            count += len(list(pending))
            make_folders(staging, batch["name"])
            pending = threads.map(write, batch["name"], batch["image"])
            for name, spread in batch.get("spread", {}).items():
                numbers = Values(
                    dtype="float32", format="npy" if values.format == "npy" else "tif", planar=values.planar
                )
                (staging / f"{name}{SPREAD}.{numbers.format}").write_bytes(encoded(spread, numbers))
                (staging / f"{name}{SPREAD}.png").write_bytes(png_bytes(viewable_spread(spread, values)))
        return count + len(list(pending))


def write_sheet(out: Output, batches: Iterable[Batch], class_names: Sequence[str], values: Values) -> int:
    """One picture: the image, or all of them side by side, above their classes. Spreads get a second."""
    images: list[np.ndarray] = []
    spreads: list[np.ndarray] = []
    titles: list[str] = []
    for batch in batches:
        images += [viewable(values.for_batch(image), values) for image in batch["image"]]
        spreads += [viewable_spread(spread, values) for spread in batch.get("spread", {}).values()]
        titles += [class_title(class_names, label) for label in batch.get("label", ()) if class_names]
        at_most(limits.IMAGES_ON_A_SHEET, "The number of images in one .png", len(images))
    columns = math.ceil(math.sqrt(len(images)))
    write_picture(out, titled_sheet(images, titles, columns) if len(titles) > 1 else sheet(images))
    if spreads:
        write_picture(spread_beside(out), sheet(spreads))
    return len(images)


def spread_beside(out: Output) -> Output:
    return out._replace(path=out.path.with_suffix(f"{SPREAD}.png"))


def write_picture(out: Output, pixels: np.ndarray) -> None:
    out.require_replaceable_file()
    write_atomically(out.path, png_bytes(pixels))
