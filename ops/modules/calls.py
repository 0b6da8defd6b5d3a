"""Each call of a model, or of a layer on its own, is work on the files that hold its weights: see `watching`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module

from comfy_nibble.ops import weights
from comfy_nibble.ops.mapped import watching

# How ComfyUI calls a ControlNet and a text encoder. It has no wrappers for these.
_ENTRIES = ("forward", "encode_token_weights", "generate")

_Method = TypeVar("_Method", bound=Callable[..., Any])


def reads_weight(method: _Method) -> _Method:
    """For a method of a `Stored` layer."""

    @functools.wraps(method)
    def watched(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(layer, *args, **kwargs)
        if not watching.is_in_use():
            with watching.in_use():
                return watched(layer, *args, **kwargs)
        weights.keep([layer.home])
        return method(layer, *args, **kwargs)

    return cast(_Method, watched)


def watched_step(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of `apply_model`. Prefetching and compiled graphs read weights outside their layers' calls."""
    patcher = executor.class_obj.current_patcher
    with watching.in_use():
        for file in patcher.mapped_files if patcher else ():
            file.keep()
        return executor(*args, **kwargs)


class _Watched:
    """Marks a class that `watch_entries` made."""


@functools.cache
def _with_watched_entries(own: type) -> type:
    entries = {name: watching.in_use()(getattr(own, name)) for name in _ENTRIES if hasattr(own, name)}
    return type(own.__name__, (own, _Watched), entries | {"__module__": own.__module__})


def watch_entries(model: Module) -> None:
    """The files are then checked for each call of the model, and not for each of its layers."""
    if not isinstance(model, _Watched):
        own: type = type(model)
        model.__class__ = _with_watched_entries(own)
