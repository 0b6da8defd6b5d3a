"""Stopwatches and memory gauges that are fair to every contestant."""

import ctypes
import platform
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfy_nibble.kernels import routes

Work = Callable[[], object]
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = (
            f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
        )
    else:
        name = device.type
    return f"{name}, torch {torch.__version__}"


def warm_heap() -> None:
    """Has glibc keep the pages that it frees. Page faults otherwise slow decode-then-matmul up to threefold."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def now(device: torch.device) -> float:
    """The time, once the device has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _timed(run: Work, device: torch.device, calls: int) -> float:
    start = now(device)
    for _ in range(calls):
        run()
    return (now(device) - start) / calls


def seconds(runs: Mapping[str, Work], device: torch.device, rounds: int = 5) -> dict[str, float]:
    """Each run's best time. They take turns, so that drift falls on all alike, and a quick one is repeated."""
    best = {name: _timed(run, device, 1) for name, run in runs.items()}
    for _ in range(rounds - 1):
        for name, run in runs.items():
            best[name] = min(best[name], _timed(run, device, max(1, int(0.01 / best[name]))))
    return best


class _Allocations(TorchDispatchMode):
    """Counts each storage that an operation makes, for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def _release(self, size: int) -> None:
        self.held -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            not any(output.alias_info for output in func._schema.returns)
            and func is not torch.ops.aten._unsafe_view.default
        ):
            for storage in (t.untyped_storage() for t in tree_leaves(result) if type(t) is torch.Tensor):
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
            self.peak = max(self.peak, self.held)
        return result


def peak_bytes(run: Work, device: torch.device) -> int:
    """The most that tensors made during the run hold at once, our threads' scratch included."""
    if device.type == "cpu" and routes.cpu_is_compiled():
        from comfy_nibble.kernels.cpu import tasks

        tasks.release_scratch()
    with torch.inference_mode(False), _Allocations() as allocations:  # inference mode would hide copies as views
        run()
    return int(allocations.peak)
