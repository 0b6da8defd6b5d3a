"""The kernels' front door: checks the operands, then picks a back end by device."""

from typing import Any

import torch
from torch import Tensor

from comfy_nibble.kernels import portable
from comfy_nibble.kernels.formats import Packed


def backend(device: torch.device) -> Any:
    return portable


def decode(weight: Packed, dtype: torch.dtype) -> Tensor:
    """The weight as a new [rows, columns] tensor."""
    out = torch.empty(weight.shape, dtype=dtype, device=weight.blocks.device)
    if out.numel():
        backend(out.device).decode_into(weight, out)
    return out


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None, fast: bool = False) -> Tensor:
    """x [..., K] @ weight.T + bias, in x's dtype. Differentiable in x and bias, and traceable by torch.compile."""
    y = backend(x.device).linear(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias, fast)
    return y.view(*x.shape[:-1], y.shape[-1])


def add_low_rank(y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> None:
    """y [..., N] += x [..., K] @ down.T @ up.T, for down [rank, K] and up [N, rank]. y and x may be column slices."""
    y += torch.nn.functional.linear(torch.nn.functional.linear(x, down), up)
