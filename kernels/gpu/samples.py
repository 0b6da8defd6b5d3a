"""Small operands and a comparison, for the check that each kernel passes at first use."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from comfy_nibble.kernels import portable
from comfy_nibble.kernels.formats import Format, Packed


def any_bytes(fmt: Format, rows: int, columns: int, scaled: bool = False) -> Packed:
    # numpy's generator: torch's global one belongs to the user's seed.
    blocks = np.random.default_rng(0).integers(0, 256, (rows, fmt.bytes_for(columns)), np.uint8)
    return Packed(fmt, torch.from_numpy(blocks), torch.from_numpy(np.array(0.37, np.float32)) if scaled else None)


@cache
def _moderate_blocks(fmt: Format) -> Tensor:
    pool = any_bytes(fmt, 1024, fmt.block_weights)
    peaks = portable.decoded(pool).abs().amax(1)
    return pool.blocks[(peaks > 2**-4) & (peaks < 2**4)]


def weight(fmt: Format, rows: int, columns: int, scaled: bool = False) -> Packed:
    """Random blocks whose weights are finite and of a like size, so that an error shows in their sums."""
    pool = _moderate_blocks(fmt)
    picks = np.random.default_rng(0).integers(0, len(pool), (rows, columns // fmt.block_weights))
    return any_bytes(fmt, 0, 0, scaled)._replace(blocks=pool[torch.from_numpy(picks)].flatten(1))


def normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape)).to(dtype)


def rotated(values: Tensor) -> Tensor:
    """float64 [rows, columns], by kitchen's own ConvRot matrix."""
    from comfy_kitchen.tensor.int8_utils import _build_hadamard

    hadamard: Tensor = _build_hadamard(256, dtype=torch.float64)
    return (values.double().view(len(values), -1, 256) @ hadamard).flatten(1)


def moved(weight: Packed, device: torch.device) -> Packed:
    return Packed(weight.format, weight.blocks.to(device), None if weight.scale is None else weight.scale.to(device))


def require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Each row is within `tolerance` of its largest expected value."""
    error = (found.cpu().double() - expected).abs().amax(1)
    if not (error <= tolerance * expected.abs().amax(1)).all():
        raise ArithmeticError("its result differs from the portable route's")
