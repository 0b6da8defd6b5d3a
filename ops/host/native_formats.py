"""The quantized formats that the installed ComfyUI can run. Each release may add some."""

import comfy.quant_ops


def registered_formats() -> dict[str, str]:
    """ComfyUI's name for each format -> the name of its layout in comfy-kitchen."""
    return {name: algorithm["comfy_tensor_layout"] for name, algorithm in comfy.quant_ops.QUANT_ALGOS.items()}
