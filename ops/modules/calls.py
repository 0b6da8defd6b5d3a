"""Each call of a model, or of a layer on its own, is one piece of work.

The files that hold its weights are watched meanwhile (`watching`), and a failure is cleared up after it (`recovery`).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from comfy_nibble.ops import weights
from comfy_nibble.ops.host import entry_points, recovery
from comfy_nibble.ops.mapped import watching

_Method = TypeVar("_Method", bound=Callable[..., Any])


class _HasHome(Protocol):
    home: Tensor


@contextlib.contextmanager
def work(called: Module) -> Iterator[None]:
    with watching.in_use(), recovery.on_failure(called):
        yield


def reads_weight(method: _Method) -> _Method:
    """For a method of a `PackedLayer`."""

    @functools.wraps(method)
    def watched(layer: _HasHome, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return method(layer, *args, **kwargs)
        if not watching.is_in_use():
            with work(cast(Module, layer)):
                return watched(layer, *args, **kwargs)
        if file := weights.file_of(layer.home):
            file.keep()
        return method(layer, *args, **kwargs)

    return cast(_Method, watched)


def watch_entry_points(model: Module) -> None:
    """The files are then checked for each call of the model, and not for each of its layers."""
    entry_points.decorate(model, _as_one_work)


def _as_one_work(method: _Method) -> _Method:
    @functools.wraps(method)
    def watched(model: Module, *args: object, **kwargs: object) -> object:
        with work(model):
            return method(model, *args, **kwargs)

    return cast(_Method, watched)
