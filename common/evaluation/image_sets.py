"""Sets of images that can be read more than once without being held."""

import contextlib
import hashlib
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from common.data import Batch
from common.errors import UserError, require
from common.values import DTYPES

Arrays = dict[str, np.ndarray]

BATCH_BYTES = 2**24
STATISTICS = ("mu", "sigma", "mu_s", "sigma_s")


class ImageSet(NamedTuple):
    description: str  # for people
    fingerprint: str  # changes whenever the images do
    batches: Callable[[], Iterator[Batch]]  # each with an `image` [B, H, W, C]
    inception_statistics: Callable[[], Arrays] = dict  # an ADM reference batch has them for its whole data set
    has_images: bool = True  # or else those statistics alone, which may be of any features
    value_range: Sequence[Sequence[float]] = ()  # for each channel, what ±1 stands for; none is 0 to 255


def read_npz(path: epath.PathLike) -> ImageSet:
    """A .npz file's images `arr_0`, [N, H, W] or [N, H, W, C] of any type, with its `sources` [N] as `source_id`.

    It may also hold `mu` and `sigma` alone.
    """
    path = epath.Path(path)
    require(path.exists() and not path.is_dir(), f"There is no .npz file at {path}.")

    def statistics() -> Arrays:
        with _open(path) as archive:
            return _read_arrays(archive, *STATISTICS)

    with _open(path) as archive:
        checksums = sorted((entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist())
        fingerprint = hashlib.sha256(repr(checksums).encode()).hexdigest()
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if "arr_0" not in names:
            missing = f"{path} has no images named arr_0, only: {', '.join(names)}. Give those, or mu and sigma."
            require({"mu", "sigma"} <= set(names), missing)
            _check_statistics(statistics(), path)
            return ImageSet(str(path), fingerprint, lambda: iter(()), statistics, has_images=False)
        with archive.open("arr_0.npy") as file:
            (count, *shape), dtype = _read_header(file, path)
        sources = _read_arrays(archive, "sources").get("sources")
        require(sources is None or sources.shape == (count,), f"In {path}, sources must hold one id for each image.")

    def batches() -> Iterator[Batch]:
        image_bytes = math.prod(shape) * dtype.itemsize
        size = max(1, BATCH_BYTES // image_bytes)
        with _open(path) as archive, archive.open("arr_0.npy") as file:
            _read_header(file, path)
            for start in range(0, count, size):
                rows = min(size, count - start)
                images = np.frombuffer(file.read(rows * image_bytes), dtype).reshape(rows, *shape)
                batch = {"image": images.astype(dtype.name, copy=False)}
                yield batch if sources is None else batch | {"source_id": sources[start : start + rows]}

    return ImageSet(str(path), fingerprint, batches, statistics)


def _check_statistics(stored: Arrays, path: epath.Path) -> None:
    for names in ("mu", "sigma"), ("mu_s", "sigma_s"):
        if set(names) <= stored.keys():
            mean, covariance = (stored[name] for name in names)
            real = all(x.dtype.kind in "iuf" and np.isfinite(x).all() for x in (mean, covariance))
            wanted = f"In {path}, {' and '.join(names)} must be finite, [D] and [D, D]"
            fits = real and mean.ndim == 1 and covariance.shape == mean.shape * 2
            require(fits, f"{wanted}, not {mean.shape} and {covariance.shape}.")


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


def _read_header(file: IO[bytes], path: epath.Path) -> tuple[tuple[int, ...], np.dtype]:
    np.lib.format.read_magic(file)
    stored_shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    shape = (*stored_shape, 1) if len(stored_shape) == 3 else stored_shape
    last = len(shape) == 4 and (shape[3] <= 4 or shape[3] < min(shape[1:3]) or shape[1] == shape[2] > 4)
    valid = dtype.name in DTYPES and last and all(shape)
    require(valid, f"In {path}, arr_0 is {dtype} {stored_shape}. Save numbers as [count, height, width, channels].")
    require(not fortran_order, f"In {path}, arr_0 is in Fortran order. Save np.ascontiguousarray(images).")
    return shape, dtype
