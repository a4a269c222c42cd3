"""Captions and prompts: text files, and Hugging Face's metadata.jsonl and metadata.csv."""

import csv
import io
import json
import posixpath
from collections.abc import Iterator
from typing import Any

from absl import logging
from etils import epath

from common.errors import UserError, require
from input_pipeline.files import expand, normalise
from input_pipeline.images import BadFile

METADATA_FILES = ("metadata.jsonl", "metadata.csv")
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions")


def _read_text(path: epath.Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(path.read_bytes()), encoding="utf-8-sig").read()
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadFile(f"Cannot open {path}: {error.strerror}. Give the path of a text file.") from None
    except UnicodeDecodeError:
        raise BadFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 can pass for UTF-8
        raise BadFile(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _tidy(text: str) -> str:
    return normalise(" ".join(text.split()))


def read_caption(path: epath.Path) -> str:
    return _tidy(_read_text(path))


def read_prompts(path: epath.PathLike) -> list[str]:
    """One prompt for each line that is not blank."""
    prompts = list(filter(None, map(_tidy, _read_text(expand(path)).split("\n"))))
    require(prompts, f"{path} has no prompts. Write one on each line.")
    return prompts


def _json_rows(path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}: {error.msg}. Write one JSON object on each line.") from None


def _csv_rows(path: epath.Path) -> Iterator[tuple[int, Any]]:
    text = _read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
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
        logging.warning("%s gives no captions: they belong in a column named %s.", path, " or ".join(CAPTION_COLUMNS))
    return captions
