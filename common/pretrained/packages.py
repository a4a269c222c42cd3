"""Gets a wheel for a file that it ships, without installing it or what it depends on."""

import hashlib
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from common.errors import UserError
from common.storage.cache import cache_dir

PATIENCE = 15  # seconds without an answer


def wheel(url: str, sha256: str) -> Path:
    """The cached copy of the wheel at `url` on PyPI. Where there is pip, it fetches: it knows the user's mirror."""
    path = cache_dir() / "downloads" / url.rpartition("/")[2]
    if _is_whole(path, sha256):
        return path
    requirement = "==".join(path.name.split("-")[:2])
    fix = f"Run `pip download --no-deps {requirement}` on a machine with a network, and put the file in {path.parent}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # several processes may fetch at once
            fetched = Path(folder) / path.name
            if find_spec("pip"):
                _with_pip(requirement, folder)
            else:
                _directly(url, sha256, fetched)
            if not _is_whole(fetched, sha256):
                raise ValueError
            return fetched.replace(path)
    except (OSError, subprocess.CalledProcessError):
        raise UserError(f"Cannot download {path.name}. {fix}") from None
    except ValueError:
        raise UserError(f"The download of {path.name} fails its checksum. {fix}") from None


def _is_whole(path: Path, sha256: str) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256


def _with_pip(requirement: str, folder: str) -> None:
    # For a source archive, pip would run its code.
    options = "--no-deps", "--only-binary=:all:", "--no-input", "--retries=1", f"--timeout={PATIENCE}"
    command = [sys.executable, "-m", "pip", "download", *options, f"--dest={folder}", requirement]
    subprocess.run(command, check=True, capture_output=True)


def _directly(url: str, sha256: str, path: Path) -> None:
    import pooch

    pooch.retrieve(url, sha256, path.name, path.parent, downloader=pooch.HTTPDownloader(timeout=PATIENCE))
