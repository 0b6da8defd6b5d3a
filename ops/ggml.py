"""GGML blocks as a comfy-kitchen `QuantizedTensor`. Needs no ComfyUI."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS, Format, Packed

LAYOUT = "NibbleGGML"


@dataclasses.dataclass(frozen=True)
class Params(BaseLayoutParams):
    qtype: str
    transposed: bool = False

    def _tensor_fields(self) -> list[str]:
        return []  # the scales are inside the blocks


class Layout(QuantizedLayout):
    Params = Params

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        shape = params.orig_shape[::-1] if params.transposed else params.orig_shape
        return routes.decode(Packed(FORMATS[params.qtype], qdata), params.orig_dtype).view(shape)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        return {"": qdata}  # the keys are suffixes of "<layer>.weight"


register_layout_class(LAYOUT, Layout)


def format_named(qtype: str) -> Format:
    if qtype.upper() not in FORMATS:
        raise NibbleError(f"{qtype!r} is not a GGML type. Choose one of {', '.join(FORMATS)}.")
    return FORMATS[qtype.upper()]


def from_blocks(blocks: Tensor, qtype: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Any:
    """A tensor of `shape` and `dtype` whose storage is the uint8 tensor `blocks`. Nothing is copied."""
    fmt, shape = format_named(qtype), tuple(shape)
    weights = math.prod(shape)
    if blocks.dtype != torch.uint8 or not blocks.is_contiguous():
        raise NibbleError(f"The blocks must be a contiguous uint8 tensor; these are {blocks.dtype}, {blocks.stride()}.")
    if weights % fmt.block_weights or blocks.numel() != fmt.bytes_for(weights):
        raise NibbleError(
            f"{blocks.numel():,} bytes are not a {fmt.name} tensor of shape {shape}: "
            f"each {fmt.block_weights} weights take {fmt.block_bytes} bytes."
        )
    # Where a block runs across the tensor's rows, each block is a row of the storage.
    columns = math.prod(shape[1:]) if len(shape) > 1 else weights
    columns = columns if columns and columns % fmt.block_weights == 0 else fmt.block_weights
    qdata = blocks.view(weights // columns, fmt.bytes_for(columns))
    return QuantizedTensor(qdata, LAYOUT, Params(None, dtype, shape, fmt.name))


def is_ggml(weight: Any) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._layout_cls == LAYOUT


def blocks(weight: Any) -> Tensor:
    """The weight's bytes, as a uint8 tensor that shares its storage."""
    qdata: Tensor = weight._qdata
    return qdata


def packed(weight: Any) -> Packed:
    """The stored matrix. Its rows are the weight's own only if `has_whole_rows`."""
    return Packed(FORMATS[weight._params.qtype], weight._qdata)


def has_whole_rows(weight: Any) -> bool:
    """Whether row i of the storage is exactly `weight[i]`, so that rows can be sliced, gathered and multiplied."""
    params = weight._params
    return not params.transposed and len(params.orig_shape) > 1 and len(weight._qdata) == params.orig_shape[0]
