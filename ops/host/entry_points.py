"""How ComfyUI calls a ControlNet and a text encoder. It has no wrappers for these, so their class is extended."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from comfy_nibble.ops.host.contract import mirrors

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@mirrors("comfy.sd1_clip.SD1ClipModel")
class _EntryPoints:
    forward: Callable[..., Any]
    encode_token_weights: Callable[..., Any]
    generate: Callable[..., Any]


class _Decorated:
    """Marks a class that `decorate` made."""


def decorate(model: Module, decorator: Decorator) -> None:
    """Decorates those entry points that the model has, once."""
    if not isinstance(model, _Decorated):
        own: type = type(model)
        model.__class__ = _decorated(own, decorator)


@functools.cache
def _decorated(own: type, decorator: Decorator) -> type:
    methods = {name: decorator(getattr(own, name)) for name in _EntryPoints.__annotations__ if hasattr(own, name)}
    return type(own.__name__, (own, _Decorated), {**methods, "__module__": own.__module__})
