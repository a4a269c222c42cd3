"""Files of one JSON object a line, which a kill or a full disk may have cut short."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from common.files import write_atomically


def read_lines(path: epath.Path) -> list[dict[str, Any]]:
    *whole, last = path.read_text().split("\n") if path.exists() else [""]
    lines = [json.loads(line) for line in whole if line]
    with contextlib.suppress(ValueError):
        lines.append(json.loads(last))
    return lines


def write_lines(path: epath.Path, lines: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines).encode())


def append_line(path: epath.Path, line: Mapping[str, Any]) -> None:
    if path.exists() and (length := path.stat().length):
        with path.open("rb") as file:
            file.seek(length - 1)
            whole = file.read() == b"\n"
        if not whole:
            write_lines(path, read_lines(path))
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")
