"""A simulated GPU and comfy-aimdo, under which ComfyUI's own lowvram and DynamicVRAM code runs on a CPU.

The device is `cpu:0`: torch accepts it, copies to it and tells it from `cpu`. Its tensors still say `cpu`, so a tensor
on the wrong device goes unseen. What is seen: values, bytes moved, pins, eviction, reuse of buffers, and, on a clock
for each stream, which transfers overlap which layers.
"""

import contextlib
import ctypes
import mmap
import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import comfy.memory_management
import comfy.model_management as host
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import numpy as np
import torch

CPU, GPU = torch.device("cpu"), torch.device("cpu", 0)
PAGE = 16 << 10  # aimdo's page is 32 MiB; a small one lets a small model be partly resident
UNLIMITED = 1 << 40


class Stream(contextlib.nullcontext):
    def __init__(self):
        super().__init__()
        self.time = 0.0  # when the work queued so far ends

    def wait_stream(self, other):
        self.time = max(self.time, other.time)

    def synchronize(self): ...


@dataclass
class Device:
    budget: int  # bytes for weights, patches and scratch
    bandwidth: float = 1.0  # bytes a second
    moved: int = 0  # to the device, by `.to()`
    streamed: int = 0  # to the device, by ComfyUI's casts
    read: int = 0  # from files, not through a mapping
    pins: int = 0  # faults that have not been unpinned
    faults: int = 0
    link_time: float = 0.0
    compute: Stream = field(default_factory=Stream)

    def transfer(self, size, stream):
        stream = stream or self.compute
        self.streamed += size
        stream.time = self.link_time = max(stream.time, self.link_time) + size / self.bandwidth


def _address(buffer):
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _tensor(address, size, device=None):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


class Buffer:
    """aimdo's VRAMBuffer and HostBuffer: an address range that is reserved once."""

    def __init__(self, size=0, *_, **__):
        self.memory, self.used = mmap.mmap(-1, 1 << 29), 0

    def get_raw_address(self):
        return _address(self.memory)


class CastBuffer(Buffer):
    def get(self, size, offset=0):
        self.used = max(self.used, offset + size)
        return self, self.get_raw_address() + offset, size

    def size(self):
        return self.used


class ModelMapping:
    def __init__(self, path):
        self.file = open(path, "rb")
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)  # as in aimdo, a write is a segfault

    def get(self):
        return _address(self.memory)

    def get_file_handle(self):
        return self.file.fileno()

    def bounce(self): ...

    def __del__(self):
        self.file.close()


