"""What a tensor is for. The built model knows; without one, its shape and its neighbours tell. Needs no ComfyUI."""

import enum
import math
import re
from collections.abc import Mapping, Sequence

NARROW = 32  # the shortest side of a matrix worth quantizing
_MOST_EXPERTS = 1024
# No shape tells a table, or a norm over two dimensions, from a Linear's weight.
_TABLE_OR_NORM = re.compile(
    r"(embed(dings?|_tokens\w*)?|_emb[ds]?|_table|tokens?|\.shared|\.w[tp]e|attention_bias|rel_b|norm\d?|conv1d)\.weight$"
)


class Role(enum.Enum):
    """The values are the report's words."""

    LINEAR = "Linear layers"
    EXPERTS = "banks of experts"
    POINTWISE = "pointwise convolutions"
    CONVOLUTION = "convolutions"
    TABLE = "tables"
    ROUTER = "routers"
    REARRANGED = "tensors that ComfyUI rearranges or drops when it loads them"
    OTHER = "norms, biases and other parameters"


def of_convolution(shape: Sequence[int]) -> Role:
    is_pointwise = math.prod(shape[2:]) == 1 and min(shape[:2]) >= NARROW
    return Role.POINTWISE if is_pointwise else Role.CONVOLUTION


def guessed(name: str, shape: Sequence[int]) -> Role:
    if len(shape) < 2 or not name.endswith(".weight"):
        return Role.OTHER
    if len(shape) == 2 and _TABLE_OR_NORM.search(f".{name}"):
        return Role.TABLE
    if len(shape) == 2:
        return Role.LINEAR
    return Role.EXPERTS if _is_bank(shape) else of_convolution(shape)


def routers(shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """The matrices that have one row for each expert beside them. A rounding error there picks another expert."""
    experts = set()  # the module that holds them, and their number
    members: dict[tuple[str, str], int] = {}
    for name, shape in shapes.items():
        if _is_bank(shape):
            experts |= {(name[: dot.end()], shape[0]) for dot in list(re.finditer(r"\.", name))[-3:]}
        for found in re.finditer(r"([^.]+)\.(\d+)\.", name):
            stack = name[: found.start()], found[1]
            members[stack] = max(members.get(stack, 0), int(found[2]) + 1)
    experts |= {(owner, count) for (owner, _), count in members.items() if owner}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and shape[0] <= _MOST_EXPERTS}
    return {name for name, shape in matrices.items() if (_owner(name), shape[0]) in experts}


def _is_bank(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= NARROW


def _owner(name: str) -> str:
    """`mlp.` for `mlp.gate.weight`."""
    return re.sub(r"[^.]+\.weight$", "", name)
