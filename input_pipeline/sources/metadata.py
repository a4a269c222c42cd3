"""Tables beside the images: Hugging Face's metadata.jsonl and metadata.csv, and StyleGAN's dataset.json."""

import csv
import json
import posixpath
from collections.abc import Iterable, Iterator

from etils import epath

from common.errors import UserError, require
from common.storage.files import parse_object
from input_pipeline.images import unopened
from input_pipeline.sources.captions import read_lines, tidy
from input_pipeline.sources.files import folder_of, normalise

METADATA_FILES = ("metadata.jsonl", "metadata.csv")
STYLEGAN_FILE = "dataset.json"
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions")

Row = dict[str, object]


def _json_rows(path: epath.Path) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(read_lines(path), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number}: {error.msg}. Write one JSON object on each line.") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {number}: {error}. Write one flat JSON object on each line.") from None


def _csv_rows(path: epath.Path) -> Iterator[tuple[int, object]]:
    delimiter = max(",;\t", key=next(filter(str.strip, read_lines(path)), "").lstrip().count)
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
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


def read_rows(path: epath.Path) -> Iterator[tuple[int, str, Row]]:
    """Each row's line, its file_name, and its other columns by their names in lower case."""
    for number, row in _csv_rows(path) if path.suffix.lower() == ".csv" else _json_rows(path):
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}: write one JSON object on each line.")
        row = {column.strip().lower(): value for column, value in row.items()}
        if not isinstance(file := row.pop("file_name", None), str):
            fix = "Add that column, with nothing above the header."
            raise UserError(f"{path}, line {number}: no file_name among {list(row)}. {fix}")
        yield number, file, row


def read_stylegan_rows(path: epath.Path) -> Iterator[tuple[int, str, Row]]:
    """From {"labels": [[file, label], ...]}. Other programs' files of that name give none."""
    try:
        labels = parse_object(path.read_bytes()).get("labels")
    except OSError as error:
        raise unopened(path, error) from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Correct the file, or remove it.") from None
    except ValueError:
        return
    for entry in labels.items() if isinstance(labels, dict) else labels if isinstance(labels, list) else ():
        if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str):
            yield 1, entry[0], {"label": entry[1]}


def tables_among(files: Iterable[str], names: Iterable[str] = METADATA_FILES) -> list[str]:
    return sorted(file for file in files if file.rpartition("/")[2].lower() in names)


def from_root(table: str, file: str) -> str:
    """A path in a table starts at the table's folder."""
    return posixpath.normpath(normalise(posixpath.join(folder_of(table), file.strip().replace("\\", "/"))))


def caption_in(row: Row, where: str) -> str | None:
    """The first, if it has several."""
    caption = next((row[column] for column in CAPTION_COLUMNS if column in row), None)
    if isinstance(caption, list):
        caption = caption[0] if caption else None
    require(isinstance(caption, str | None), f"{where}: {caption!r} is not text. Put it in quotes.")
    return tidy(caption) if isinstance(caption, str) else None
