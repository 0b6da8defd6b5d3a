"""Shapes that a converter changed. The order of the values never changes, so each repair is a view."""

import math
from collections.abc import Sequence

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
