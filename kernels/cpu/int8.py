"""Turns weights and activations into rotated INT8, a chunk of a row at a time, each chunk with its own scale.

The rotation is comfy-kitchen's: a regular Hadamard matrix over each 256 columns. It spreads an outlier over its
group, and unlike Sylvester's matrix it does not gather a group's mean into one column.
"""

import operator
from functools import cache

import numpy as np

from comfy_nibble.kernels.cpu import blocks
from comfy_nibble.kernels.cpu.emit import F32, I8, I32, ITEM_SIZE, Function, IRValue
from comfy_nibble.kernels.cpu.tasks import ThreadedFunction
from comfy_nibble.kernels.formats import Format

GROUP = 256
CHUNK = 1024
ZERO_POINT = 128  # VNNI multiplies an unsigned byte by a signed one; the weights are the unsigned side
TASK_TOKENS = 8
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits
_TINY = int(np.float32(1e-30).view(np.int32))


def _rotated(group: IRValue) -> IRValue:
    """16 times the rotation of a vector of 256."""
    for step in (1, 4, 16, 64):
        mate = group.pick(np.arange(GROUP) ^ step)
        group = group + mate + (group - mate).pick(np.arange(GROUP) ^ 2 * step)
    return group


@cache
def _rounder(zero_point: int) -> int:
    """kernel(floats, out, count, facts): rotates `floats` in place, padded with zeros to whole groups.

    `facts` gets the float32 scale and, for signed bytes, the int32 that cancels the other side's zero point.
    """
    f = Function(4)
    floats, out, count, facts = f.arguments
    padded = (count + (GROUP - 1)) // GROUP * GROUP
    with f.range(count, padded) as i:
        (floats + i * 4).store(f.constant(0.0, 1))
    peak = [f.constant(_TINY, 16)]  # compared as bits, so that NaN and infinity reach the scale
    with f.range(0, padded, GROUP, carry=peak) as i:
        group = _rotated((floats + i * 4).load(F32, GROUP))
        (floats + i * 4).store(group)
        magnitudes = group.cast("bitcast", I32) & 0x7FFFFFFF
        while magnitudes.lanes > 16:
            low, high = np.arange(magnitudes.lanes).reshape(2, -1)
            magnitudes = magnitudes.pick(low).at_least(magnitudes.pick(high))
        peak[0] = peak[0].at_least(magnitudes)
    step = peak[0].reduce(IRValue.at_least).cast("bitcast", F32) * (1 / 127)
    inverse = (f.constant(1.0, 16) / step).pick(np.arange(64) % 16)
    total = [f.constant(0, 64)]
    with f.range(0, padded, 64, carry=total) as i:
        codes = (floats + i * 4).load(F32, 64).times_plus(inverse, _ROUNDER + zero_point).cast("bitcast", I32)
        (out + i).store(codes.cast("trunc", I8))
        total[0] += codes - int(np.float32(_ROUNDER).view(np.int32))
    facts.store(step.pick([0]) * (1 / 16))
    if zero_point == 0:
        (facts + 4).store(total[0].reduce(operator.add).pick([0]) * -ZERO_POINT)
    return f.compile()


def weight_rounder() -> int:
    return _rounder(ZERO_POINT)


@cache
def activations(fmt: Format, dtype: str) -> int:
    """x [tokens, columns] to `out` [chunks, tokens, CHUNK] int8 and `facts` [chunks, tokens, 8 bytes]."""
    f = ThreadedFunction("tokens columns x x_stride out facts")
    given = f.given
    with f.tasks() as task, f.range(task * TASK_TOKENS, ((task + 1) * TASK_TOKENS).at_most(given.tokens)) as token:
        with f.range(0, given.columns, CHUNK) as column:
            count = (given.columns - column).at_most(CHUNK)
            slot = column // CHUNK * given.tokens + token
            source = given.x + token * given.x_stride + column * ITEM_SIZE[dtype]
            f.call(blocks.decoder(fmt, "float32"), source, f.scratch, count, 0)
            f.call(_rounder(0), f.scratch, given.out + slot * CHUNK, count, given.facts + slot * 8)
    return f.compile()
