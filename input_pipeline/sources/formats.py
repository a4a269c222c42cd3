"""What to tell a user whose images are in something that is not read."""

import collections
import posixpath
import re
import shlex
from collections.abc import Iterable

from common.errors import UserError
from input_pipeline.reading import CONVERT_HEIC

_ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar(?:\.(?:gz|bz2|xz))?)$", re.IGNORECASE)


def is_archive(file: str) -> bool:
    return bool(_ARCHIVE.search(file))


def archive_refusal(file: str) -> UserError:
    folder, kind, _ = _ARCHIVE.split(file)
    module = {"zip": "zipfile", "7z": "", "rar": ""}.get(kind.lower(), "tarfile")
    command = f" with `python -m {module} -e {shlex.quote(file)} {shlex.quote(folder)}`" if module else ""
    return UserError(f"{file} is a .{kind} archive, which is not read. Unpack it{command}, and give that folder.")


def kinds(files: Iterable[str]) -> str:
    """Such as `12 .dcm, 1 .csv`."""
    counts = collections.Counter(posixpath.splitext(file)[1].lower() or "unnamed" for file in files)
    return ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(4))


def no_images(path: str, others: list[str]) -> UserError:
    """`others` are the paths of the files that it has."""
    if archives := sorted(filter(is_archive, others)):
        return UserError(f"There are no images in {path}. {archive_refusal(archives[0])}")
    fix = "Give a folder of PNG, JPEG, WebP, BMP, TIFF or .npy files."
    if any(file.lower().endswith((".heif", ".hif")) for file in others):
        fix = CONVERT_HEIC
    return UserError(f"There are no images in {path}{f', only {kinds(others)} files' if others else ''}. {fix}")
