"""What a tensor is for. The built model knows; without one, its shape and its neighbours tell. Needs no ComfyUI."""

import enum
import math
import re
from collections.abc import Iterable, Mapping, Sequence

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
    experts = _banks(shapes) | _numbered_modules(shapes)
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and shape[0] <= _MOST_EXPERTS}
    return {name for name, shape in matrices.items() if (_owner(name), shape[0]) in experts}


def _banks(shapes: Mapping[str, Sequence[int]]) -> set[tuple[str, int]]:
    """Each bank's number of experts, with each of the three nearest modules around it."""
    found = set()
    for name, shape in shapes.items():
        if _is_bank(shape):
            owners = [name[: dot.end()] for dot in re.finditer(r"\.", name)]
            found |= {(owner, shape[0]) for owner in owners[-3:]}
    return found


def _numbered_modules(names: Iterable[str]) -> set[tuple[str, int]]:
    """The length of each list of modules, with the module that holds it."""
    lengths: dict[tuple[str, str], int] = {}
    for name in names:
        for member in re.finditer(r"([^.]+)\.(\d+)\.", name):
            place = name[: member.start()], member[1]
            lengths[place] = max(lengths.get(place, 0), int(member[2]) + 1)
    return {(owner, length) for (owner, _), length in lengths.items() if owner}


def _is_bank(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= NARROW


def _owner(name: str) -> str:
    """`mlp.` for `mlp.gate.weight`."""
    return re.sub(r"[^.]+\.weight$", "", name)
