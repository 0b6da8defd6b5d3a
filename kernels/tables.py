"""The look-up tables of the block formats, from the gguf package. Each is built once, at first use."""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import NDArray

Table = NDArray[np.int8] | NDArray[np.float32]


@cache
def levels(name: str) -> Table:
    """int8 [16]: the value of each 4-bit code."""
    return np.array(getattr(quants, name).kvalues, np.int8)


@cache
def grid(name: str) -> Table:
    """int8 [entries, 4 or 8]: the lattice points of an IQ type."""
    kind = getattr(quants, name)
    kind.init_grid()
    return np.ascontiguousarray(kind.grid.reshape(kind.grid_shape), np.int8)


@cache
def even_signs() -> Table:
    """int8 [128, 8] of +1 and -1: seven stored sign bits, and an eighth that makes their count even."""
    bits = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)[:, None] >> np.arange(8) & 1
    return (1 - 2 * bits).astype(np.int8)


@cache
def e8m0_scales() -> Table:
    """float32 [256], halved because the FP4 levels are stored doubled."""
    return quants.MXFP4.e8m0_to_fp32_half(np.arange(256, dtype=np.uint8)).astype(np.float32)


@cache
def ue4m3_scales() -> Table:
    """float32 [256], halved for the same reason."""
    return quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float32)
