"""Users' code that adds entries to the tables: the files that they name, and packages that they have installed.

Nothing else is ever run. A stored run only says which plugins it had.
"""

import functools
import importlib.metadata
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable

from common.errors import UserError, require

ENTRY_POINTS = "anystep.plugins"  # the group; each names a module, or a function to call

Plugins = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]


def load(files: Plugins = ()) -> None:
    _load_installed()
    for file in map(os.path.expanduser, [files] if isinstance(files, str | os.PathLike) else files):
        require(os.path.isfile(file), f"There is no plugin {file}. Give the path of a Python file.")
        if (folder := os.path.dirname(os.path.abspath(file))) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours, as a script can
        _run(file, functools.partial(runpy.run_path, file))


@functools.cache
def _load_installed() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        if callable(loaded := _run(entry.module, entry.load)):
            _run(entry.value, loaded)


def _run(plugin: str, call: Callable[[], object]) -> object:
    try:
        return call()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
        where = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"The plugin {plugin} failed{where} with {type(error).__name__}: {error}") from error
