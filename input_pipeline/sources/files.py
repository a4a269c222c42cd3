"""Finding files and naming them, in the same way on every machine."""

import collections
import concurrent.futures
import fnmatch
import math
import os
import posixpath
import re
import time
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import IO

from etils import epath
from tqdm import tqdm

from common.errors import require
from common.storage.files import is_remote
from common.storage.ownership import SPREAD
from input_pipeline.sources import formats
from input_pipeline.sources.walking import walk

ListFiles = Callable[[epath.Path, float], list[str]]  # (folder, levels) → relative paths

# HEIC needs a Pillow plug-in. It is here so that such photos are reported, not passed over in silence.
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .heic .npy".split())
_WILDCARD = r"\*|\?|\[[^\]/]+\]"
_ESCAPED = r"\[[*?[]\]"  # as glob.escape writes a character that stands for itself
SLOW_SECONDS = 2e-4  # for a file, above which threads pay


def is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def images_among(files: Iterable[str]) -> list[str]:
    """Arrays that lie beside pictures, or are a few among them, are labels, depths or features."""
    images = list(filter(is_image, files))
    arrays = {file for file in images if file.lower().endswith(".npy")}
    with_pictures = {folder_of(file) for file in images if file not in arrays} if arrays else set()
    apart = {file for file in arrays if folder_of(file) not in with_pictures}
    kept = apart if 5 * len(apart) >= len(images) - len(arrays) else set()
    return [file for file in images if file not in arrays or file in kept]


def expand(path: epath.PathLike) -> epath.Path:
    return epath.Path(os.path.expanduser(path))


def open_binary(file: str) -> IO[bytes]:
    """Unbuffered, and on a disk without epath, which costs several times as much as a small read."""
    return epath.Path(file).open("rb") if is_remote(file) else open(file, "rb", buffering=0)


def size_of(file: str) -> int | None:
    try:
        return epath.Path(file).stat().length if is_remote(file) else os.stat(file).st_size
    except OSError:
        return None


def for_each_file[T](look: Callable[[str], T], files: Sequence[str]) -> list[T]:
    """One after another while the disk's cache answers, and many at once from a cold disk or a bucket."""
    results: list[T] = []
    bar = tqdm(None, "Comparing files", len(files), leave=False, unit="file", delay=5)
    with bar, concurrent.futures.ThreadPoolExecutor(32) as threads:
        while len(results) < len(files):
            few, many = files[len(results) : len(results) + 16], files[len(results) + 16 : len(results) + 4096]
            began = time.perf_counter()
            results += map(look, few)
            slow = time.perf_counter() - began > SLOW_SECONDS * len(few)
            results += (threads.map if slow else map)(look, many)
            bar.update(len(few) + len(many))
    return results


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def normalise(name: str) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def stem(file: str) -> str:
    return normalise(file.rpartition(".")[0])


def unique_names(stems_and_paths: Iterable[tuple[str, str]]) -> dict[str, str]:
    """name → path, sorted. `a.jpg` beside `a.png` become `a_jpg` and `a_png`."""
    found = sorted(stems_and_paths)
    uses = collections.Counter(name for name, _ in found)
    named = {}
    for name, path in found:
        if uses[name] > 1:
            name = f"{name}_{path.rpartition('.')[2]}"
            while name in uses or name in named:
                name += "_"
        named[name] = path
    return dict(sorted(named.items()))


def name_images(folder: epath.Path, files: Iterable[str]) -> dict[str, str]:
    root = str(folder)
    return unique_names((stem(file), f"{root}/{file}") for file in images_among(files))


def _wildcard_part(pattern: str, name: str) -> str:
    """What lies between the fixed start and the fixed end of `pattern`: `*_normal.png` finds x in x_normal.png."""
    fixed = re.split(_WILDCARD, re.sub(_ESCAPED, "_", pattern))
    return name[len(fixed[0]) : len(name) - len(fixed[-1])]


def _match(patterns: Sequence[str], parts: Sequence[str]) -> list[str] | None:
    """What the wildcards stand for in each part of a path, or None if it does not match."""
    if not patterns or not parts:
        return None if patterns or parts else []
    pattern, part = patterns[0], parts[0]
    if pattern == "**":
        if len(patterns) == 1:
            return [*parts[:-1], stem(parts[-1])]
        tries = ((skipped, _match(patterns[1:], parts[skipped:])) for skipped in range(len(parts)))
        return next(([*parts[:skipped], *rest] for skipped, rest in tries if rest is not None), None)
    if not fnmatch.fnmatchcase(part, pattern) or (rest := _match(patterns[1:], parts[1:])) is None:
        return None
    if len(parts) == 1:  # the extension is no part of a name
        pattern, part = posixpath.splitext(pattern)[0], stem(part)
    return [_wildcard_part(pattern, part), *rest]


def before_wildcards(path: epath.Path) -> tuple[epath.Path, list[str]]:
    """The folder that a pattern starts in, and its parts from there on."""
    patterns: list[str] = []
    while re.search(_WILDCARD, str(path)) and not path.is_dir():
        path, patterns = path.parent, [normalise(path.name), *patterns]
    return path, patterns


def matching(patterns: Sequence[str], files: Iterable[str], root: str, name_by_wildcards: bool) -> dict[str, str]:
    """name → path, for those of the relative paths `files` that fit a pattern's parts."""
    matches = ((file, _match(patterns, normalise(file).split("/"))) for file in files)
    return unique_names(
        ("/".join(filter(None, parts)) if name_by_wildcards else stem(file), f"{root}/{file}")
        for file, parts in matches
        if parts is not None
    )


def without_the_narrower(first: dict[str, str], second: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """A file that both match belongs to the narrower: *.png must not take x_normal.png from *_normal.png."""
    narrow, wide = sorted((first, second), key=len)
    taken = set(narrow.values())
    rest = {name: path for name, path in wide.items() if path not in taken}
    return (first, rest) if narrow is first else (rest, second)


def _list_files(root: epath.Path, depth: float) -> list[str]:
    """anystep's own outputs count only where they are all there is, as in a folder of samples to score."""
    tree = walk(root, depth, IMAGE_SUFFIXES)
    only_outputs = tree.outputs and not any(map(is_image, tree.files))
    found = walk(root, depth, IMAGE_SUFFIXES, outputs=True).files if only_outputs else tree.files
    return [file for file in found if not stem(file).endswith(SPREAD)] or found


def find_images(path: str, name_by_wildcards: bool = False, list_files: ListFiles = _list_files) -> dict[str, str]:
    """name → path for a file, a folder or a pattern. Names are relative to the last folder without a wildcard."""
    root = expand(path)
    if root.is_dir():
        files = list_files(root, math.inf)
        found = name_images(root, files)
    elif formats.is_archive(path):
        raise formats.archive_refusal(str(root))
    elif root.exists():
        return {normalise(root.stem): str(root)}
    else:
        root, patterns = before_wildcards(root)
        require(root.is_dir(), f"{root} does not exist. Check the path.")
        files = list_files(root, math.inf if "**" in patterns else len(patterns))
        by_name = patterns[-1].lower().endswith(".npy")
        found = matching(
            patterns, filter(is_image, files) if by_name else images_among(files), str(root), name_by_wildcards
        )
        files = []  # what the pattern passes over was not asked for
    if not found:
        raise formats.no_images(path, [f"{root}/{file}" for file in files])
    return found


def some(names: Sequence[str], limit: int = 5) -> str:
    """A few of `names`, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
