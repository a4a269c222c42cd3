"""Tunes glibc's allocator for XLA's CPU backend, which frees its working memory after each call."""

import ctypes
import platform

import jax

TRIM_THRESHOLD, MMAP_MAX = -1, -4  # mallopt's names for its settings
GAP_BYTES = 2**28

_tuned: ctypes.CDLL | None = None


def keep_freed_memory() -> None:
    """Or each call would have it faulted in afresh. It makes calls synchronous, so must precede JAX's backend."""
    global _tuned
    if platform.libc_ver()[0] == "glibc":
        _tuned = ctypes.CDLL(None)
        _tuned.mallopt(TRIM_THRESHOLD, -1)
        _tuned.mallopt(MMAP_MAX, 0)
        # Only the main thread's arena keeps large blocks. One arena for all would do too, but the compiler leaves it
        # in so many pieces that small networks then run a third slower.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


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
