"""What an encoder must know of a block format, learnt by running its description on a recording `Block`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import groupby
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from comfy_nibble.kernels.formats import Format, Index

HALF_MAX, HALF_STEP = 65504.0, 2.0**-24  # float16's largest and smallest magnitudes


class BitRange(NamedTuple):
    """`width` bits of a field, from its bit `low` up, stored from bit `shift` of byte `at`."""

    at: Index
    shift: Index
    width: int
    low: int = 0


@dataclass(frozen=True, eq=False)
class Field:
    """An integer: its stored bits plus `bias`, or the entry of `table` that they select."""

    pieces: tuple[BitRange, ...]
    lowest: int
    highest: int
    bias: int = 0
    table: tuple[float, ...] = ()

    def __or__(self, other: "Field") -> "Field":
        return Field(self.pieces + other.pieces, 0, self.highest | other.highest)

    def __lshift__(self, bits: int) -> "Field":
        return Field(tuple(piece._replace(low=piece.low + bits) for piece in self.pieces), 0, self.highest << bits)

    def __sub__(self, amount: int) -> "Field":
        return Field(self.pieces, self.lowest - amount, self.highest - amount, self.bias - amount)

    @property
    def farthest(self) -> int:
        return max(self.lowest, self.highest, key=abs)


@dataclass(frozen=True, eq=False)
class Product:
    """A run's scale or offset: `sign`, times the block's float16 `unit`, times the run's integer `count`."""

    unit: Field
    sign: float = 1.0
    count: Field = Field((), 1, 1)

    def __mul__(self, other: Field | float) -> "Product":
        return replace(self, count=other) if isinstance(other, Field) else replace(self, sign=other)

    @property
    def largest(self) -> float:
        return HALF_MAX * abs(self.count.farthest)


class _RecordingBlock:
    def bits(self, at: Index, shift: Index, width: int) -> Field:
        return Field((BitRange(at, shift, width),), 0, (1 << width) - 1)

    def i8(self, at: Index) -> Field:
        return Field((BitRange(at, 0, 8),), -128, 127)

    def real(self, at: int) -> Product:
        return Product(self.bits(at, 0, 8) | self.bits(at + 1, 0, 8) << 8)

    def lut(self, table: Any, index: Field) -> Field:
        return Field(index.pieces, int(table[0]), int(table[-1]), table=tuple(map(float, table)))


@dataclass(frozen=True, eq=False)
class FieldLayout:
    """A block is `runs` runs of `length` weights that share a scale. A weight is `scale * q + offset`."""

    format: Format
    runs: int
    length: int
    scale: Product
    q: Field
    offset: Product | None

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest weight that a block can hold."""
        highest = self.scale.largest * abs(self.q.farthest)
        return -(self.offset.largest if self.offset else highest), highest

    def stored(self) -> Iterator[tuple[Field, int]]:
        """Each field, and how many weights share one value of it."""
        yield self.q, 1
        for product in filter(None, (self.scale, self.offset)):
            yield product.count, self.length
            yield product.unit, self.format.block_weights


def places(fmt: Format, piece: BitRange) -> list[tuple[int, ...]]:
    """The piece's byte for each weight of a block, and its shift."""
    return [tuple(np.broadcast_to(index, (fmt.runs, fmt.lanes)).ravel().tolist()) for index in (piece.at, piece.shift)]


@cache
def layout_of(fmt: Format) -> FieldLayout:
    recorder: Any = _RecordingBlock()
    parts: tuple[Any, Any, Any] = fmt.describe(recorder, np.arange(fmt.runs)[:, None], np.arange(fmt.lanes))
    runs = max((len(np.unique(8 * piece.at + piece.shift)) for piece in parts[0].count.pieces), default=1)
    return FieldLayout(fmt, runs, fmt.block_weights // runs, *parts)


@cache
def _spans(layout: FieldLayout, longest: int) -> list[tuple[int, list[tuple[Field, Any]]]]:
    """Stretches of bytes that draw on the same fields: (first byte, [(field, [index, low, mask, shift] x bytes)])."""
    fmt = layout.format
    contents: list[dict[int, tuple[Field, tuple[int, ...]]]] = [{} for _ in range(fmt.block_bytes)]
    for field, sharing in layout.stored():
        for piece in field.pieces:
            for weight, (at, shift) in enumerate(zip(*places(fmt, piece), strict=True)):
                contents[at][shift] = field, (weight // sharing, piece.low, (1 << piece.width) - 1, shift)
    parts = [list(content.values()) for content in contents]
    spans = []
    for fields, alike in groupby(range(fmt.block_bytes), lambda at: [field for field, _ in parts[at]]):
        stretch = list(alike)
        for start in range(0, len(stretch), longest):
            moves = np.array([[move for _, move in parts[at]] for at in stretch[start : start + longest]], np.int32)
            spans.append((stretch[start], list(zip(fields, moves.transpose(1, 2, 0), strict=True))))
    return spans


def pack(
    layout: FieldLayout,
    longest: int,
    take: Callable[[Field, Any], Any],
    const: Callable[[Any], Any],
    only: Field | None = None,
) -> Iterator[tuple[int, Any]]:
    """A block's bytes as (position, up to `longest` values). `take(field, indices)` reads a field's int32 codes."""
    for start, layers in _spans(layout, longest):
        if only in (None, layers[0][0]):  # no byte mixes the weights' codes with another field
            moved = ((take(f, index) >> const(low) & const(mask)) << const(up) for f, (index, low, mask, up) in layers)
            yield start, reduce(or_, moved)
