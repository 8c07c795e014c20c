"""The settings of glibc's allocator for a process that runs a model on the CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def retain_freed_blocks() -> None:
    """Reuse large blocks, which each step would otherwise fault in again. It cannot be undone."""
    if platform.libc_ver()[0] == "glibc":
        for option in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
            ctypes.CDLL(None).mallopt(option, 1 << 30)
