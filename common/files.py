"""Files, on a disk or in a bucket, that readers see whole or not at all."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from etils import epath


@contextlib.contextmanager
def open_atomically(path: epath.PathLike) -> Iterator[IO[Any]]:
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: epath.PathLike, contents: bytes) -> None:
    with open_atomically(path) as file:
        file.write(contents)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def on_local_disk(path: epath.Path) -> Iterator[epath.Path]:
    """The file itself, or a passing copy of a remote one."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield path.copy(epath.Path(scratch) / path.name)
