"""numba's thread pool, made to follow torch's. Importing this imports numba."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numba
import torch

lock = threading.RLock()  # numba's fallback pool aborts the process when two threads enter it
_applied = threading.local()


@cache
def _start_pool() -> None:
    # On Linux, OpenMP shares torch's threads. On macOS a second OpenMP library aborts the process.
    first = ["workqueue", "omp"] if sys.platform == "darwin" else ["omp", "workqueue"]
    numba.config.THREADING_LAYER_PRIORITY = [*first, "tbb"]
    wanted = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(wanted)  # starting the pool has overwritten it


def count() -> int:
    """Gives this thread's parallel numba calls as many threads as torch has, and returns how many. Hold `lock`."""
    wanted = torch.get_num_threads()
    if getattr(_applied, "wanted", None) != wanted:
        _start_pool()
        _applied.wanted = wanted
        _applied.count = min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_applied.count)
        torch.set_num_threads(wanted)
    return int(_applied.count)


@contextmanager
def pool() -> Iterator[int]:
    """Wrap each call of a `parallel=True` function in this. Gives the number of threads."""
    with lock:
        yield count()
