"""Rows of results as Markdown or CSV. Whatever text they hold stays text in a renderer or a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from etils import epath

Row = dict[str, Any]

# An underscore inside a word is no markup, so names stay readable on a terminal.
_MARKUP = re.compile(r"[\\`*\[<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def markdown_table(rows: Sequence[Row]) -> str:
    """Aligned, with numbers on the right. A row may lack some columns."""
    columns = []
    for name in column_names(rows):
        values = [row.get(name) for row in rows]
        cells = [_cell(value) for value in (name, *values)]
        width = max(3, *map(_width, cells))
        numeric = all(isinstance(value, int | float | None) for value in values)
        padded = [" " * (width - _width(c)) + c if numeric else c + " " * (width - _width(c)) for c in cells]
        columns.append([padded[0], "-" * (width - 1) + (":" if numeric else "-"), *padded[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def write_csv(rows: Sequence[Row], path: epath.PathLike) -> None:
    names, text = column_names(rows), io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows(map(_not_a_formula, line) for line in lines)
    epath.Path(path).write_bytes(text.getvalue().encode(errors="backslashreplace"))


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def printable(text: str) -> str:
    """Line breaks and terminal escapes, spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return number(value)
    return "" if value is None else printable(_MARKUP.sub(r"\\\g<0>", str(value)))


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
