"""Writes samples: as an archive, as a folder of images, or as one picture."""

import concurrent.futures
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from common.data import Batch
from common.errors import at_most, require
from common.reporting.lettering import class_title
from common.reporting.pictures import png_bytes, sheet, titled_sheet
from common.storage.files import open_atomically, write_atomically
from common.storage.image_files import encoded
from common.storage.ownership import Output, archive_signature, make_folders
from common.values import Values
from configs import limits


def write_npz(out: Output, batches: Iterable[Batch], class_names: Sequence[str] = ()) -> int:
    """`arr_0` as the ADM evaluation suite reads it, with `labels` or `sources`. Images wait on disk, not in memory."""
    columns: dict[str, list[int]] = {}
    count, shapes = 0, set()
    with tempfile.TemporaryFile() as pixels:
        for batch in batches:
            for image in batch["image"]:
                shapes.add((image.dtype.str, image.shape))
                require(len(shapes) == 1, "An .npz holds images of one size. Give a folder as --out.")
                pixels.write(image.tobytes())
                count += 1
            for key, name in ("label", "labels"), ("source_id", "sources"):
                if key in batch:
                    columns.setdefault(name, []).extend(batch[key])
        out.require_replaceable_file()
        dtype, shape = shapes.pop()
        with open_atomically(out.path) as file, zipfile.ZipFile(file, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype, "fortran_order": False, "shape": (count, *shape)}
                np.lib.format.write_array_header_1_0(member, header)
                pixels.seek(0)
                shutil.copyfileobj(pixels, member)
            arrays = {name: np.array(values, np.int64) for name, values in columns.items()}
            for name, array in (arrays | ({"class_names": np.array(class_names, str)} if class_names else {})).items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array, allow_pickle=False)
            archive.comment = archive_signature(archive).encode()
    return count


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
        return count + len(list(pending))


def write_sheet(out: Output, batches: Iterable[Batch], class_names: Sequence[str] = ()) -> int:
    """One picture: the image, or all of them side by side, above their classes."""
    images: list[np.ndarray] = []
    titles: list[str] = []
    for batch in batches:
        images += batch["image"]
        titles += [class_title(class_names, label) for label in batch.get("label", ()) if class_names]
        at_most(limits.IMAGES_ON_A_SHEET, "The number of images in one .png", len(images))
    columns = math.ceil(math.sqrt(len(images)))
    write_picture(out, titled_sheet(images, titles, columns) if len(titles) > 1 else sheet(images))
    return len(images)


def write_picture(out: Output, pixels: np.ndarray) -> None:
    out.require_replaceable_file()
    write_atomically(out.path, png_bytes(pixels))
