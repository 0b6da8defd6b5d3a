"""The fast route: blocks become rotated INT8 in one kernel, and tensor cores multiply them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfy_nibble.kernels.formats import PLAIN, Packed
from comfy_nibble.kernels.gpu import samples
from comfy_nibble.kernels.gpu.device import Gpu, Proved
from comfy_nibble.kernels.gpu.programs import GROUP, Rescale, Rotate

TILE = 32  # cuBLASLt refuses some INT8 shapes that are no multiple of this
MIN_OUTPUTS, MIN_COLUMNS = 512, 1024  # below these, quantizing and rescaling cost more than the matmul saves
MAX_COLUMNS = 32768  # the longest row that fits a program's registers
KITCHEN_COLUMNS = 16384  # beyond this kitchen rotates with a matmul of its own
SUMS_BYTES = 128 << 20  # of int32 at a time


def fits(rows: int, outputs: int, columns: int) -> bool:
    large = rows >= TILE and outputs >= MIN_OUTPUTS and MIN_COLUMNS <= columns <= MAX_COLUMNS
    return large and not outputs % TILE and not columns % GROUP


def _kitchen_linear() -> Proved | None:
    """Kitchen's compiled int8_linear, if ComfyUI has left it on. Its eager one is slower than the exact route."""
    from comfy_kitchen import registry

    backend = "hip" if torch.version.hip else "cuda"
    on = registry.is_available(backend) and registry.get_constraints(backend, "int8_linear")
    return registry.get_implementation("int8_linear", backend) if on else None


def _by_kitchen(int8_linear: Proved, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    # Kitchen rounds the rotated values and their scale to x's dtype, where float16 overflows or underflows.
    safe = x.bfloat16() if x.dtype == torch.float16 else x
    out: Tensor = int8_linear(safe, weight, scales, bias, x.dtype, convrot=True, convrot_groupsize=GROUP)
    return out


def _by_torch(
    rotate: Proved, rescale: Proved, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    rows = x.shape[0]
    outputs = weight.shape[0]
    quantized, row_scales = rotate(Packed(PLAIN[x.dtype], x.view(torch.uint8)), -rows % TILE)
    out = x.new_empty((rows, outputs))
    parts = -(-rows * outputs * 4 // SUMS_BYTES)
    step = -(-rows // (parts * TILE)) * TILE
    for start in range(0, rows, step):
        part = slice(start, start + step)
        rescale(torch._int_mm(quantized[part], weight.t()), row_scales[part], scales, bias, out[part])
    return out


def _checked(gpu: Gpu, matmul: Proved, dtype: torch.dtype, columns: int, biased: bool) -> Proved:
    x = samples.normal(dtype, TILE + 1, columns)
    bias = samples.normal(dtype, TILE) * biased
    x[1] = 0
    weight = (samples.normal(torch.float32, TILE, columns) * 127).clamp(-127, 127).char()
    scales = samples.normal(torch.float32, TILE, 1).abs() / 1000
    found = matmul(*(t.to(gpu.device) for t in (x, weight, scales)), bias.to(gpu.device) if biased else None)
    samples.require_close(found, samples.rotated(x) @ (weight * scales.double()).T + bias, 0.05)
    return matmul


def matmul_for(gpu: Gpu, dtype: torch.dtype, columns: int, biased: bool) -> Proved | None:
    """(x, int8 weight, its scales, bias) -> the Linear's output, or None where INT8 is wrong or slow."""
    key = dtype, columns, biased
    if key in gpu.proved:
        return gpu.proved[key]

    def kitchen() -> Proved | None:
        linear = _kitchen_linear() if columns <= KITCHEN_COLUMNS else None
        return linear and _checked(gpu, partial(_by_kitchen, linear), *key)

    def own() -> Proved | None:
        rotate = gpu.kernel(Rotate, PLAIN[dtype], False, *Rotate.layout(columns))
        rescale = gpu.kernel(Rescale, dtype, biased)
        return rotate and rescale and _checked(gpu, partial(_by_torch, rotate, rescale), *key)

    candidates: dict[str, Callable[[], Proved | None]] = {"kitchen": kitchen, "torch": own}
    return gpu.prove(key, "the INT8 matmul", {name: candidates[name] for name in gpu.matmuls})


def linear(gpu: Gpu, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    """None if this device has no such route."""
    columns = x.shape[-1]
    matmul = matmul_for(gpu, x.dtype, columns, bias is not None)
    rotate = matmul and gpu.kernel(Rotate, weight.format, weight.scale is not None, *Rotate.layout(columns))
    if not (matmul and rotate):
        return None
    out: Tensor = matmul(x.view(-1, columns), *rotate(weight), bias)
    return out.view(*x.shape[:-1], -1)


def scratch_bytes(rows: int, outputs: int, columns: int, dtype: torch.dtype) -> int:
    rows += TILE
    inputs = rows * columns * (3 if dtype == torch.float16 else 1)
    return (
        outputs * columns + inputs + min(rows * outputs * 4, SUMS_BYTES + TILE * outputs * 4) + 4 * rows + 8 * outputs
    )