def _aimdo(gpu):
    def read(file, start, size, *targets):
        os.lseek(file, start, os.SEEK_SET)
        data = os.read(file, size)
        assert len(data) == size
        gpu.read += size
        for address in filter(None, targets):
            ctypes.memmove(address, data, size)

    class HostBuffer(Buffer):
        size = 0

        def extend(self, size, **_):
            self.size += size

        def truncate(self, size, **_):
            self.size = size

        def read_file_slice(self, file, start, size, offset, device_ptr, **_):
            read(file, start, size, self.get_raw_address() + offset, device_ptr)

    class Vbar:
        """Pages fault in while the budget lasts. Eviction poisons a page and changes its signature."""

        def __init__(self, size, device, **_):
            self.memory, self.offset, self.pages = mmap.mmap(-1, int(size) + PAGE), 0, {}
            self.base_addr = _address(self.memory)

        def alloc(self, size):
            self.offset = -(-self.offset // 512) * 512 + size
            return self, self.base_addr + self.offset - size, size

        def fault(self, address, size):
            start = address - self.base_addr
            span = range(start // PAGE, (start + size - 1) // PAGE + 1)
            if span.stop * PAGE > gpu.budget:
                return None
            gpu.pins, gpu.faults = gpu.pins + 1, gpu.faults + 1
            return np.array([self.pages.setdefault(page, gpu.faults) for page in span]).tobytes()

        def unpin(self, address, size):
            gpu.pins -= 1

        def free_memory(self, size):
            victims = sorted(self.pages, reverse=True)[: -int(-size // PAGE)]
            for page in victims:
                del self.pages[page]
                ctypes.memset(self.base_addr + page * PAGE, 0xFF, PAGE)
            return len(victims) * PAGE

        def loaded_size(self):
            return len(self.pages) * PAGE

        def prioritize(self, *_): ...

    read_slice, gather = comfy.memory_management.read_tensor_file_slice_into, host.cast_to_gathered

    def as_vram(tensor):  # ComfyUI reads a file straight only into a tensor that is not on the CPU
        if type(tensor) is not torch.Tensor or hasattr(tensor.untyped_storage(), "_comfy_hostbuf"):
            return tensor
        methods = {name: getattr(tensor, name) for name in ("numel", "element_size", "data_ptr")}
        return SimpleNamespace(device=torch.device("cuda", 0), **methods)

    def read_to_gpu(tensor, destination, stream=None, destination2=None):
        return read_slice(tensor, as_vram(destination), stream, as_vram(destination2))

    def counted(tensors, r, non_blocking=False, stream=None, r2=None):
        if r2 is not None or not hasattr(r.untyped_storage(), "_comfy_hostbuf"):
            gpu.transfer(comfy.memory_management.vram_aligned_size(tensors), stream)
        return gather(tensors, r, non_blocking, stream, r2)

    return {
        "comfy.model_patcher.CoreModelPatcher": comfy.model_patcher.ModelPatcherDynamic,
        "comfy.memory_management.aimdo_enabled": True,
        "comfy.memory_management.read_tensor_file_slice_into": read_to_gpu,
        "comfy.model_management.cast_to_gathered": counted,
        "comfy.model_management.device_supports_non_blocking": lambda device: device == GPU,
        "comfy_aimdo.model_vbar.ModelVBAR": Vbar,
        "comfy_aimdo.model_mmap.ModelMMAP": ModelMapping,
        "comfy_aimdo.vram_buffer.VRAMBuffer": CastBuffer,
        "comfy_aimdo.host_buffer.HostBuffer": HostBuffer,
        "comfy_aimdo.host_buffer.read_file_to_device": lambda file, at, size, _, to, *a, **k: read(file, at, size, to),
        "comfy_aimdo.torch.get_tensor_from_raw_ptr": _tensor,
    }


def after_node():
    """What ComfyUI's executor does when a node has run or failed."""
    host.reset_cast_buffers()
    comfy.model_prefetch.cleanup_prefetch_queues()


@contextlib.contextmanager
def device(dynamic, budget=UNLIMITED):
    """Load and run models inside. A layer with a `seconds` attribute keeps the compute stream busy for so long."""
    gpu = Device(budget)
    cast, load, to = comfy.ops.cast_bias_weight, host.LoadedModel.model_load, torch.Tensor.to

    def cast_on_gpu(module, input=None, dtype=None, device=None, *args, **kwargs):
        resident = getattr(module, "comfy_patched_weights", False) or hasattr(module, "_pin_state")
        result = cast(module, input, dtype, CPU if resident and not hasattr(module, "_v") else GPU, *args, **kwargs)
        if not resident:
            gpu.transfer(host.module_size(module), None)
        gpu.compute.time += getattr(module, "seconds", 0)
        return result

    def counted_to(tensor, *args, **kwargs):
        if any(isinstance(a, torch.device) and a == GPU for a in (*args, *kwargs.values())):
            gpu.moved += tensor.nbytes
        return to(tensor, *args, **kwargs)

    def load_within_budget(self, lowvram_model_memory=0, **kwargs):
        return load(self, gpu.budget - self.model_loaded_memory() or 0.1, **kwargs)

    cudart = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
    replaced = {
        "torch.cuda.cudart": lambda: cudart,
        "torch.Tensor.to": counted_to,
        "comfy.ops.cast_bias_weight": cast_on_gpu,
        "comfy.model_management.get_torch_device": lambda: GPU,
        "comfy.model_management.text_encoder_device": lambda: GPU,
        "comfy.model_management.is_device_cpu": lambda device: device == CPU,
        "comfy.model_management.current_stream": lambda device: gpu.compute,
        "comfy.model_management.LoadedModel.model_load": load_within_budget,
        "comfy.model_management.MAX_PINNED_MEMORY": 1 << 30,
        "comfy.model_management.NUM_STREAMS": 2,
        "comfy.model_management.STREAMS": {GPU: [Stream(), Stream()]},
    }
    with contextlib.ExitStack() as stack:
        host.unload_all_models()
        for target, value in (replaced | (_aimdo(gpu) if dynamic else {})).items():
            stack.enter_context(mock.patch(target, value))
        stack.callback(host.unload_all_models)
        stack.callback(after_node)
        yield gpu


# ComfyUI's memory modes. Each takes the size of the model that will be loaded.
MODES = {
    "cpu": lambda size: contextlib.nullcontext(),
    "resident": lambda size: device(False),
    "lowvram": lambda size: device(False, size * 3 // 4),
    "novram": lambda size: device(False, 0),
    "dynamic": lambda size: device(True),
    "streamed": lambda size: device(True, size // 4),
}
