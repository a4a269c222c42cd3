"""One trainer for each workdir."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator

from etils import epath

from common.errors import UserError, require
from common.storage.files import is_remote, write_atomically

HEARTBEAT_SECONDS = 10.0


def exclusive(workdir: epath.Path) -> contextlib.AbstractContextManager[None]:
    workdir.mkdir(parents=True, exist_ok=True)
    return (lease if is_remote(workdir) else _file_lock)(workdir / ".lock")


def _busy(path: epath.Path) -> str:
    return f"Another process is training in {path.parent}. Stop it, or use another workdir."


@contextlib.contextmanager
def _file_lock(path: epath.Path) -> Iterator[None]:
    """The kernel drops this lock when its process dies, however it dies."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(_busy(path)) from None
        yield


@contextlib.contextmanager
def lease(path: epath.Path, heartbeat: float = HEARTBEAT_SECONDS) -> Iterator[None]:
    """Buckets have no locks, so the owner keeps rewriting a file. One that has stopped changing is free."""
    if path.exists():
        before = path.read_text()
        time.sleep(3 * heartbeat)
        require(not path.exists() or path.read_text() == before, _busy(path))
    claim = str(time.time_ns())
    write_atomically(path, claim.encode())
    time.sleep(heartbeat / 5)  # of two that start together, the later writer wins
    require(path.read_text() == claim, _busy(path))
    done = threading.Event()

    def beat() -> None:
        while not done.wait(heartbeat):
            with contextlib.suppress(OSError):  # the next beat tries again
                write_atomically(path, str(time.time_ns()).encode())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)
