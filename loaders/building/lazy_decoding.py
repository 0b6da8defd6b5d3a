"""Packed tensors on their way through ComfyUI's loading code, which expects plain ones."""

from collections.abc import Mapping
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.utils._pytree import tree_map_only

from comfy_nibble.ops import ggml, weights

aten = torch.ops.aten


class Carrier(QuantizedTensor):
    """Acts as the decoded tensor. It says float32, which does not sway ComfyUI's choice of dtype."""

    dense: Tensor | None = None  # kept once it may have been written to

    @classmethod
    def of(cls, packed: Any) -> "Carrier":
        return cls(packed._qdata, packed._layout_cls, packed._params)

    def content(self) -> Any:
        return ggml.from_blocks(self._qdata, self._params.qtype, self.shape) if self.dense is None else self.dense

    def dequantize(self) -> Tensor:
        return weights.decoded(self.content(), self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0]
        if isinstance(first, Carrier) and first.dense is None:
            if func is aten.detach.default:  # nn.Parameter needs the same type back
                return cls.of(first)
            if func is aten.slice.Tensor and args[1:2] == (0,) and ggml.has_whole_rows(first):
                rows = func(first._qdata, *args[1:])
                if 0 < len(rows) < len(first) and rows.is_contiguous():  # some models split a fused weight
                    return cls.of(ggml.from_blocks(rows, first._params.qtype, (len(rows), *first.shape[1:])))
            if func.is_view or func._schema.is_mutable:
                first.dense = first.dequantize()
        args, kwargs = tree_map_only(Carrier, Carrier.dequantize, (args, kwargs or {}))
        return func(*args, **kwargs)


def carried(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Unscaled FP8 is carried too: ComfyUI would otherwise round the model's norms and biases to it."""

    def carry(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        marked = f"{name.rpartition('.')[0]}.comfy_quant" in tensors or f"{name}_scale" in tensors
        if tensor.dtype in weights.FP8.values() and tensor.ndim and tensor.numel() and not marked:
            tensor = weights.in_place(tensor, torch.float32)
        return Carrier.of(tensor) if ggml.is_ggml(tensor) else tensor

    return {name: carry(name, tensor) for name, tensor in tensors.items()}
