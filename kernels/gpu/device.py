"""What each card may use, and what it has compiled and proved. Nothing here changes after a kernel's first use."""

import importlib.util
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_nibble.kernels import portable
from comfy_nibble.kernels.formats import Format
from comfy_nibble.kernels.gpu import on_nvrtc, on_triton, samples
from comfy_nibble.kernels.gpu.code import ALIGNMENT, Code, Launch
from comfy_nibble.kernels.gpu.driver import outside_capture
from comfy_nibble.kernels.gpu.programs import Kernel

log = logging.getLogger(__name__)

Proved = Callable[..., Any]  # runs a kernel or a matmul that has passed its check on this card
Compiler = tuple[type[Code], Callable[[Code, torch.device], Launch]]
COMPILERS: dict[str, Compiler] = {
    "Triton": (on_triton.TritonCode, on_triton.build),
    "NVRTC": (on_nvrtc.CudaCode, on_nvrtc.build),
}


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, copied only if the kernels' wide loads could not read it where it is."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Gpu:
    def __init__(self, device: torch.device, compilers: Mapping[str, Compiler], matmuls: tuple[str, ...]) -> None:
        self.device = device
        self.compilers = compilers
        self.matmuls = matmuls
        self.proved: dict[Hashable, Proved | None] = {}
        self._reported: set[tuple[str, type]] = set()
        self._lock = threading.RLock()

    def kernel(self, kind: type[Kernel], *fields: Hashable) -> Proved | None:
        """The `run` of `kind(*fields)`, or None if no compiler gives one that is right on this device."""
        key = kind, fields
        if key in self.proved:
            return self.proved[key]
        kernel = kind(*fields)
        title = f"{kind.__name__}({', '.join(f.name if isinstance(f, Format) else str(f) for f in fields)})"
        return self.prove(key, title, {name: partial(self._build, kernel, name) for name in self.compilers})

    def _build(self, kernel: Kernel, compiler: str) -> Proved:
        language, build = self.compilers[compiler]
        code = kernel.source(language)
        launch = build(code, self.device)
        tables = torch.frombuffer(bytearray(code.tables), dtype=torch.uint8).to(self.device) if code.tables else None

        def launch_with_tables(programs: int, *arguments: int) -> None:
            launch(programs, 0 if tables is None else tables.data_ptr(), *arguments)

        run = partial(kernel.run, launch_with_tables)
        kernel.check(run, self.device)
        return run

    def prove(self, key: Hashable, title: str, candidates: Mapping[str, Callable[[], Proved | None]]) -> Proved | None:
        """Remembers under `key` what the first candidate returns that does not raise."""
        with self._lock, outside_capture(self.device), torch.no_grad():
            if key not in self.proved:
                runs = (self._attempt(title, name, candidate) for name, candidate in candidates.items())
                self.proved[key] = next(filter(None, runs), None)
            return self.proved[key]

    def _attempt(self, title: str, name: str, candidate: Callable[[], Proved | None]) -> Proved | None:
        try:
            return candidate()
        except torch.cuda.OutOfMemoryError:
            raise  # free memory must not decide the route, and ComfyUI knows what to do
        except Exception as error:  # compilers and drivers raise every kind
            if (name, type(error)) not in self._reported:  # a broken Triton would fail each kernel in the same way
                self._reported.add((name, type(error)))
                reason = " ".join(str(error).split())[:300]
                log.warning(
                    "Nibble: %s failed for %s on %s, so the next route runs: %s", name, title, self.device, reason
                )
            return None

    def prepare_portable(self, fmt: Format) -> None:
        """Has the portable route upload its constants now: it could not while a CUDA graph is being recorded."""
        if fmt not in self.proved:
            with self._lock, outside_capture(self.device):
                portable.decoded(samples.moved(samples.any_bytes(fmt, 1, fmt.block_weights), self.device)).cpu()
                self.proved[fmt] = None


def compilers_for(capability: tuple[int, int], amd: bool) -> dict[str, Compiler]:
    # Some packs put a stub named triton in sys.modules, on which find_spec raises.
    installed = "triton" in sys.modules or importlib.util.find_spec("triton") is not None
    usable = {"Triton": installed and capability >= (8, 0), "NVRTC": not amd}  # Triton has dropped older cards
    return {name: compiler for name, compiler in COMPILERS.items() if usable[name]}


def winning_matmuls(name: str, capability: tuple[int, int], amd: bool) -> tuple[str, ...]:
    """The INT8 matmuls that beat this card's 16-bit one, best first. docs/internals/gpu.md gives the reasons."""
    if amd:
        return ("kitchen",) if capability[0] == 12 else ()
    if capability == (7, 5):
        return ("torch",) if "RTX" in name or name.endswith("T4") else ()
    return {8: ("kitchen", "torch"), 9: ("kitchen",), 12: ("kitchen", "torch")}.get(capability[0], ())


GPUS: dict[torch.device, Gpu] = {}


def gpu_for(device: torch.device) -> Gpu:
    """`device` is a tensor's, so it has an index."""
    if device not in GPUS:
        card = torch.cuda.get_device_capability(device), bool(torch.version.hip)
        matmuls = winning_matmuls(torch.cuda.get_device_name(device), *card)
        GPUS.setdefault(device, Gpu(device, compilers_for(*card), matmuls))
    return GPUS[device]
