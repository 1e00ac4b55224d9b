"""How a process that computes on a CPU gets its tensors' memory from glibc."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's parameters


def keep_freed_memory() -> None:
    """Serve each step from the memory of the one before, unless the user has set up malloc.

    By default a large block goes back to the system when it is freed, and each of its pages
    faults and is zeroed again in the next step.
    """
    chosen = any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_MAX, 0)
        library.mallopt(_TRIM_THRESHOLD, -1)
