"""What a worker must share with ComfyUI's process: versions and flags. Imports no torch until it is asked."""

import hashlib
import inspect
import re
from pathlib import Path
from typing import Any

# ComfyUI's flags that choose dtypes, attention, kernels and memory handling.
_SHARED = re.compile(
    r"cpu|fast|deterministic|.*(attention|xformers|vram|async_offload|mmap|triton_backend).*|.*_unet|force_fp\d+"
    r"|supports_fp8_compute|force_non_blocking|gpu_only|disable_(pinned|smart)_memory|disable_nvml_pressure|fast_disk"
)


def flags() -> dict[str, Any]:
    from comfy.cli_args import args

    shared = {name: value for name, value in vars(args).items() if _SHARED.fullmatch(name)}
    return shared | {"fast": [feature.value for feature in args.fast]}


def versions() -> dict[str, str]:
    import comfyui_version
    import torch

    code = "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py")))
    ours = hashlib.sha256(code.encode()).hexdigest()[:8]
    return {"torch": torch.__version__, "ComfyUI": comfyui_version.__version__, "ComfyUI-Nibble": ours}


def start_host(shared: dict[str, Any], device: str, dynamic: bool, neighbours: int) -> None:
    """What ComfyUI's main.py does before it loads a model, for one device."""
    from comfy.cli_args import PerformanceFeature, args

    vars(args).update({name: value for name, value in shared.items() if _SHARED.fullmatch(name)})
    args.fast = set(map(PerformanceFeature, args.fast))
    args.cpu = device == "cpu"
    if dynamic:
        import comfy_aimdo.control as aimdo  # it must start before torch is imported

        headroom = None if args.reserve_vram is None else int(args.reserve_vram * 2**30)
        options = {"simple_vram_headroom": headroom, "nvml_pressure": not args.disable_nvml_pressure}
        aimdo.init(**{name: options[name] for name in options.keys() & inspect.signature(aimdo.init).parameters})
    import torch

    if not args.cpu:
        torch.cuda.set_device(device)
    import comfy.memory_management
    import comfy.model_management as host
    import comfy.model_patcher

    host.MAX_PINNED_MEMORY //= neighbours
    if dynamic and aimdo.init_devices([(host.get_torch_device().index, int(args.vram_headroom * 2**30))]):
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True
