"""What ComfyUI's main.py and executor do for their process, repeated for a worker that runs neither.

Each function imports for itself: ComfyUI's modules read the flags as they are imported, and DynamicVRAM must start
before torch does.
"""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path

# ComfyUI's flags that choose dtypes, attention, kernels and memory handling.
_SHARED_FLAGS = re.compile(
    r"cpu|fast|deterministic|.*(attention|xformers|vram|async_offload|mmap|triton_backend).*|.*_unet|force_fp\d+"
    r"|supports_fp8_compute|force_non_blocking|gpu_only|disable_(pinned|smart)_memory|disable_nvml_pressure"
    r"|(disable_)?fast_disk|disable_cuda_graphs|disable_comfy_compiler"
)
_GIB = 2**30


def _shared(flags: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in flags.items() if _SHARED_FLAGS.fullmatch(name)}


def shared_flags() -> dict[str, object]:
    """This process's flags that a worker must have too, as JSON."""
    import comfy.cli_args

    features = [feature.value for feature in comfy.cli_args.args.fast]
    return _shared(vars(comfy.cli_args.args)) | {"fast": features}


def uses_dynamic_vram() -> bool:
    import comfy.memory_management

    return bool(comfy.memory_management.aimdo_enabled)


def comfyui_folder() -> Path:
    import comfy.cli_args

    return Path(inspect.getfile(comfy.cli_args)).parents[1]


def start(flags: Mapping[str, object], device: str, dynamic_vram: bool, neighbours: int) -> None:
    """What main.py does before it loads a model, for one device. `neighbours` counts this machine's ranks."""
    _take_flags(flags, device)
    if dynamic_vram:
        _load_dynamic_vram()
    import torch

    if device != "cpu":
        torch.cuda.set_device(device)
    import comfy.model_management

    comfy.model_management.MAX_PINNED_MEMORY //= neighbours
    if dynamic_vram:
        _enable_dynamic_vram()


def _take_flags(flags: Mapping[str, object], device: str) -> None:
    import comfy.cli_args

    vars(comfy.cli_args.args).update(_shared(flags))
    comfy.cli_args.args.fast = set(map(comfy.cli_args.PerformanceFeature, comfy.cli_args.args.fast))
    comfy.cli_args.args.cpu = device == "cpu"


def _load_dynamic_vram() -> None:
    import comfy.cli_args
    import comfy_aimdo.control

    reserved = comfy.cli_args.args.reserve_vram
    options = {
        "simple_vram_headroom": None if reserved is None else int(reserved * _GIB),
        "nvml_pressure": not comfy.cli_args.args.disable_nvml_pressure,
    }
    taken = inspect.signature(comfy_aimdo.control.init).parameters  # main.py, too, accepts releases that lack some
    comfy_aimdo.control.init(**{name: value for name, value in options.items() if name in taken})


def _enable_dynamic_vram() -> None:
    import comfy.cli_args
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_patcher
    import comfy_aimdo.control

    index = comfy.model_management.get_torch_device().index
    headroom = int(comfy.cli_args.args.vram_headroom * _GIB)
    if comfy_aimdo.control.init_devices([(index, headroom)]):
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def free_streaming_buffers() -> None:
    """What the executor does after each node."""
    import comfy.model_management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar

    if uses_dynamic_vram():
        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
