"""Tunes glibc's allocator for XLA's CPU backend, which frees its working memory after each call."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # mallopt's names for its settings
KEEPING = {TRIM_THRESHOLD: -1, MMAP_MAX: 0}
# mallopt ends glibc's own adapting of the thresholds, so they go back to where that ends after one large block.
USUAL = {TRIM_THRESHOLD: 2**26, MMAP_THRESHOLD: 2**25, MMAP_MAX: 65536}
GAP_BYTES = 2**28

_tuned: ctypes.CDLL | None = None


def can_be_tuned() -> bool:
    """Not if it is already, by us or by the user's environment."""
    chosen = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not _tuned and not chosen


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Or each call would have it faulted in afresh.

    Only the main thread's arena keeps large blocks, so calls must be synchronous. One arena for all would do too, but
    the compiler leaves it in so many pieces that small networks then run a third slower.
    """
    global _tuned
    libc = _tuned = ctypes.CDLL(None)
    try:
        for setting in KEEPING.items():
            libc.mallopt(*setting)
        yield
    finally:
        _tuned = None
        for setting in USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def make_room() -> None:
    """Before a new program runs: returns freed memory, and keeps the top of the heap for its working block.

    One small allocation above that block would strand it, and the next call would take a second one. So those
    get a gap lower down, which costs nothing until it is used.
    """
    if libc := _tuned:
        libc.malloc.restype = ctypes.c_void_p
        gap, fence = (ctypes.c_void_p(libc.malloc(GAP_BYTES)) for _ in range(2))
        libc.free(gap)
        libc.realloc(fence, 1)  # one byte stays, to part the gap from the top
        libc.malloc_trim(0)
