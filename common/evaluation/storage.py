"""Cache files that readers see whole or not at all, even with several runs at work."""

import contextlib
import logging
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

Arrays = dict[str, np.ndarray]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached_arrays(path: Path, compute: Callable[[], Arrays]) -> Arrays:
    """A missing, damaged or unwritable cache costs time and nothing else."""
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as stored:
        return dict(np.load(stored))
    arrays = compute()
    try:
        with replacing(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        logging.warning("Statistics are not cached (%s). Set ANYSTEP_CACHE to a writable folder.", error)
    return arrays
