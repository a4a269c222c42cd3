"""Files of one JSON object a line, which a kill, a crash or a full disk may have damaged."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from common.log import log
from common.storage.files import is_remote, parse_object, write_atomically


def read_lines(path: epath.Path, **needed: type) -> list[dict[str, Any]]:
    """The lines that are whole, and that have the `needed` keys with those types."""
    # After a power cut, a file system leaves NULs where it had not yet written.
    texts = list(filter(bytes.strip, path.read_bytes().replace(b"\0", b"\n").split(b"\n"))) if path.exists() else []
    lines = []
    for text in texts:
        with contextlib.suppress(ValueError):
            line = parse_object(text)
            if all(isinstance(line.get(key), kind) for key, kind in needed.items()):
                lines.append(line)
    if len(lines) < len(texts):
        log.warning("Leaving out %d damaged lines of %s.", len(texts) - len(lines), path)
    return lines


def encoded(lines: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def append_line(path: epath.Path, line: Mapping[str, object]) -> None:
    if not is_remote(path):  # in a bucket, appending would erase the file
        with open(path, "ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) in (b"", b"\n"):  # or else the last line was cut short
                file.write(encoded([line]))
                return
    write_atomically(path, encoded([*read_lines(path), line]))
