"""Cache files that readers see whole or not at all, even with several runs at work."""

import contextlib
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from common.devices.hosts import on_all_hosts
from common.log import log
from common.storage.files import open_atomically

Arrays = dict[str, np.ndarray]


def cached_arrays(path: Path, compute: Callable[[], Arrays]) -> Arrays:
    """A missing, damaged or unwritable cache costs time and nothing else."""
    arrays = {}
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as stored:
        arrays = dict(np.load(stored))
    if on_all_hosts(bool(arrays)):  # they compute together
        return arrays
    arrays = compute()
    try:
        with open_atomically(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        log.warning("Statistics are not cached (%s). Set ANYSTEP_CACHE to a writable folder.", error)
    return arrays
