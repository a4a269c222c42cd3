"""A float32 image that waits in a temporary file if it is large."""

import tempfile
from typing import Self

import numpy as np

IN_MEMORY = 2**26  # bytes


class Scratch:
    """Read and written by [rows, columns]. A memory map would grow the process, and crash it on a full disk."""

    def __init__(self, width: int, channels: int):
        self._width, self._channels = width, channels
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        part = np.zeros((*(span.stop - span.start for span in window), self._channels), np.float32)
        for row, line in enumerate(part, window[0].start):
            self._seek(row, window[1].start)
            self._file.readinto(line)
        return part

    def __setitem__(self, window: tuple[slice, slice], part: np.ndarray) -> None:
        for row, line in enumerate(part, window[0].start):
            self._seek(row, window[1].start)
            self._file.write(np.ascontiguousarray(line, np.float32).data)

    def _seek(self, row: int, column: int) -> None:
        self._file.seek(4 * self._channels * (row * self._width + column))
