"""The comfy-kitchen layout for GGML blocks."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS, Format, Packed
from comfy_nibble.ops import parts

LAYOUT = parts.GGML_LAYOUT


@dataclasses.dataclass(frozen=True)
class BlockParams(kitchen.BaseLayoutParams):
    qtype: str
    transposed: bool = False
    detached_view: bool = False  # see `parts.is_detached_view`
    sealed: bool = False  # see ops/sealing.py

    def _tensor_fields(self) -> list[str]:
        return []  # the scales are inside the blocks


class Layout(kitchen.QuantizedLayout):
    Params = BlockParams

    @classmethod
    def quantize(
        cls, tensor: Tensor, qtype: str, importance: Tensor | None = None, **_: object
    ) -> tuple[Tensor, BlockParams]:
        from comfy_nibble.kernels.encode import encode

        fmt = FORMATS[qtype]
        shape = tuple(tensor.shape)
        rows = parts.reduced(tensor).detach().reshape(storage_shape(fmt, shape))
        if importance is not None:
            importance = parts.reduced(importance)
        return encode(rows, fmt, importance), BlockParams(None, tensor.dtype, shape, qtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: kitchen.QuantizedTensor) -> dict[str, str]:
        if qtensor.params.sealed:
            raise RuntimeError(f"This tensor {parts.SEALED}, so it cannot be quantized again.")
        return {"qtype": qtensor.params.qtype}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: BlockParams) -> Tensor:
        shape = params.orig_shape[::-1] if params.transposed else params.orig_shape
        return routes.decode(Packed(FORMATS[params.qtype], qdata), params.orig_dtype).view(shape)

    @classmethod
    def get_plain_tensors(cls, qtensor: kitchen.QuantizedTensor) -> tuple[Tensor, ...]:
        return (parts.codes(qtensor),)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: BlockParams) -> dict[str, Tensor]:
        return {"": qdata}  # the keys are suffixes of "<layer>.weight"


kitchen.register_layout_class(LAYOUT, Layout)


def storage_shape(fmt: Format, shape: Sequence[int]) -> tuple[int, int]:
    """Rows and weights a row. Where blocks run across the tensor's rows, each block is a row of the storage."""
    weights = math.prod(shape)
    columns = math.prod(shape[1:]) if len(shape) > 1 else weights
    if columns == 0 or columns % fmt.block_weights:
        columns = fmt.block_weights
    return weights // columns, columns


def laid_out(blocks: Tensor, fmt: Format, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, BlockParams]:
    """The codes and parameters of the tensor of `shape` and `dtype` that these uint8 blocks hold."""
    rows, columns = storage_shape(fmt, shape)
    return blocks.view(rows, fmt.bytes_for(columns)), BlockParams(None, dtype, tuple(shape), fmt.name)
