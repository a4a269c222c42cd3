"""Captions and prompts: text files, and Hugging Face's metadata.jsonl and metadata.csv."""

import csv
import io
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from etils import epath

from common.errors import UserError, require
from common.log import log
from configs.limits import CAPTION_BYTES
from input_pipeline.images import BadFile, TooLarge, unopened
from input_pipeline.sources.files import expand, normalise

METADATA_FILES = ("metadata.jsonl", "metadata.csv")
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions")


def _lines(path: epath.Path) -> Iterator[str]:
    """One at a time, so that a line past the limit is refused before it is read."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            while line := text.readline(CAPTION_BYTES + 1):
                if len(line) > CAPTION_BYTES:
                    raise _too_long(path)
                if "\0" in line:  # UTF-16 can pass for UTF-8
                    raise UnicodeError
                yield line
    except OSError as error:
        raise unopened(path, error) from None
    except UnicodeError:
        raise BadFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _too_long(path: epath.Path) -> TooLarge:
    return TooLarge(f"{path} has a caption or line past the limit of {CAPTION_BYTES:,} characters. Shorten it.")


def _tidy(text: str) -> str:
    return normalise(" ".join(text.split()))


def read_caption(path: epath.Path) -> str:
    text = io.StringIO()
    for line in _lines(path):
        text.write(line)
        if text.tell() > CAPTION_BYTES:
            raise _too_long(path)
    return _tidy(text.getvalue())


def read_prompts(path: epath.PathLike) -> list[str]:
    """One prompt for each line that is not blank."""
    prompts = list(filter(None, map(_tidy, _lines(expand(path)))))
    require(prompts, f"{path} has no prompts. Write one on each line.")
    return prompts


def _json_rows(path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}: {error.msg}. Write one JSON object on each line.") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {number}: {error}. Write one flat JSON object on each line.") from None


def _csv_rows(path: epath.Path) -> Iterator[tuple[int, Any]]:
    delimiter = max(",;\t", key=next(filter(str.strip, _lines(path)), "").lstrip().count)
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [])
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"{len(row)} fields under the {len(header)} of the header")
            yield reader.line_num, dict(zip(header, row, strict=False))
    except csv.Error as error:
        fix = f"Start with the header file_name{delimiter}text and put quotes round each caption."
        raise UserError(f"{path}, line {reader.line_num}: {error}. {fix}") from None


def read_metadata(path: epath.Path) -> dict[str, str]:
    """A file's path, relative to the metadata → its first caption."""
    captions: dict[str, str] = {}
    for number, row in _csv_rows(path) if path.suffix.lower() == ".csv" else _json_rows(path):
        require(isinstance(row, dict), f"{path}, line {number}: write one JSON object on each line.")
        row = {column.strip().lower(): value for column, value in row.items()}
        if not isinstance(file := row.get("file_name"), str):
            fix = "Add that column, with nothing above the header."
            raise UserError(f"{path}, line {number}: no file_name among {list(row)}. {fix}")
        caption = next((row[column] for column in CAPTION_COLUMNS if column in row), None)
        if isinstance(caption, list):
            caption = caption[0] if caption else None
        if caption is not None:
            require(isinstance(caption, str), f"{path}, line {number}: {caption!r} is not text. Put it in quotes.")
            captions.setdefault(posixpath.normpath(normalise(file.strip().replace("\\", "/"))), _tidy(caption))
    if not captions:
        log.warning("%s gives no captions: they belong in a column named %s.", path, " or ".join(CAPTION_COLUMNS))
    return captions
