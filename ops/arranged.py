"""A matrix whose blocks lie in another order than the model's, or lack its last rows. Needs no ComfyUI.

Putting it in order would copy it out of its file. So the blocks stay, and a product's input or output is arranged.
"""

import dataclasses
from collections.abc import Callable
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
        return F.pad(tensor, (0, 0, 0, self.rows) if dim == 0 else (0, self.rows))


@dataclasses.dataclass(frozen=True)
class Params(kitchen.BaseLayoutParams):
    qtype: str
    arrangement: Swap | Pad

    def _tensor_fields(self) -> list[str]:
        return []


def _source(qdata: Tensor, params: Params) -> Any:
    rows, columns = params.orig_shape
    rows -= params.arrangement.rows if isinstance(params.arrangement, Pad) else 0
    return ggml.from_blocks(qdata, params.qtype, (rows, columns), params.orig_dtype)


class Layout(kitchen.QuantizedLayout):
    Params = Params

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Any:
        return params.arrangement(_source(qdata, params).dequantize(), params.arrangement.dim)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return {"": qdata}


kitchen.register_layout_class(LAYOUT, Layout)


def of(matrix: Any, arrangement: Swap | Pad) -> Any:
    """Stands for `arrangement(matrix)`, and shares the GGML matrix's blocks."""
    shape = arrangement(torch.empty(matrix.shape, device="meta"), arrangement.dim).shape
    params = Params(None, matrix.dtype, tuple(shape), matrix._params.qtype, arrangement)
    return kitchen.QuantizedTensor(ggml.blocks(matrix), LAYOUT, params)


def is_arranged(weight: Any) -> bool:
    return getattr(weight, "_layout_cls", None) == LAYOUT


def source(weight: Any) -> Any:
    """The GGML matrix as it is stored. Any other weight is returned as it is."""
    return _source(weight._qdata, weight._params) if is_arranged(weight) else weight


def multiply(x: Tensor, weight: Any, product: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """x [..., K] @ weight.T, given the same product for a GGML matrix."""
    arrangement = weight._params.arrangement
    if arrangement.dim == 0:
        y: Tensor = arrangement(product(x, source(weight)), -1)
        return y
    return product(dataclasses.replace(arrangement, a=arrangement.b, b=arrangement.a)(x, -1), source(weight))
