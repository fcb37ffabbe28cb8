"""Keeps a worker's memory from growing with rebalances, each of which replaces all of its state."""

import ctypes
import gc
import os

_malloc_trim = getattr(ctypes.pythonapi, "malloc_trim", None)  # glibc only
_M_ARENA_MAX = -8


def limit_malloc_arenas() -> None:
    """Call before threads start. glibc gives each an arena that it never fully trims, and each session has new ones."""
    if _malloc_trim and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.pythonapi.mallopt(_M_ARENA_MAX, 1)


def release_memory() -> None:
    """Stages have reference cycles, which automatic collections free too rarely, and glibc keeps freed pages."""
    gc.collect()
    if _malloc_trim:
        _malloc_trim(0)
