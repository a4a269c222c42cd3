"""Which folders are classes, and which only store files."""

import os
import shlex
from collections.abc import Collection, Mapping

from common.errors import UserError
from input_pipeline.sources.files import expand, some
from input_pipeline.sources.words import is_serial, is_storage

STRAY_SHARE = 0.1  # of the images, which may lie beside the classes: a preview, a chart


def _parts(folder: str) -> list[str]:
    return folder.split("/") if folder else []


def _refusal(where: str, wrappers: list[str], names: Collection[str]) -> UserError:
    stores = [os.path.join(where, *wrappers, name) for name in sorted(names) if is_storage(name)]
    alone = [f" For one alone, give --config.data.source={shlex.quote(x)}" for x in stores if expand(x).is_dir()]
    return UserError(
        f"In {where}, {some([f'{name}/' for name in sorted(names)], 3)} could be classes or mere storage. Add "
        "--config.data.condition=folders for a class in each, or --config.data.condition=none for no classes."
        + "".join(alone[:1])
    )


def folder_classes(
    train: Mapping[str, int], held_out: Collection[str], asked: bool, where: str
) -> tuple[dict[str, str], list[str]]:
    """Folder → class, and notes. The classes are the first folders that differ, and are more than storage.

    `train` counts each folder's images. Those in no subfolder get no class if they are few, or if the user has `asked`
    for folders as classes, in which case any name will do.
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
        loose = sum(count for folder, count in train.items() if folder not in tops)
        if loose > STRAY_SHARE * sum(train.values()) or loose and sum(not is_storage(name) for name in names) < 2:
            fix = "To leave those out and have classes, add --config.data.condition=folders."
            if names and not all(map(is_storage, names)):
                return {}, [
                    f"No classes, since some images lie beside {some(sorted(names), 3)}, in no subfolder. {fix}"
                ]
            return {}, notes
        if any(map(is_storage, names)) or 2 * sum(map(is_serial, names)) > len(names) or "00" in names:
            raise _refusal(where, paths[min(tops)][:depth], names)
    inner = {parts[depth + 1] for parts in paths.values() if len(parts) > depth + 1}
    if sum(not is_storage(name) for name in inner) > 1:
        notes.append(f"The classes are the outer folders, and not those inside them: {some(sorted(inner), 3)}.")
    # A held-out split need not have the same wrappers.
    for folder in held_out:
        parts = _parts(folder)
        if known := [name for name in (*parts[depth : depth + 1], *parts) if name in names]:
            tops.setdefault(folder, known[0])
    return tops, notes
