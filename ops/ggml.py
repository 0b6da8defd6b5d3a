"""GGML blocks as a comfy-kitchen `QuantizedTensor`. Needs no ComfyUI."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.formats import FORMATS, Format
from comfy_nibble.ops import parts
from comfy_nibble.ops.layout import LAYOUT, Layout
from comfy_nibble.ops.parts import has_whole_rows, is_ggml, packed
from comfy_nibble.ops.tensor import GGMLTensor, wrap

__all__ = ["LAYOUT", "Layout", "blocks", "from_blocks", "has_whole_rows", "is_ggml", "packed", "quantize"]


def format_named(qtype: str) -> Format:
    if qtype.upper() not in FORMATS:
        raise NibbleError(f"{qtype!r} is not a GGML type. Choose one of {', '.join(FORMATS)}.")
    return FORMATS[qtype.upper()]


def from_blocks(blocks: Tensor, qtype: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of `shape` and `dtype` whose storage is the uint8 tensor `blocks`. Nothing is copied."""
    fmt = format_named(qtype)
    shape = tuple(shape)
    weights = math.prod(shape)
    if blocks.dtype != torch.uint8 or not blocks.is_contiguous():
        raise NibbleError(f"The blocks must be a contiguous uint8 tensor; these are {blocks.dtype}, {blocks.stride()}.")
    if weights % fmt.block_weights or blocks.numel() != fmt.bytes_for(weights):
        raise NibbleError(
            f"{blocks.numel():,} bytes are not a {fmt.name} tensor of shape {shape}: "
            f"each {fmt.block_weights} weights take {fmt.block_bytes} bytes."
        )
    return wrap(blocks, fmt, shape, dtype)


def quantize(weight: Tensor, qtype: str, importance: Tensor | None = None) -> Tensor:
    """Encodes a float tensor. `importance` has one non-negative number for each weight of a row."""
    fmt = format_named(qtype)
    if weight.numel() % fmt.block_weights:
        raise NibbleError(
            f"A tensor of shape {tuple(weight.shape)} cannot be {fmt.name}, whose blocks hold {fmt.block_weights} "
            "weights. Choose a type with smaller blocks."
        )
    qdata, params = Layout.quantize(weight, fmt.name, importance)
    return GGMLTensor(qdata, LAYOUT, params)


def blocks(weight: Tensor) -> Tensor:
    """The weight's bytes, as a uint8 tensor that shares its storage."""
    return parts.codes(weight)
