"""Rows of results as Markdown or CSV. Whatever text they hold stays text in a renderer or a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from etils import epath
from tabulate import tabulate

Row = dict[str, Any]

# An underscore inside a word is no markup, so names stay readable on a terminal.
_MARKUP = re.compile(r"[\\`*\[<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def markdown_table(rows: Sequence[Row]) -> str:
    """Aligned, with numbers on the right. A row may lack some columns."""
    names = column_names(rows)
    numeric = [all(isinstance(row.get(name), int | float | None) for row in rows) for name in names]
    sides = ["right" if is_numeric else "left" for is_numeric in numeric]
    cells = [[_cell(row.get(name)) for name in names] for row in rows]
    return tabulate(cells, [_cell(name) for name in names], "pipe", colalign=sides, disable_numparse=True)


def write_csv(rows: Sequence[Row], path: epath.PathLike) -> None:
    names, text = column_names(rows), io.StringIO()
    lines: list[Sequence[object]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows(map(_not_a_formula, line) for line in lines)
    epath.Path(path).write_bytes(text.getvalue().encode(errors="backslashreplace"))


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def printable(text: str) -> str:
    """Line breaks and terminal escapes, spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    return "" if value is None else printable(_MARKUP.sub(r"\\\g<0>", str(value)))


def _not_a_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
