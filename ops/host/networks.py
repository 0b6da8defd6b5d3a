"""Calling a diffusion model from inside ComfyUI's wrappers, or without them."""

from collections.abc import Callable
from typing import Any, Protocol, cast

import comfy.patcher_extension
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import BaseModel, Executor

Wrapper = Callable[..., Any]  # takes an `Executor`, and then the wrapped function's arguments


@mirrors("comfy.ldm.flux.model.Flux")
class _Wrapped(Protocol):
    """Flux stands for every family whose `forward` only runs the DIFFUSION_MODEL wrappers around this."""

    _forward: Callable[..., Tensor]


@mirrors("comfy.patcher_extension.WrapperExecutor")
class _Chain(Protocol):
    original: Callable[..., Any]
    wrappers: list[Wrapper]
    idx: int  # of the wrapper that is running


@mirrors("comfy.model_base.BaseModel")
class _Estimating(Protocol):
    def memory_required(self, input_shape: tuple[int, ...]) -> float: ...


def unwrapped_forward(net: Module) -> Callable[..., Tensor]:
    try:
        return cast(_Wrapped, net)._forward
    except AttributeError as error:
        raise NibbleError(
            f"This ComfyUI calls a {type(net).__name__} model in a new way. Update ComfyUI-Nibble, or bypass the "
            "Parallel node."
        ) from error


def wrapped(function: Callable[..., Any], owner: object, wrappers: list[Wrapper]) -> Callable[..., Any]:
    """`function` inside `wrappers`, the first outermost. They find `owner` as their executor's `class_obj`."""
    executor = comfy.patcher_extension.WrapperExecutor.new_class_executor(
        original=function, class_obj=owner, wrappers=wrappers
    )
    run: Callable[..., Any] = executor.execute
    return run


def with_innermost(executor: Executor, wrapper: Wrapper) -> Callable[..., Any]:
    """What calling `executor` does, with `wrapper` inside all those that are still to run."""
    chain = cast(_Chain, executor)
    return wrapped(chain.original, executor.class_obj, [*chain.wrappers[chain.idx + 1 :], wrapper])


def memory_required(model: BaseModel, latent: Tensor) -> int:
    """ComfyUI's estimate of a step's activations, in bytes."""
    return int(cast(_Estimating, model).memory_required(latent.shape))
