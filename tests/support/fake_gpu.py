"""A simulated GPU, under which ComfyUI's own lowvram and DynamicVRAM code, and the real comfy-aimdo, run on a CPU.

The device is `cpu:0`: torch accepts it, copies to it and tells it from `cpu`. Its tensors still say `cpu`, so a tensor
on the wrong device goes unseen. What is seen: values, bytes moved, pins, eviction, reuse of buffers, and, on a clock
for each stream, which transfers overlap which layers. `watched_gpu` adds races and failures.
"""

import contextlib
import ctypes
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import comfy.memory_management
import comfy.model_management as host
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy_aimdo.host_buffer
import torch

from comfy_nibble.tests.support import fake_driver, races

CPU, GPU = torch.device("cpu"), torch.device("cpu", 0)
UNLIMITED = 1 << 40


@dataclass
class Device:
    budget: int  # bytes for weights, patches and scratch
    driver: fake_driver.Driver | None  # under DynamicVRAM
    bandwidth: float = 1.0  # bytes a second
    moved: int = 0  # to the device, by `.to()`
    streamed: int = 0  # to the device, by ComfyUI's casts
    read: int = 0  # from files, not through a mapping
    link_time: float = 0.0
    order: races.Order = field(default_factory=races.Order)

    @property
    def compute(self):
        return self.order.compute

    @property
    def pins(self):
        """Pages that aimdo may not evict."""
        return self.driver.locked_pages() if self.driver else 0

    def transfer(self, size, stream):
        stream = stream or self.compute
        self.streamed += size
        stream.time = self.link_time = max(stream.time, self.link_time) + size / self.bandwidth


def _tensor(address, size, device=None):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def _dynamic_vram(gpu):
    """What to replace to turn it on."""
    read_slice, gather = comfy.memory_management.read_tensor_file_slice_into, host.cast_to_gathered
    read_to_device = comfy_aimdo.host_buffer.read_file_to_device

    class HostBuffer(comfy_aimdo.host_buffer.HostBuffer):
        def __init__(self, size, prewarm=0, *args, **kwargs):
            super().__init__(size, prewarm // fake_driver.MAGNIFIED, *args, **kwargs)

        def read_file_slice(self, file, start, size, **kwargs):
            gpu.read += size
            super().read_file_slice(file, start, size, **kwargs)

    def counted_read(file, start, size, *args, **kwargs):
        gpu.read += size
        read_to_device(file, start, size, *args, **kwargs)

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
        "comfy_aimdo.model_vbar.ModelVBAR": gpu.driver.ModelVBAR,
        "comfy_aimdo.model_vbar.vbars_analyze": lambda device=None: gpu.driver.used_bytes,
        "comfy_aimdo.vram_buffer.VRAMBuffer": gpu.driver.VRAMBuffer,
        "comfy_aimdo.host_buffer.HostBuffer": HostBuffer,
        "comfy_aimdo.host_buffer.read_file_to_device": counted_read,
        "comfy_aimdo.torch.get_tensor_from_raw_ptr": _tensor,
    }


def after_node():
    """What ComfyUI's executor does when a node has run or failed."""
    host.reset_cast_buffers()
    comfy.model_prefetch.cleanup_prefetch_queues()


@contextlib.contextmanager
def device(dynamic, budget=UNLIMITED):
    """Load and run models inside. A layer with a `seconds` attribute keeps the compute stream busy for so long."""
    gpu = Device(budget, fake_driver.started() if dynamic else None)
    if dynamic:
        gpu.driver.set_budget(budget)
        gpu.driver.set_limit(UNLIMITED)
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

    cudart = SimpleNamespace(
        cudaHostRegister=lambda start, size, _: gpu.order.register(start, size) or 0,
        cudaHostUnregister=lambda start: gpu.order.unregister(start) or 0,
    )
    replaced = {
        "torch.cuda.cudart": lambda: cudart,
        "torch.Tensor.to": counted_to,
        "comfy.ops.cast_bias_weight": cast_on_gpu,
        "comfy.model_management.get_torch_device": lambda: GPU,
        "comfy.model_management.text_encoder_device": lambda: GPU,
        "comfy.model_management.is_device_cpu": lambda device: device == CPU,
        "comfy.model_management.current_stream": lambda device: gpu.order.current,
        "comfy.model_management.synchronize": gpu.order.synchronize,
        "comfy.model_management.LoadedModel.model_load": load_within_budget,
        "comfy.model_management.MAX_PINNED_MEMORY": 1 << 30,
        "comfy.model_management.NUM_STREAMS": 2,
        "comfy.model_management.STREAMS": {GPU: gpu.order.offloading},
    }
    with contextlib.ExitStack() as stack:
        host.unload_all_models()
        for target, value in (replaced | (_dynamic_vram(gpu) if dynamic else {})).items():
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
