"""Stretches of a file that a download never filled, which a sound header hides."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

from comfy_nibble.loaders.files import model_file
from comfy_nibble.loaders.files.model_file import MappedFile, ModelFile, StoredTensor

_HOLE = 16384  # the shortest stretch of zeros that counts
_PLACES = 32  # that a quick look samples
_SURE = 32  # so many bytes are not zeros by chance
_BY_CHANCE = 2  # and so many can be, at the end of a row
_RUN, _LONG_RUN = 2, 8  # tensors of zeros that must follow; the more where the zeros begin as a model's own would


def refuse_unfinished(file: ModelFile, thorough: bool = False) -> None:
    """Some downloaders make the file at its full size first. Looks at a few places in each part, or at all of it."""
    for part in file.parts:
        tensors = [tensor for tensor in file.tensors.values() if tensor.part is part and tensor.size]
        tensors.sort(key=_offset)
        if not tensors:
            continue
        for start in _starts_of_holes(part, tensors[0].offset, tensors[-1].offset + tensors[-1].size, thorough):
            index = bisect_right(tensors, start, key=_offset) - 1
            if _torn(tensors[index], start, following=tensors[index + 1 :]):
                cause = f"it holds only zeros from byte {start:,}, in the middle of {tensors[index].name!r}"
                raise model_file.incomplete(part.path, cause)


def _offset(tensor: StoredTensor) -> int:
    return tensor.offset


def _starts_of_holes(part: MappedFile, first: int, end: int, thorough: bool) -> Iterator[int]:
    last = end - _HOLE
    stride = _HOLE if thorough else max(_HOLE, (last - first) // _PLACES)
    for before, after in pairwise([*range(first, last, stride), last]):
        if _zeros(part, after) and not _zeros(part, before):
            yield before + bisect_left(range(before, after), True, key=lambda at: _zeros(part, at))


def _zeros(part: MappedFile, at: int, size: int = _HOLE) -> bool:
    data = part.sample(at, size)
    return data == bytes(len(data))


def _torn(tensor: StoredTensor, start: int, following: list[StoredTensor]) -> bool:
    """Models have zeros too, but as whole tensors, rows or columns. A download stops anywhere."""
    part = tensor.part
    end = tensor.offset + tensor.size
    block_bytes = tensor.format.block_bytes if tensor.format else 1
    # Zeros in the last block alone say nothing: an encoded block of zeros can have a scale's sign set.
    if start == tensor.offset or start + max(_SURE, block_bytes) > end:
        return False
    rows = max(tensor.shape[0], 1) if tensor.shape else 1
    row_bytes = max(tensor.size // rows, 1)
    rest_of_row = -(start - tensor.offset) % row_bytes
    above = start - row_bytes
    run = _RUN
    if tensor.type == "I32":  # a branched weight's parts lie in one, and end in up to a column of padding
        if end - start <= 4 * rows + _BY_CHANCE:
            run = _LONG_RUN
    elif above >= tensor.offset and row_bytes % block_bytes == 0:
        # If the row above has values where this one has none, the zeros are no empty columns.
        non_zeros = rest_of_row - part.data[above : above + rest_of_row].count(0)
        if non_zeros >= max(_SURE, rest_of_row // 4):
            return True
        if non_zeros <= _BY_CHANCE and row_bytes >= _SURE:
            run = _LONG_RUN
    # Or they run on through the tensor's end and into the next ones.
    if len(following) < run or not _zeros(part, end - _SURE, _SURE):
        return False
    return all(_zeros(part, after.offset, min(after.size, _HOLE)) for after in following[:run])
