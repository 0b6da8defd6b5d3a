"""ComfyUI's `linear_input_act`, which may multiply by a layer's weight without calling the layer or its hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ops
from torch import Tensor
from torch.nn import Module


class _OnlyCallable:
    """Stands for a layer, and offers nothing to fuse with."""

    weight = None
    comfy_force_forward = True

    def __init__(self, layer: Module) -> None:
        self._layer = layer

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = self._layer(x)
        return y


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """For a while, every layer is called. Older versions have no switch for that."""
    fused = comfy.ops.linear_input_act

    def through_the_layer(linear: object, *args: object, **kwargs: object) -> Any:
        return fused(_OnlyCallable(linear) if isinstance(linear, Module) else linear, *args, **kwargs)

    comfy.ops.linear_input_act = through_the_layer
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused
