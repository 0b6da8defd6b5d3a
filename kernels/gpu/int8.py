"""The fast route: blocks become rotated INT8 in one kernel, and tensor cores multiply them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from comfy_nibble.kernels.formats import PLAIN, Packed
from comfy_nibble.kernels.gpu import samples
from comfy_nibble.kernels.gpu.device import Gpu, Proved
from comfy_nibble.kernels.gpu.programs import GROUP, Rescale, Rotate

TITLE = "the INT8 matmul"
TILE = 32  # cuBLASLt refuses some INT8 shapes that are no multiple of this
MIN_OUTPUTS, MIN_COLUMNS = 512, 1024  # below these, quantizing and rescaling cost more than the matmul saves
MAX_COLUMNS = 32768  # the longest row that fits a program's registers
KITCHEN_COLUMNS = 16384  # beyond this kitchen rotates with a matmul of its own
SLAB_BYTES = 192 << 20  # of temporaries for the rows that are multiplied at a time


def fits(rows: int, outputs: int, columns: int) -> bool:
    large = rows >= TILE and outputs >= MIN_OUTPUTS and MIN_COLUMNS <= columns <= MAX_COLUMNS
    return large and not outputs % TILE and not columns % GROUP


def _kitchen_linear() -> Proved | None:
    """Kitchen's compiled int8_linear, if ComfyUI has left it on. Its eager one is slower than the exact route."""
    from comfy_kitchen import registry

    backend = "hip" if torch.version.hip else "cuda"
    on = registry.is_available(backend) and registry.get_constraints(backend, "int8_linear")
    return registry.get_implementation("int8_linear", backend) if on else None


def installed_matmuls(gpu: Gpu) -> list[str]:
    return [name for name in gpu.matmuls if name != "kitchen" or _kitchen_linear()]


def _slabs(x: Tensor, out: Tensor, row_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Even parts of the rows. Each row has a scale of its own, so the parts do not change the result."""
    most_rows = max(SLAB_BYTES // (row_bytes * TILE), 1) * TILE  # still within the slab once padded to whole tiles
    count = -(-len(x) // most_rows)
    return zip(x.tensor_split(count), out.tensor_split(count), strict=True)


def _by_kitchen(int8_linear: Proved, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = x.shape
    outputs = len(weight)
    # Kitchen rounds the rotated values and their scale to x's dtype, where float16 overflows or underflows.
    safe = torch.bfloat16 if x.dtype == torch.float16 else x.dtype
    copy_bytes = 0 if safe == x.dtype else columns * safe.itemsize
    input_bytes = copy_bytes + columns + 4

    def product(part: Tensor) -> Tensor:
        y: Tensor = int8_linear(part.to(safe), weight, scales, bias, x.dtype, convrot=True, convrot_groupsize=GROUP)
        return y

    if rows * input_bytes <= SLAB_BYTES:  # kitchen makes its own result, so slabs cost a copy of it
        return product(x)
    out = x.new_empty((rows, outputs))
    # The int32 sums pass through memory only if kitchen lacks its fused kernel.
    for x_part, out_part in _slabs(x, out, input_bytes + outputs * (x.itemsize + 4)):
        out_part.copy_(product(x_part))
    return out


def _by_torch(
    rotate: Proved, rescale: Proved, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    rows, columns = x.shape
    outputs = len(weight)
    out = x.new_empty((rows, outputs))

    def multiply(x_part: Tensor, out_part: Tensor) -> None:
        quantized, row_scales = rotate(Packed(PLAIN[x.dtype], x_part.view(torch.uint8)), -len(x_part) % TILE)
        rescale(torch._int_mm(quantized, weight.t()), row_scales, scales, bias, out_part)

    for parts in _slabs(x, out, columns + 4 + 4 * outputs):
        multiply(*parts)
    return out


def _checked(gpu: Gpu, name: str, matmul: Proved, dtype: torch.dtype, columns: int, biased: bool) -> Proved:
    x = samples.normal(dtype, TILE + 1, columns)
    bias = samples.normal(dtype, TILE) * biased
    x[1] = 0
    weight = (samples.normal(torch.float32, TILE, columns) * 127).clamp(-127, 127).char()
    scales = samples.normal(torch.float32, TILE, 1).abs() / 1000
    expected = samples.rotated(x) @ (weight * scales.double()).T + bias
    with gpu.first_run(f"{TITLE} of {columns} columns in {dtype}", name):
        found = matmul(*(t.to(gpu.device) for t in (x, weight, scales)), bias.to(gpu.device) if biased else None)
        samples.require_close(found, expected, 0.05)
    return matmul


def matmul_for(gpu: Gpu, dtype: torch.dtype, columns: int, biased: bool) -> Proved | None:
    """(x, int8 weight, its scales, bias) -> the Linear's output, or None where INT8 is wrong or slow."""
    key = dtype, columns, biased
    if key in gpu.proved:
        return gpu.proved[key]

    def kitchen() -> Proved | None:
        linear = _kitchen_linear() if columns <= KITCHEN_COLUMNS else None
        return linear and _checked(gpu, "kitchen", partial(_by_kitchen, linear), *key)

    def own() -> Proved | None:
        rotate = gpu.kernel(Rotate, PLAIN[dtype], False, *Rotate.layout(columns))
        rescale = gpu.kernel(Rescale, dtype, biased)
        return rotate and rescale and _checked(gpu, "torch", partial(_by_torch, rotate, rescale), *key)

    candidates: dict[str, Callable[[], Proved | None]] = {"kitchen": kitchen, "torch": own}
    return gpu.prove(key, TITLE, {name: candidates[name] for name in gpu.matmuls})


def linear(gpu: Gpu, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    """None if this device has no such route."""
    columns = x.shape[-1]
    matmul = matmul_for(gpu, x.dtype, columns, bias is not None)
    rotate = matmul and gpu.kernel(Rotate, weight.format, weight.scale is not None, *Rotate.layout(columns))
    if not (matmul and rotate):
        return None
    out: Tensor = matmul(x.view(-1, columns), *rotate(weight), bias)
    return out.view(*x.shape[:-1], -1)


def scratch_bytes(outputs: int, columns: int) -> int:
    """The INT8 weight, its scales, kitchen's float32 bias, and one slab."""
    return outputs * (columns + 8) + SLAB_BYTES
