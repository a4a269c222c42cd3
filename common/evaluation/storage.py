"""Cache files that readers see whole or not at all, even with several runs at work."""

import contextlib
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from common.files import open_atomically

Arrays = dict[str, np.ndarray]


def cached_arrays(path: Path, compute: Callable[[], Arrays]) -> Arrays:
    """A missing, damaged or unwritable cache costs time and nothing else."""
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as stored:
        return dict(np.load(stored))
    arrays = compute()
    try:
        with open_atomically(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        logging.warning("Statistics are not cached (%s). Set ANYSTEP_CACHE to a writable folder.", error)
    return arrays
