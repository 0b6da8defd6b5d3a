"""Runs a format's description so that it writes the code with which a thread decodes a strip of weights.

Weight i of the strip is traced with g and j as arrays that hold one entry for each strip of a block. Positions are
thus known numbers, and bytes that share an aligned word in every strip are read with one wide load.
"""

import math
from typing import Any

import numpy as np

from comfy_nibble.kernels.formats import Format, Index
from comfy_nibble.kernels.gpu.code import ALIGNMENT, Code, Value
from comfy_nibble.kernels.tables import Table


def _polynomial(values: Any) -> dict[int, int]:
    """{mask: factor} such that values[s] is the sum of the factors whose mask has no bit that s lacks."""
    factors: dict[int, int] = {}
    for s, value in enumerate(values):
        if rest := int(value) - sum(factor for mask, factor in factors.items() if s & mask == mask):
            factors[s] = rest
    return factors


class _Block:
    def __init__(self, start: Value, alignment: int, place: Value, offset: int) -> None:
        self.code, self.start, self.alignment, self.place, self.offset = start.code, start, alignment, place, offset

    def const(self, value: Index) -> Value | int:
        """The int, or the function of a strip's place in its block, that takes these values."""
        factors = _polynomial(np.atleast_1d(value))
        constant, terms = factors.pop(0, 0), []
        while factors:
            mask = min(factors)
            factor, low, field = factors.pop(mask), mask.bit_length() - 1, 1
            if mask.bit_count() > 1:
                terms.append(((self.place & mask ^ mask) - 1 >> 31) & factor)
                continue
            while factors.get(mask * (field + 1)) == factor * (field + 1):  # neighbouring bits make one field
                del factors[mask * (field + 1)]
                field = 2 * field + 1
            terms.append((self.place >> low & field) * factor)
        return sum(terms[1:], terms[0]) + constant if terms else constant

    def _word(self, start: Value, alignment: int, at: Index) -> tuple[Value, int]:
        """The word that holds byte `at`, and that byte's first bit in it."""
        at = np.atleast_1d(at)
        first = int(at[0])
        size = math.gcd(alignment, *(at - first).tolist())
        words = self.code.load(start + self.const(at - first) + (first - first % size), size)
        return words[first % size // 4], first % size % 4 * 8

    def _signed(self, start: Value, alignment: int, at: Index) -> Value:
        word, bit = self._word(start, alignment, at)
        return word << 24 - bit >> 24

    def bits(self, at: Index, shift: Index, width: int) -> Value:
        word, bit = self._word(self.start, self.alignment, self.offset + at)
        return word >> self.const(shift) >> bit & (1 << width) - 1

    def i8(self, at: Index) -> Value:
        return self._signed(self.start, self.alignment, self.offset + at)

    def real(self, at: int, dtype: str = "float16") -> Value:
        word, bit = self._word(self.start, self.alignment, self.offset + at)
        if dtype == "float16":
            return self.half(word >> bit)
        return self.code.apply("as_float", word >> bit << 16 if dtype == "bfloat16" else word)

    def half(self, pattern: Value) -> Value:
        return self.code.apply("as_half", pattern)

    def wide(self, value: Value) -> Value:
        return value

    def lut(self, table: Table, index: Value) -> Value:
        entry = self.code.table(table.tobytes()) + index * table.itemsize
        if table.dtype == np.int8:
            return self._signed(entry, 1, 0)
        return self.code.apply("as_float", self.code.load(entry, 4)[0])

    def row(self, table: Table, index: Value, j: Index) -> Value:
        width = table.shape[1]
        return self._signed(self.code.table(table.tobytes()) + index * width, width, j % width)


def decode_strip(code: Code, fmt: Format, blocks: Value, index: Value, width: int) -> list[Value]:
    """Weights `index * width` and the next `width - 1` of the flat tensor at `blocks`, as float32."""
    places = max(fmt.block_weights // width, 1)
    size = fmt.bytes_for(places * width)  # of one block, or of a strip of plain numbers
    start = blocks + code.apply("wide", index >> places.bit_length() - 1) * size
    weights = []
    for i in range(width):
        g, j = np.divmod((np.arange(places) * width + i) % fmt.block_weights, fmt.lanes)
        block = _Block(start, math.gcd(size, ALIGNMENT), index & places - 1, fmt.bytes_for(i))
        scale, q, offset = fmt.describe(block, g, j)
        weight = q if scale is None else scale * q
        weights.append(weight if offset is None else weight + offset)
    return weights
