"""Finding files and naming them, in the same way on every machine."""

import collections
import fnmatch
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from common.errors import require

# HEIC needs a Pillow plug-in. It is here so that such photos are reported, not passed over in silence.
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .avif .heic".split())
_LITTER = (".", "__MACOSX", "@eaDir")
_WILDCARD = r"\*|\?|\[[^\]/]+\]"


def is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def expand(path: epath.PathLike) -> epath.Path:
    return epath.Path(os.path.expanduser(path))


def walk(folder: epath.Path, depth: float = float("inf"), ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative paths of the files at most `depth` levels down, through links but not round their loops."""
    if depth < 1 or (real := os.path.realpath(folder)) in ancestors:
        return
    for entry in folder.iterdir():
        if (name := entry.name).startswith(_LITTER):
            continue
        if is_image(name) or name.endswith(".txt") or not entry.is_dir():  # the suffix saves a million stat calls
            yield name
        else:
            yield from (f"{name}/{file}" for file in walk(entry, depth - 1, (*ancestors, real)))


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
    return unique_names((stem(file), f"{root}/{file}") for file in files if is_image(file))


def _wildcard_part(pattern: str, name: str) -> str:
    """What lies between the fixed start and the fixed end of `pattern`: `*_normal.png` finds x in x_normal.png."""
    fixed = re.split(_WILDCARD, pattern)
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


def find_images(path: str, name_by_wildcards: bool = False) -> dict[str, str]:
    """name → path for a file, a folder or a pattern. Names are relative to the last folder without a wildcard."""
    root = expand(path)
    if root.is_dir():
        found = name_images(root, walk(root))
    elif root.exists():
        found = {normalise(root.stem): str(root)}
    else:
        root, patterns = before_wildcards(root)
        require(root.is_dir(), f"{root} does not exist. Check the path.")
        files = filter(is_image, walk(root, float("inf") if "**" in patterns else len(patterns)))
        matches = ((file, _match(patterns, normalise(file).split("/"))) for file in files)
        found = unique_names(
            ("/".join(filter(None, parts)) if name_by_wildcards else stem(file), f"{root}/{file}")
            for file, parts in matches
            if parts is not None
        )
    require(found, f"There are no images in {path}. Give a folder or pattern of PNG, JPEG, WebP, BMP or TIFF files.")
    return found


def some(names: Sequence[str], limit: int = 5) -> str:
    """A few of `names`, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
