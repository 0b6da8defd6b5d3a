"""The hooks of ComfyUI that we cannot do without. Imports nothing of ComfyUI's until it is asked."""

import pkgutil

from comfy_nibble.errors import NibbleError

OLDEST = "0.30.0"
HOOKS = (
    "comfy_api.latest:ComfyExtension",
    "comfy_kitchen.tensor:QuantizedTensor",
    "comfy_aimdo.model_mmap:ModelMMAP",
    "comfy.lora:calculate_shape",
    "comfy.memory_management:TensorFileSlice",
    "comfy.model_management:STREAM_AIMDO_CAST_BUFFERS",
    "comfy.model_management:unload_model_and_clones",
    "comfy.model_patcher:ModelPatcher._load_list",
    "comfy.model_patcher:ModelPatcher.get_clone_model_override",
    "comfy.model_patcher:ModelPatcher.model_state_dict_for_saving",
    "comfy.model_patcher:ModelPatcher.patch_hook_weight_to_device",
    "comfy.model_patcher:ModelPatcher.patch_weight_to_device",
    "comfy.model_prefetch:prefetch_queue_pop",
    "comfy.ops:_quantized_apply",
    "comfy.ops:mixed_precision_ops",
    "comfy.ops:uncast_bias_weight",
    "comfy.weight_adapter:LoKrAdapter",
)


def require_host() -> None:
    for hook in HOOKS:
        try:
            pkgutil.resolve_name(hook)
        except (ImportError, AttributeError) as error:
            raise NibbleError(
                f"ComfyUI-Nibble needs ComfyUI {OLDEST} or later, and this one has no {hook.replace(':', '.')}. "
                "Update ComfyUI and its requirements; if they are up to date, update ComfyUI-Nibble."
            ) from error
