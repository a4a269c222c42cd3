"""Which folders are classes, and which only store files."""

import os
from collections.abc import Collection, Iterable

from common.errors import UserError
from input_pipeline.sources.files import some
from input_pipeline.sources.words import is_serial, is_storage


def _parts(folder: str) -> list[str]:
    return folder.split("/") if folder else []


def _refusal(where: str, names: Iterable[str]) -> UserError:
    return UserError(
        f"In {where}, {some([f'{name}/' for name in sorted(names)], 3)} could be classes or mere storage. Add "
        "--config.data.condition=folders for a class in each, or --config.data.condition=none for no classes."
    )


def folder_classes(
    train: Collection[str], held_out: Collection[str], asked: bool, where: str
) -> tuple[dict[str, str], list[str]]:
    """Folder → class, and notes. The classes are the first folders that differ, and are more than storage.

    If the user has `asked` for folders as classes, any name will do, and images in no subfolder get none.
    """
    paths = {folder: _parts(folder) for folder in train}
    depth = len(os.path.commonprefix(list(paths.values())))
    if asked and depth and len(paths) == 1:
        depth -= 1
    notes = []
    while True:
        tops = {folder: parts[depth] for folder, parts in paths.items() if len(parts) > depth}
        names = set(tops.values())
        if asked or not names or len(names) > 1 and not all(map(is_storage, names)) or len(tops) < len(paths):
            break
        if len(names) > 1:
            fix = "To make them classes, add --config.data.condition=folders."
            notes.append(f"Taken as mere storage: {some(sorted(names), 3)}. {fix}")
        depth += 1
    if not asked:
        if len(tops) < len(paths):
            fix = "To leave those out and have classes, add --config.data.condition=folders."
            if names and not all(map(is_storage, names)):
                return {}, [
                    f"No classes, since some images lie beside {some(sorted(names), 3)}, in no subfolder. {fix}"
                ]
            return {}, notes
        if any(map(is_storage, names)) or 2 * sum(map(is_serial, names)) > len(names) or "00" in names:
            raise _refusal(where, names)
    # A held-out split need not have the same wrappers.
    for folder in held_out:
        parts = _parts(folder)
        if known := [name for name in (*parts[depth : depth + 1], *parts) if name in names]:
            tops.setdefault(folder, known[0])
    return tops, notes
