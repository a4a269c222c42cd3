"""The one rule for every output: anystep replaces only what it wrote itself, and only if nobody has changed it since.

A folder has a manifest of its files' checksums. A file on its own carries its checksum inside.
"""

import contextlib
import json
import os
import posixpath
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, NamedTuple

from etils import epath
from PIL import Image

from common.errors import UserError, require
from common.storage.files import PARTIAL, files_under, is_remote, read_object, write_atomically

SIGNATURE = "anystep"
UNSIGNED = f"{SIGNATURE} 00000000"  # holds the place of a signature at a file's end
MANIFEST = ".anystep.json"
STAGING = ".anystep-partial"
SPREAD = ".spread"  # ends the stem of an uncertainty map, which lies among the samples and is not one


class Output(NamedTuple):
    """What one command writes at `path`."""

    path: epath.Path
    command: str
    only: Collection[str] = ()  # the names that it takes in a folder which it shares; by default it takes them all
    fix: str = "Give another --out."

    def require_new(self, leftovers: Collection[str] = ()) -> None:
        """For what is never replaced. `leftovers` are of an attempt that was cut short."""
        self._require_folder()
        names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        taken = [name for name in sorted(names) if self._takes(name) and name not in leftovers]
        require(not taken, f"{self.path} is not empty: it holds {''.join(taken[:1])}. {self.fix}")

    def require_replaceable(self) -> None:
        """Call before any work is done."""
        self._require_folder()
        written = self._written()
        for name in filter(self._takes, self._files()):
            known = name in written
            require(known, f"{self.path} holds {name}, which anystep {self.command} did not write. {self.fix}")
            self._require_unchanged(self.path / name, self._is_as_written(name, written[name]))

    def require_replaceable_file(self) -> None:
        """For a .png, an .npz, or an ONNX model and its weights."""
        if not self.path.exists():
            return
        require(not self.path.is_dir(), f"{self.path} is a folder. {self.fix}")
        with self.path.open("rb") as file:
            stored, actual = _signatures(file, self.path.suffix.lower())
        require(stored.startswith(SIGNATURE), f"{self.path} exists and anystep did not write it. {self.fix}")
        self._require_unchanged(self.path, stored in (actual, SIGNATURE))  # the first releases stored no checksum

    def holds(self, file: str, follow_link: bool = True) -> bool:
        if is_remote(self.path) or is_remote(file):
            return f"{file}/".startswith(f"{self.path}/")
        folder, name = os.path.split(file)
        real = os.path.realpath(file) if follow_link else os.path.join(os.path.realpath(folder), name)
        return f"{real}/".startswith(f"{os.path.realpath(self.path)}/")

    @contextlib.contextmanager
    def replacing(self, settings: Mapping[str, object]) -> Iterator[epath.Path]:
        """A folder to fill. Only once it is whole do its files replace the earlier ones."""
        remote = is_remote(self.path)
        staging = epath.Path(tempfile.mkdtemp()) if remote else self.path / STAGING
        staging.rmtree(missing_ok=True)
        staging.mkdir(parents=True, exist_ok=True)
        try:
            yield staging
            self.require_replaceable()  # again, since the work may have taken hours
            for name in filter(self._takes, self._files()):
                (self.path / name).unlink()
            new = {name: _checksum(staging / name) for name in files_under(staging)}
            manifest = {"command": self.command, "settings": settings, "files": list(new), "checksums": [*new.values()]}
            write_atomically(self._manifest, json.dumps(manifest).encode())  # first, so that a kill strands no file
            make_folders(self.path, new)
            for name in new:
                if remote:
                    write_atomically(self.path / name, (staging / name).read_bytes())
                else:
                    (staging / name).replace(self.path / name)
        finally:
            staging.rmtree(missing_ok=True)

    @property
    def _manifest(self) -> epath.Path:
        return self.path / (f".anystep-{self.command}.json" if self.only else MANIFEST)

    def _takes(self, name: str) -> bool:
        hidden = name.endswith(PARTIAL) or any(part.startswith(".") for part in name.split("/"))
        return name in self.only if self.only else not hidden

    def _files(self) -> list[str]:
        if self.only:
            return [name for name in self.only if (self.path / name).exists()]
        return files_under(self.path) if self.path.exists() else []

    def _written(self) -> dict[str, int | None]:
        """Each file's checksum, which the first releases did not keep."""
        if not self._manifest.exists():
            return dict.fromkeys(self.only if self._has_signed_table() else ())
        fix = f"anystep cannot tell which files there are its own. {self.fix}"
        manifest = read_object(self._manifest, fix)
        names, damaged = manifest.get("files"), f"{self._manifest} is damaged: {fix}"
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UserError(damaged)
        checksums = manifest.get("checksums", [None] * len(names))
        require(isinstance(checksums, list) and len(checksums) == len(names), damaged)
        return dict(zip(names, checksums, strict=True)) if manifest.get("command", self.command) == self.command else {}

    def _has_signed_table(self) -> bool:
        """Which is how the first releases marked a comparison."""
        tables = [self.path / name for name in self._files() if name.endswith(".md")] if self.only else []
        return any(not x.is_dir() and x.read_bytes().startswith(b"<!-- Written by anystep") for x in tables)

    def _is_as_written(self, name: str, checksum: int | None) -> bool:
        file = self.path / name
        if os.path.islink(file) or self.only and file.is_dir():
            return False
        if checksum is None:
            return not self._manifest.exists() or file.stat().mtime <= self._manifest.stat().mtime + 1
        return _checksum(file) == checksum

    def _require_folder(self) -> None:
        require(not self.path.exists() or self.path.is_dir(), f"{self.path} is a file, not a folder. {self.fix}")

    def _require_unchanged(self, file: epath.Path, unchanged: bool) -> None:
        message = f"{file} has been changed since anystep wrote it, and would be lost. Move it. Or: {self.fix}"
        require(unchanged, message)


