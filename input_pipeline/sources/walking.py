"""The files under a folder that can be data: no hidden ones, no system's litter, and nothing that anystep wrote."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from etils import epath

from common.errors import UserError, require
from common.storage.files import is_remote
from common.storage.ownership import MANIFEST

_LITTER = (".", "__MACOSX", "__pycache__", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information",
           "lost+found", "Thumbs.db", "desktop.ini")  # fmt: skip
_OF_A_RUN = frozenset("checkpoints samples tensorboard metrics.jsonl data.json.gz weights.safetensors".split())


class Tree(NamedTuple):
    """Relative paths."""

    files: list[str]
    outputs: list[str]  # the folders that were passed over as anystep's own


def _entries(folder: str, surely_files: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is a folder."""
    if is_remote(folder):  # where asking costs a request for each
        for path in epath.Path(folder).iterdir():
            yield path.name, not path.name.lower().endswith(surely_files) and path.is_dir()
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = False
            with contextlib.suppress(OSError):  # a link to itself
                is_folder = entry.is_dir()
            if not is_folder and "." not in entry.name and entry.is_symlink():
                message = f"{entry.path} is a link to nothing, and may have been a class. Restore or remove it."
                require(os.path.exists(entry.path), message)
            yield entry.name, is_folder


def _is_workdir(names: Collection[str]) -> bool:
    return "config.json" in names and any(name in names for name in _OF_A_RUN)


def walk(root: epath.Path, depth: float = math.inf, surely_files: tuple[str, ...] = (), outputs: bool = False) -> Tree:
    """At most `depth` levels down, through links but not round their loops. `outputs` takes anystep's own too."""
    tree, waiting = Tree([], []), [("", depth, tuple[str, ...]())]
    while waiting:
        prefix, levels, ancestors = waiting.pop()
        folder = f"{root}/{prefix}"
        if levels < 1 or (real := os.path.realpath(folder)) in ancestors:
            continue
        try:
            entries = dict(_entries(folder, surely_files))
        except PermissionError:
            raise UserError(f"Cannot open the folder {folder}. Allow reading it, or move it away.") from None
        is_workdir = not outputs and _is_workdir(entries)
        if prefix and (is_workdir or not outputs and MANIFEST in entries):
            tree.outputs.append(prefix)
            continue
        for name, is_folder in entries.items():
            if name.startswith(_LITTER) or is_workdir and (name in _OF_A_RUN or name == "config.json"):
                continue
            if is_folder:
                waiting.append((f"{prefix}{name}/", levels - 1, (*ancestors, real)))
            else:
                tree.files.append(prefix + name)
    return tree
