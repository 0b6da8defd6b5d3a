"""Which route a model's layers will take on a device, and what `compute=fast` would change. It runs no kernel."""

import comfy.model_management
import torch

from comfy_nibble import safety
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.nodes.panel.contents import Contents, Matrix
from comfy_nibble.ops import compute as compute_option
from comfy_nibble.quantize.presets import FLOATS, LOW_RANK
from comfy_nibble.quantize.tensor_types import is_blocks
from comfy_nibble.safety import Feature

_TOKENS = 1024  # of a small picture
_ROUTES = {
    "fast": "Route: 8-bit, the quick one",
    "mixed": "Route: 8-bit in part, as far as quality allows",
    "exact": "Route: no 8-bit layers, to keep the quality",
}
# docs/reference/nodes.md has the sources of these figures.
_COSTS = {"Q8_0": "about twice its tiny error", "Q6_K": "up to 20% more error"}


def advice(held: Contents, compute: str, device: torch.device, is_denoiser: bool) -> list[str]:
    if not held.matrices:
        return []
    if held.main_type in LOW_RANK:
        return [_low_rank_route(held.main_type, compute, device)]
    blocks = {matrix: count for matrix, count in held.matrices.items() if is_blocks(matrix.type)}
    if not blocks:
        return ["Route: exact, as nothing is quantized" if held.main_type in FLOATS else "Route: ComfyUI's own"]
    if obstacle := _obstacle(list(blocks), device):
        return [f"Route: exact, {obstacle}"]

    weights = [(FORMATS[matrix.type], count) for matrix, count in blocks.items()]
    route = compute_option.expected_route(compute, weights, held.error_share)
    lines = ["Route: exact" if compute == "exact" else _ROUTES[route]]
    if is_denoiser and route != "fast" and held.main_type in _COSTS:
        cost = _COSTS[held.main_type] if held.error_share == 1 else "some of what calibrating gained"
        lines.append(f"compute=fast: {_gain(device, compute, route)}, for {cost}")
    return lines


def _obstacle(matrices: list[Matrix], device: torch.device) -> str | None:
    """Why none of these layers can multiply in 8 bits there, if so."""
    if safety.is_on():
        return "in safe mode"
    if safety.is_off(Feature.KERNELS) or safety.is_off(Feature.EIGHT_BIT):
        return "as 8 bits are switched off"
    if device.type != "cuda":
        has_fast = routes.backend(device).has_fast(device, comfy.model_management.unet_dtype(device))
        name = "CPU" if comfy.model_management.is_device_cpu(device) else "GPU"
        return None if has_fast else f"as this {name} gains nothing from 8 bits"

    from comfy_nibble.kernels.gpu import int8
    from comfy_nibble.kernels.gpu.device import gpu_for

    gpu = gpu_for(device)
    if not set(int8.installed_matmuls(gpu)) - gpu.failures.keys():
        return "as 8 bits do not work on this GPU" if gpu.matmuls else "as this GPU gains nothing from 8 bits"
    if not any(int8.fits(_TOKENS, matrix.outputs, matrix.columns) for matrix in matrices):
        return "as its layers do not suit 8 bits"
    return None


def _gain(device: torch.device, compute: str, route: str) -> str:
    if device.type == "cuda":
        from comfy_nibble.kernels.gpu.device import gpu_for

        # On other cards INT8's peak is only twice that of 16 bits, or nothing was calculated.
        return "up to 2× the speed (estimated)" if "GeForce" in gpu_for(device).identity else "may be quicker"
    is_plain_float32 = compute == "exact" and comfy.model_management.unet_dtype(device) is torch.float32
    if is_plain_float32:
        return "over 2× the speed"
    return "up to 1.8× the speed" if route == "mixed" else "1.5 to 1.8× the speed"


def _low_rank_route(kind: str, compute: str, device: torch.device) -> str:
    from comfy_nibble.kernels.four_bits import on_gpu

    if compute == "exact":
        return "Route: exact, without the speed of 4 bits"
    if any(map(safety.is_off, (Feature.KERNELS, Feature.EIGHT_BIT, Feature.FOUR_BIT))):
        return "Route: wider than 4 bits, which are switched off"
    if on_gpu.installed(kind, device) is None:
        return f"Route: wider than 4 bits, which need {on_gpu.cards_for(kind)} and CUDA 13"
    return "Route: 4-bit, the quickest"