def make_folders(root: epath.Path, names: Iterable[str]) -> None:
    for folder in set(map(posixpath.dirname, names)):
        (root / folder).mkdir(parents=True, exist_ok=True)


def picture_signature(pixels: bytes | memoryview) -> str:
    """For a PNG's `Software` text."""
    return f"{SIGNATURE} {zlib.crc32(pixels):08x}"


def archive_signature(archive: zipfile.ZipFile) -> str:
    """For a ZIP's comment."""
    return f"{SIGNATURE} {zlib.crc32(repr([(x.filename, x.CRC) for x in archive.infolist()]).encode()):08x}"


def sign_at_end(path: os.PathLike[str]) -> None:
    """For ONNX's files. The signature takes the place of `UNSIGNED`, or else is added."""
    with open(path, "r+b") as file:
        if _end_signatures(file)[0] != UNSIGNED:
            file.write(UNSIGNED.encode())
        signature = _end_signatures(file)[1]
        file.seek(-len(UNSIGNED), os.SEEK_END)
        file.write(signature.encode())


def _end_signatures(file: IO[bytes]) -> tuple[str, str]:
    left, checksum = file.seek(0, os.SEEK_END) - len(UNSIGNED), 0
    file.seek(0)
    while left > 0 and (part := file.read(min(left, 2**24))):
        left, checksum = left - len(part), zlib.crc32(part, checksum)
    return file.read().decode("latin-1"), f"{SIGNATURE} {checksum:08x}"


def _signatures(file: IO[bytes], suffix: str) -> tuple[str, str]:
    """The one that it has, and the one that its contents would get."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, zipfile.BadZipFile, Image.DecompressionBombError):
        if suffix in (".onnx", ".data"):
            return _end_signatures(file)
        if suffix == ".npz":
            archive = zipfile.ZipFile(file)
            return archive.comment.decode(), archive_signature(archive)
        image = Image.open(file, formats=["PNG"])
        return image.info.get("Software", ""), picture_signature(image.tobytes())
    return "", ""


def _checksum(file: epath.Path) -> int:
    return zlib.crc32(file.read_bytes())
