"""Decoding and multiplying as operators that autograd and torch.compile can see.

Registering them takes a tenth of a second, so `routes` imports this only when a call is watched.
"""

from typing import Any

import torch
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS, Packed


@torch.library.custom_op("nibble::decode", mutates_args=())
def decode(name: str, blocks: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return routes.eager_decode(Packed(FORMATS[name], blocks, scale), dtype)


@decode.register_fake
def _decoded_like(name: str, blocks: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return blocks.new_empty(Packed(FORMATS[name], blocks).shape, dtype=dtype)


@torch.library.custom_op("nibble::linear", mutates_args=())
def linear(x: Tensor, name: str, blocks: Tensor, scale: Tensor | None, bias: Tensor | None, fast: bool) -> Tensor:
    return routes.eager_linear(x, Packed(FORMATS[name], blocks, scale), bias, fast)


@linear.register_fake
def _product_like(x: Tensor, name: str, blocks: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], blocks.shape[0]))


def _keep_weight(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.weight = Packed(FORMATS[inputs[1]], *inputs[2:4])  # not save_for_backward: it refuses inference tensors


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[4] else None
    return routes.matmul(grad, ctx.weight), None, None, None, of_bias, None


linear.register_autograd(_linear_backward, setup_context=_keep_weight)
