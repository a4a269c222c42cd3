"""Sets of images that can be read more than once without being held."""

import contextlib
import hashlib
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from common.data import Batch
from common.errors import UserError, require

Arrays = dict[str, np.ndarray]

BATCH_BYTES = 2**24
STATISTICS = ("mu", "sigma", "mu_s", "sigma_s")


class ImageSet(NamedTuple):
    description: str  # for people
    fingerprint: str  # changes whenever the images do
    batches: Callable[[], Iterator[Batch]]  # each with a uint8 `image` [B, H, W, C]
    inception_statistics: Callable[[], Arrays] = dict  # an ADM reference batch has them for its whole data set


def read_npz(path: epath.PathLike) -> ImageSet:
    """A .npz file's images `arr_0`, uint8 [N, H, W] or [N, H, W, 1 or 3], with its `sources` [N] as `source_id`."""
    path = epath.Path(path)
    require(path.exists() and not path.is_dir(), f"There is no .npz file at {path}.")
    with _open(path) as archive:
        names = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
        require("arr_0.npy" in archive.namelist(), f"{path} has no images named arr_0, only: {names}.")
        with archive.open("arr_0.npy") as file:
            count, *shape = _read_header(file, path)
        sources = _read_arrays(archive, "sources").get("sources")
        require(sources is None or sources.shape == (count,), f"In {path}, sources must hold one id for each image.")
        checksums = sorted((entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist())

    def batches() -> Iterator[Batch]:
        image_bytes = math.prod(shape)
        size = max(1, BATCH_BYTES // image_bytes)
        with _open(path) as archive, archive.open("arr_0.npy") as file:
            _read_header(file, path)
            for start in range(0, count, size):
                rows = min(size, count - start)
                batch = {"image": np.frombuffer(file.read(rows * image_bytes), np.uint8).reshape(rows, *shape)}
                yield batch if sources is None else batch | {"source_id": sources[start : start + rows]}

    def statistics() -> Arrays:
        with _open(path) as archive:
            return _read_arrays(archive, *STATISTICS)

    return ImageSet(str(path), hashlib.sha256(repr(checksums).encode()).hexdigest(), batches, statistics)


@contextlib.contextmanager
def _open(path: epath.Path) -> Iterator[zipfile.ZipFile]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
        raise UserError(f"Cannot read {path} ({error}). Give a whole .npz file of plain arrays.") from None


def _read_arrays(archive: zipfile.ZipFile, *names: str) -> Arrays:
    present = [name for name in names if f"{name}.npy" in archive.namelist()]
    return {name: np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in present}


def _read_header(file: IO[bytes], path: epath.Path) -> tuple[int, ...]:
    np.lib.format.read_magic(file)
    stored_shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    shape = (*stored_shape, 1) if len(stored_shape) == 3 else stored_shape
    valid = dtype == np.uint8 and len(shape) == 4 and shape[3] in (1, 3) and all(shape)
    require(valid, f"In {path}, arr_0 is {dtype} {stored_shape}. Save uint8 images as [count, height, width, 1 or 3].")
    require(not fortran_order, f"In {path}, arr_0 is in Fortran order. Save np.ascontiguousarray(images).")
    return shape
