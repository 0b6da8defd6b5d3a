"""The comfy-kitchen layout for GGML blocks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS, Format, Packed

LAYOUT = "NibbleGGML"
SEALED = "is a model's stored weight, whose patches run beside it"


@dataclasses.dataclass(frozen=True)
class BlockParams(kitchen.BaseLayoutParams):
    qtype: str
    transposed: bool = False
    detached_view: bool = False  # stands for a view that could not share the blocks, so a write would be lost
    sealed: bool = False  # see ops/sealing.py

    def _tensor_fields(self) -> list[str]:
        return []  # the scales are inside the blocks


class Layout(kitchen.QuantizedLayout):
    Params = BlockParams

    @classmethod
    def quantize(
        cls, tensor: Tensor, qtype: str, importance: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, BlockParams]:
        from comfy_nibble.kernels.encode import encode

        fmt, shape = FORMATS[qtype], tuple(tensor.shape)
        qdata = encode(reduced(tensor).detach().reshape(storage_shape(fmt, shape)), fmt, reduced(importance))
        return qdata, BlockParams(None, tensor.dtype, shape, qtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: Any) -> dict[str, Any]:
        if qtensor._params.sealed:
            raise RuntimeError(f"This tensor {SEALED}, so it cannot be quantized again.")
        return {"qtype": qtensor._params.qtype}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: BlockParams) -> Tensor:
        shape = params.orig_shape[::-1] if params.transposed else params.orig_shape
        return routes.decode(Packed(FORMATS[params.qtype], qdata), params.orig_dtype).view(shape)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: BlockParams) -> dict[str, Tensor]:
        return {"": qdata}  # the keys are suffixes of "<layer>.weight"


kitchen.register_layout_class(LAYOUT, Layout)


def reduced(tensor: Any) -> Any:
    """A DTensor's whole value. Quantizing is not linear, so the terms of a `Partial` one must be added first."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def is_ggml(weight: Any) -> bool:
    return isinstance(weight, kitchen.QuantizedTensor) and weight._layout_cls == LAYOUT


def packed(weight: Any) -> Packed:
    """The stored matrix. Its rows are the weight's own only if `has_whole_rows`."""
    return Packed(FORMATS[weight._params.qtype], weight._qdata)


def has_whole_rows(weight: Any) -> bool:
    """Whether row i of the storage is exactly `weight[i]`, so that rows can be sliced, gathered and multiplied."""
    params = weight._params
    return not params.transposed and len(params.orig_shape) > 1 and len(weight._qdata) == params.orig_shape[0]


def storage_shape(fmt: Format, shape: Sequence[int]) -> tuple[int, int]:
    """Rows and weights a row. Where blocks run across the tensor's rows, each block is a row of the storage."""
    weights = math.prod(shape)
    columns = math.prod(shape[1:]) if len(shape) > 1 else weights
    columns = columns if columns and columns % fmt.block_weights == 0 else fmt.block_weights
    return weights // columns, columns
