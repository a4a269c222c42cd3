"""Tunes glibc's allocator for XLA's CPU backend, which frees its working memory after each call."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -4, -8  # mallopt's names for its settings
GAP_BYTES = 2**28


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Or each call would have it faulted in afresh. Threads that have already started are not reached."""
    if libc := _glibc():
        for setting, value in (TRIM_THRESHOLD, -1), (MMAP_MAX, 0), (ARENA_MAX, 1):
            libc.mallopt(setting, value)


def make_room() -> None:
    """For after compiling: returns the compiler's memory, and keeps the top of the heap for the step's.

    One small allocation above the step's block would strand it, and the next step would take a second one. So those
    get a gap lower down, which costs nothing until it is used.
    """
    if libc := _glibc():
        libc.malloc.restype = ctypes.c_void_p
        gap, fence = (ctypes.c_void_p(libc.malloc(GAP_BYTES)) for _ in range(2))
        libc.free(gap)
        libc.realloc(fence, 1)
        libc.malloc_trim(0)
