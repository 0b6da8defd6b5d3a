"""For benchmarks that read the process's memory from outside."""

import ctypes
import platform


def trim_heap() -> None:
    """Has glibc give back the pages that are free, which would otherwise be used again unseen."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
