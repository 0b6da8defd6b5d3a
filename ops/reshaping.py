"""Reshaping and regrouping tensors that may be GGML blocks, without decoding them where that can be done."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_nibble.ops import ggml


def fits(found: Sequence[int], expected: Sequence[int]) -> bool:
    """Whether `found` is `expected` after size-1 dimensions were lost or added, or neighbours were merged or split.

    A transposed matrix has the right count and the wrong order, and does not fit.
    """
    if math.prod(found) != math.prod(expected):
        return False
    ours, theirs = ({math.prod(shape[:end]) for end in range(len(shape) + 1)} for shape in (found, expected))
    return ours <= theirs or theirs <= ours


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of a plain or a GGML tensor."""
    if not ggml.is_ggml(tensor):
        return tensor.reshape(tuple(shape))
    view: Tensor = ggml.from_blocks(ggml.blocks(tensor), ggml.packed(tensor).format.name, shape, tensor.dtype)
    return view


def dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if ggml.is_ggml(tensor) else tensor


def gathered(pieces: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The rows `tensor[rows]` of each (tensor, rows), joined. A copy, which is packed if all have one block type."""
    tensors = [tensor for tensor, _ in pieces]
    formats = {ggml.packed(t).format if ggml.is_ggml(t) and ggml.has_whole_rows(t) else None for t in tensors}
    if len(formats) == 1 and (fmt := formats.pop()):
        blocks = torch.cat([ggml.blocks(tensor)[rows] for tensor, rows in pieces])
        joined: Tensor = ggml.from_blocks(blocks, fmt.name, (len(blocks), *tensors[0].shape[1:]), tensors[0].dtype)
        return joined
    dtype = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else torch.float32
    return torch.cat([dense(tensor)[rows].to(dtype) for tensor, rows in pieces])
