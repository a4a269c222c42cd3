"""Reads ArrayRecord files at random places: one after another from a fast disk, and hundreds at once from a bucket."""

import concurrent.futures
import functools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError

if TYPE_CHECKING:
    from array_record.python.array_record_module import ArrayRecordReader

READS_AT_ONCE = 256
SLOW_SECONDS = 3e-4  # of waiting for a read, above which handing it to a thread pays


@functools.cache
def _threads() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(READS_AT_ONCE)


class Records:
    """The records of several files, numbered through. Each file is opened at its first read."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int], record_bytes: int):
        self._paths, self._counts, self._starts = paths, counts, np.cumsum([0, *counts])
        self._record_bytes = record_bytes  # a buffer of that size fetches one in a single read
        self._readers: dict[int, ArrayRecordReader] = {}
        self._slow = False
        self._locks = [threading.Lock() for _ in paths]

    def __reduce__(self) -> tuple[type, tuple[Sequence[str], Sequence[int], int]]:
        return Records, (self._paths, self._counts, self._record_bytes)

    def read(self, numbers: np.ndarray) -> Iterator[bytes]:
        """In order, and only as they are asked for while reads are fast, so that each is still in the CPU's cache."""
        files = np.searchsorted(self._starts, numbers, "right") - 1
        places = zip(files.tolist(), (numbers - self._starts[files]).tolist(), strict=True)
        waits = 2 if self._slow else 0  # in a row; one may be another thread's turn on the core
        while waits < 2 and (place := next(places, None)):
            record, waited = self._timed(place)
            waits = 2 if waited > 50 * SLOW_SECONDS else waits + 1 if waited > SLOW_SECONDS else 0
            yield record
        least = math.inf
        for record, waited in _threads().map(self._timed, places) if waits == 2 else ():
            least = min(least, waited)
            yield record
        self._slow = SLOW_SECONDS < least < math.inf

    def _timed(self, place: tuple[int, int]) -> tuple[bytes, float]:
        """With the time that was spent waiting, and not computing."""
        began = time.perf_counter() - time.thread_time()
        return self._read_one(place), time.perf_counter() - time.thread_time() - began

    def _read_one(self, place: tuple[int, int]) -> bytes:
        file, position = place
        try:
            return (self._readers.get(file) or self._open(file)).read([position])[0]
        except (RuntimeError, IndexError) as error:  # ArrayRecord checks each record's hash
            cause = str(error).partition("\n")[0][:200]
            raise UserError(
                f"Cannot read {self._paths[file]} ({cause}). Copy it again, or remove it and rerun prepare."
            ) from None

    def _open(self, file: int) -> "ArrayRecordReader":
        from array_record.python.array_record_module import ArrayRecordReader

        with self._locks[file]:
            if file not in self._readers:
                options = "readahead_buffer_size:0,max_parallelism:0"
                reader = ArrayRecordReader(
                    self._paths[file], options, file_reader_buffer_size=self._record_bytes + 4096
                )
                if not reader.ok():
                    reader.close()  # which raises the cause
                self._readers[file] = reader
        return self._readers[file]
