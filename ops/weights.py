"""The weights that a layer can hold, as the kernels see them: GGML blocks, plain numbers in place, or scaled FP8."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FLOATS, FORMATS, Packed
from comfy_nibble.ops import arranged, ggml
from comfy_nibble.ops.mapped.watching import WatchedFile

FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
NUMBERS = FLOATS | FP8
TYPE_OF = {dtype: name for name, dtype in NUMBERS.items()}


def parameter(tensor: Tensor) -> Any:
    return torch.nn.Parameter(tensor, requires_grad=False)


def marker_tensor(fields: dict[str, Any]) -> Tensor:
    """A layer's `comfy_quant`, which tells ComfyUI its format."""
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def in_place(numbers: Tensor, dtype: torch.dtype) -> Any:
    """A plain tensor's own bytes, standing for a tensor of `dtype`."""
    data = numbers.contiguous().flatten().view(torch.uint8)  # flat, since an axis of size 1 may have any stride
    return ggml.from_blocks(data, TYPE_OF[numbers.dtype], numbers.shape, dtype)


def numbers(weight: Any) -> Tensor | None:
    """The inverse of `in_place`; None for any other weight."""
    dtype = NUMBERS.get(weight._params.qtype) if ggml.is_ggml(weight) else None
    return None if dtype is None else ggml.blocks(weight).view(dtype).view(weight.shape)


def matrix(weight: Any) -> Packed | None:
    """The weight's rows, if our kernels can read them one by one."""
    if not isinstance(weight, QuantizedTensor):
        return None
    if weight._layout_cls == ggml.LAYOUT:
        return ggml.packed(weight) if ggml.has_whole_rows(weight) else None
    if weight._layout_cls.startswith("TensorCoreFP8") and weight._params.scale.numel() == 1:
        codes = weight._qdata
        return Packed(FORMATS[TYPE_OF[codes.dtype]], codes.view(torch.uint8), weight._params.scale.float().reshape(()))
    return None


def decoded(weight: Any, dtype: torch.dtype) -> Tensor:
    """The weight's values; in new memory, if it is quantized."""
    dense: Tensor = weight
    rows = ggml.packed(weight) if ggml.is_ggml(weight) else matrix(weight) if weight.ndim == 2 else None
    if rows is not None:
        return routes.decode(rows, dtype).view(weight.shape)
    if isinstance(weight, QuantizedTensor):
        dense = weight.dequantize()
    return dense.to(dtype)


def multiply(x: Tensor, weight: Any, bias: Tensor | None, fast: bool) -> Tensor:
    """x [..., K] @ weight.T + bias, in x's dtype."""
    if arranged.is_arranged(weight):
        y = arranged.multiply(x, weight, lambda x, source: multiply(x, source, None, fast))
        return y if bias is None else y + bias
    rows = matrix(weight)
    if rows is None:
        return torch.nn.functional.linear(x, decoded(weight, x.dtype).to(x.device), bias)
    if torch.compiler.is_compiling():  # a graph cannot use ComfyUI's streams, so it brings an offloaded weight itself
        rows = Packed(rows.format, rows.blocks.to(x.device), rows.scale)
    dtype = FLOATS.get(rows.format.name)
    if dtype is None or (x.is_cpu and not dtype == x.dtype == torch.float32):
        return routes.linear(x, rows, bias, fast)
    return torch.nn.functional.linear(x, rows.blocks.view(dtype).to(x.dtype), bias)


def moved(weight: Any, device: torch.device, copy: bool = False) -> Any:
    """A quantized weight's `.to(device)`, which for any layout copies only if it must or is asked to."""
    params, codes = weight._params.to_device(device), weight._qdata
    data = codes.view(torch.uint8) if codes.dtype in FP8.values() else codes  # MPS can view FP8, but not copy it
    return weight._copy_with(data.to(device, copy=copy).view(codes.dtype), params.clone() if copy else params)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors of a patch, or of any nest of patches."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif hasattr(value, "loaded_keys"):  # one of ComfyUI's weight adapters
        yield from tensors_in(value.weights)


def file_of(tensor: Any) -> WatchedFile | None:
    """The mapped file that holds the tensor's bytes, or None."""
    data = tensor._qdata if isinstance(tensor, QuantizedTensor) else tensor
    return getattr(data.untyped_storage(), "_nibble_part", None)


def files_of(tensors: Iterable[Tensor]) -> set[WatchedFile]:
    return {file for file in map(file_of, tensors) if file is not None}


def require_unchanged(tensors: Iterable[Tensor]) -> None:
    for file in files_of(tensors):
        file.require_unchanged()


def keep(tensors: Iterable[Tensor]) -> None:
    """These are about to be read: see `WatchedFile.keep`."""
    for file in files_of(tensors):
        file.keep()
