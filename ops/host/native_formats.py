"""The quantized formats that the installed ComfyUI can run. Each release may add some."""

from collections.abc import Mapping

import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor


def registered_formats() -> dict[str, str]:
    """ComfyUI's name for each format -> the name of its layout in comfy-kitchen."""
    return {name: algorithm["comfy_tensor_layout"] for name, algorithm in comfy.quant_ops.QUANT_ALGOS.items()}


def weight_loaded_from(tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Tensor:
    """The float32 weight that ComfyUI's own Linear makes of a layer's stored tensors."""
    rows, columns = shape
    operations = comfy.ops.mixed_precision_ops(quant_config={}, compute_dtype=torch.float32)
    layer = operations.Linear(columns, rows, bias=False, device="cpu")
    layer.load_state_dict(dict(tensors), strict=False)
    weight: Tensor = layer.weight.dequantize()
    return weight
