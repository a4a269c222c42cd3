"""Files, on a disk or in a bucket, that readers see whole or not at all."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from common.errors import UserError

PARTIAL = ".partial"
DEEPEST_JSON = 32


@contextlib.contextmanager
def open_atomically(path: epath.PathLike) -> Iterator[IO[bytes]]:
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: epath.PathLike, contents: bytes) -> None:
    with epath.Path(path).open("wb") if is_remote(path) else open_atomically(path) as file:  # an upload is atomic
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


def files_under(folder: epath.Path) -> list[str]:
    """Relative paths, sorted. A link to a folder counts as a file."""
    found, top = [], str(folder).rpartition("://")[2]
    for root, folders, names in folder.walk():
        inside = os.path.relpath(str(root).rpartition("://")[2], top)
        links = [name for name in folders if os.path.islink(root / name)]
        found += [os.path.normpath(f"{inside}/{name}") for name in names + links if name]
    return sorted(found)


def parse_object(text: str | bytes) -> dict[str, Any]:
    """One JSON object, or a ValueError, also for nesting that would overflow the stack of whatever reads it."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    level: list[dict[str, object] | list[object]] = [value]
    for _ in range(DEEPEST_JSON):
        level = [x for y in level for x in (y.values() if isinstance(y, dict) else y) if isinstance(x, dict | list)]
        if not level:
            return value
    raise ValueError("it is nested too deeply")


def read_object(path: epath.Path, fix: str) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). {fix}") from None
