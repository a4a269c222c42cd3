"""What tables and files beside the images say of each: its caption, label and split, and its partners in a pair."""

import collections
import contextlib
import dataclasses
import decimal
import os
import re
import unicodedata
from collections.abc import Iterable

from etils import epath

from common.errors import require
from input_pipeline.images import BadFile
from input_pipeline.sources import metadata
from input_pipeline.sources.captions import read_caption, tidy
from input_pipeline.sources.contents import Contents
from input_pipeline.sources.files import is_image, normalise, some, stem
from input_pipeline.sources.words import split_word

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category")
CAPTION_SUFFIXES = (".caption", ".txt")  # the first wins
LABEL_SUFFIXES = (".cls",)

_MISSING = re.compile(r"|nan|-?inf|n/a|null|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,18}([.,]\d{1,18})?(e[+-]\d\d?)?", re.IGNORECASE)


@dataclasses.dataclass
class Annotations:
    """Images go by their index among the contents."""

    tables: list[str] = dataclasses.field(default_factory=list)  # those that had rows
    captions: dict[int, str] = dataclasses.field(default_factory=dict)
    labels: dict[int, str] = dataclasses.field(default_factory=dict)
    ranks: dict[int, int] = dataclasses.field(default_factory=dict)  # from a column `split`
    partners: dict[str, dict[int, int]] = dataclasses.field(default_factory=dict)  # for each column that names images
    columns: set[str] = dataclasses.field(default_factory=set)  # all that were seen
    notes: list[str] = dataclasses.field(default_factory=list)


def class_name(value: object) -> str | None:
    """3, 3.0 and "3" are one class. Several labels, a fraction and a spreadsheet's missing value are none."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float) or _MISSING.fullmatch(text := tidy(str(value))):
        return None
    if not _NUMBER.fullmatch(text):
        return text
    number = decimal.Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else None


def lookalikes(names: Iterable[str]) -> list[str]:
    """A note of the classes that differ only in case or punctuation, as typing makes them."""
    spellings = collections.defaultdict(list)
    for name in names:
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .,*_")].append(name)
    alike = [" and ".join(same) for same in spellings.values() if len(same) > 1]
    return [f"These are separate classes, although spelled alike: {some(alike, 3)}."] if alike else []


def read_tables(contents: Contents) -> Annotations:
    found = Annotations()
    tables = metadata.tables_among(contents.others, (*metadata.METADATA_FILES, metadata.STYLEGAN_FILE))
    index_of = {normalise(file): index for index, file in enumerate(contents.relative())} if tables else {}
    for table in tables:
        path, rows, absent = contents.root / table, 0, []
        read = metadata.read_stylegan_rows if path.name.lower() == metadata.STYLEGAN_FILE else metadata.read_rows
        for line, file, row in read(path):
            rows += 1
            found.columns.update(row)
            if (index := index_of.get(metadata.from_root(table, file))) is None:
                absent.append(file)
                continue
            if (caption := metadata.caption_in(row, f"{path}, line {line}")) is not None:
                found.captions.setdefault(index, caption)
            if label := class_name(next((row[column] for column in LABEL_COLUMNS if column in row), None)):
                first = found.labels.setdefault(index, label)
                require(first == label, f"{path} gives {file} the labels {first} and {label}. Keep one of them.")
            if word := split_word(str(row.get("split", ""))):
                found.ranks[index] = word.rank
            for column, value in row.items():
                if isinstance(value, str) and is_image(value.strip()):
                    partner = index_of.get(metadata.from_root(table, value), index)
                    if partner != index:
                        found.partners.setdefault(column, {})[index] = partner
        require(not rows or len(absent) < rows, f"{path} has {some(absent, 3)}, but no such images. Correct file_name.")
        found.tables += [table] * bool(rows)
        found.notes += [f"{len(absent):,} rows of {table} name no image: {some(absent, 3)}."] * bool(absent)
    if not any(found.captions.values()):
        found.captions.clear()
    return found


def sidecars(contents: Contents, suffixes: tuple[str, ...]) -> dict[int, str]:
    """For each x.png that has one, its x.txt or x.png.txt, from the root."""
    by_suffix = collections.defaultdict(list)
    for file in contents.others:
        by_suffix[os.path.splitext(file)[1].lower()].append(file)
    files = {stem(file): file for suffix in reversed(suffixes) for file in by_suffix[suffix]}
    images = enumerate(contents.relative() if files else ())
    found = ((index, files.get(stem(image)) or files.get(normalise(image))) for index, image in images)
    return {index: file for index, file in found if file}


def are_boxes(root: epath.Path, files: list[str]) -> bool:
    """A detector's annotations, as YOLO keeps them in x.txt, are no captions."""
    texts: list[str] = []
    for file in files[:8]:
        with contextlib.suppress(BadFile):  # it is named when its image is read
            texts += filter(None, [read_caption(root / file)])
    return bool(texts) and all(re.fullmatch(r"\d+( [\d.e-]+){4,}", text) for text in texts)
