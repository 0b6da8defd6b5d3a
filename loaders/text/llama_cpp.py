"""Tensors that llama.cpp's converter wrote, with the values that ComfyUI expects. Needs no ComfyUI."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from comfy_nibble.loaders.files import scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor, View
from comfy_nibble.loaders.text import conventions
from comfy_nibble.loaders.text.conventions import Undo
from comfy_nibble.loaders.text.from_header import Tensors

_PIECE = re.compile(r"#\d")
_MOST_BETWEEN = 0.02  # of a layer's bytes: what lies between its pieces goes to the device with them


def read(file: ModelFile, tensors: Tensors, changes: dict[str, Undo], view: View) -> dict[str, Tensor]:
    """`tensors` already have ComfyUI's names."""
    state_dict = _joined(scales.read(file, tensors, _with_pieces_together(tensors, view)))
    for pattern, undo in changes.items():
        state_dict |= {name: undo(file, tensor) for name, tensor in state_dict.items() if re.search(pattern, name)}
    return state_dict


def _pieces(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of the pieces, in order, by the name of the tensor that they make."""
    pieces = defaultdict(list)
    for name in sorted(filter(_PIECE.search, names)):
        pieces[_PIECE.sub("", name)].append(name)
    return pieces


def _with_pieces_together(tensors: Tensors, view: View) -> View:
    """Pieces that are neighbours in the file get one storage, so that joining them copies nothing."""
    shared: dict[StoredTensor, Tensor] = {}
    for names in _pieces(tensors).values():
        pieces = sorted((tensors[name] for name in names), key=lambda piece: piece.offset)
        first = pieces[0]
        size = pieces[-1].offset + pieces[-1].size - first.offset
        near = size <= (1 + _MOST_BETWEEN) * sum(piece.size for piece in pieces)
        if near and all(piece.part is first.part and piece.offset % 16 == 0 for piece in pieces):
            whole = view(replace(first, size=size))
            shared |= {piece: whole.narrow(0, piece.offset - first.offset, piece.size) for piece in pieces}
    return lambda tensor: shared[tensor] if tensor in shared else view(tensor)


def _joined(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    for whole, names in _pieces(state_dict).items():
        join = conventions.JOINS[whole.split(".")[-2]]
        state_dict[whole] = join([state_dict.pop(name) for name in names])
    return state_dict
