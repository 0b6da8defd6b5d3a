"""A matrix, or a bank of experts, that is stored in pieces, in another order or without its last rows.

Putting it in order would copy it out of its file. So the blocks stay, and a product's input or output is arranged.
Needs no ComfyUI.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.ops import ggml

LAYOUT = "NibbleArrangedGGML"


@dataclasses.dataclass(frozen=True)
class Swap:
    """From `start` on, the rows or columns are `groups` grids of `a` by `b` equal runs. Each grid is transposed."""

    groups: int
    a: int
    b: int
    start: int = 0
    dim: int = 0

    def __call__(self, tensor: Tensor, dim: int) -> Tensor:
        kept, moved = tensor.movedim(dim, -1).tensor_split([self.start], -1)
        moved = moved.unflatten(-1, (self.groups, self.a, self.b, -1)).transpose(-3, -2).flatten(-4)
        return (torch.cat([kept, moved], -1) if self.start else moved).movedim(-1, dim).contiguous()


@dataclasses.dataclass(frozen=True)
class Pad:
    """Rows of zeros follow the stored ones."""

    rows: int
    dim = 0

    def __call__(self, tensor: Tensor, dim: int) -> Tensor:
        return F.pad(tensor, (0, self.rows) if dim == -1 else (0, 0, 0, self.rows))


@dataclasses.dataclass(frozen=True)
class Piece:
    qtype: str
    shape: tuple[int, ...]
    start: int  # among the weight's bytes

    @property
    def size(self) -> int:
        return ggml.format_named(self.qtype).bytes_for(math.prod(self.shape))


@dataclasses.dataclass(frozen=True)
class Params(kitchen.BaseLayoutParams):
    pieces: tuple[Piece, ...]  # whose rows, one piece after another, are what is arranged
    arrangement: Swap | Pad

    def _tensor_fields(self) -> list[str]:
        return []


def _read(piece: Piece, qdata: Tensor, dtype: torch.dtype) -> Any:
    return ggml.from_blocks(qdata.narrow(0, piece.start, piece.size), piece.qtype, piece.shape, dtype)


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class Layout(kitchen.QuantizedLayout):
    Params = Params

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Any:
        stored = _joined([_read(piece, qdata, params.orig_dtype).dequantize() for piece in params.pieces], -2)
        return params.arrangement(stored, params.arrangement.dim - 2)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return {"": qdata}


kitchen.register_layout_class(LAYOUT, Layout)


def bytes_of(tensors: Sequence[Any]) -> tuple[Tensor, list[int]]:
    """One run of bytes that holds these GGML tensors, and where each starts. A copy, unless they share a storage."""
    blocks = [ggml.blocks(tensor).view(-1) for tensor in tensors]
    if any(each.untyped_storage() is not blocks[0].untyped_storage() for each in blocks):
        return torch.cat(blocks), list(accumulate(map(len, blocks[:-1]), initial=0))
    starts = [int(each.storage_offset()) for each in blocks]
    first, end = min(starts), max(start + len(each) for start, each in zip(starts, blocks, strict=True))
    return blocks[0].as_strided((end - first,), (1,), first), [start - first for start in starts]


def of(tensors: Sequence[Any], arrangement: Swap | Pad) -> Any:
    """Stands for the rows of these GGML tensors, joined and then arranged."""
    qdata, starts = bytes_of(tensors)
    pieces = tuple(Piece(t._params.qtype, tuple(t.shape), start) for t, start in zip(tensors, starts, strict=True))
    stored = _joined([torch.empty(piece.shape, device="meta") for piece in pieces], -2)
    shape = tuple(arrangement(stored, arrangement.dim - 2).shape)
    return kitchen.QuantizedTensor(qdata, LAYOUT, Params(None, tensors[0].dtype, shape, pieces, arrangement))


def changed(weight: Any, **changes: Any) -> Any:
    return kitchen.QuantizedTensor(weight._qdata, LAYOUT, dataclasses.replace(weight._params, **changes))


def is_arranged(weight: Any) -> bool:
    return getattr(weight, "_layout_cls", None) == LAYOUT


def source(weight: Any) -> Any:
    """The first piece, as the GGML tensor that is stored. Any other weight is returned as it is."""
    return _read(weight._params.pieces[0], weight._qdata, weight.dtype) if is_arranged(weight) else weight


def expert(bank: Any, i: int) -> Any:
    """`bank[i]`, sharing its blocks."""
    pieces = (Piece(p.qtype, p.shape[1:], p.start + p.size // p.shape[0] * i) for p in bank._params.pieces)
    return changed(bank, orig_shape=tuple(bank.shape[1:]), pieces=tuple(pieces))


def multiply(x: Tensor, weight: Any, product: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """x [..., K] @ weight.T, given the same product for a GGML matrix."""
    arrangement = weight._params.arrangement
    if arrangement.dim == 1:
        x = dataclasses.replace(arrangement, a=arrangement.b, b=arrangement.a)(x, -1)
    y = _joined([product(x, _read(piece, weight._qdata, weight.dtype)) for piece in weight._params.pieces], -1)
    return arrangement(y, -1) if arrangement.dim == 0 else y
