"""What a patcher holds that refers to its model's own layers, made to refer to those of a rebuilt model."""

import copy
import inspect
from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import injections
from comfy_nibble.ops.host.injections import Injection
from comfy_nibble.ops.host.types import ModelPatcher


def rebind(clone: ModelPatcher, old: Module) -> None:
    """`clone` is a patcher of a new model with the same layer names as `old`. What cannot follow is refused."""
    rebound: dict[str, list[Injection]] = {}
    injected = injections.of(clone)
    injections.replace_all(clone, rebound)
    for key, group in injected.items():
        rebound[key] = [new for injection in group for new in _rebound_injection(key, injection, clone, old)]
    for key, value in clone.object_patches.items():
        if key.startswith("diffusion_model"):
            clone.object_patches[key] = _rebound_object(key, value, clone.model, old)
    injections.compile_again(clone)


def _rebound_injection(key: str, injection: Injection, clone: ModelPatcher, old: Module) -> list[Injection]:
    adapters = injections.bypass_adapters(injection)
    if adapters is not None:
        return injections.bypass_injections(adapters, clone.model)
    # Any other is tried out: it may stay if it leaves the old model alone.
    before = list(_members(old))
    injection.inject(clone)
    during = list(_members(old))
    injection.eject(clone)
    if list(map(id, before)) != list(map(id, during)):
        raise _refusal(key)
    return [injection]


def _members(model: Module) -> Iterator[object]:
    """All that an injection may replace or add to, down to parameters, hooks and weight functions."""
    for module in model.modules():
        for value in vars(module).values():
            yield value
            if isinstance(value, dict):
                yield from value.values()
            elif isinstance(value, list):
                yield from value


def _rebound_object(key: str, value: object, new: Module, old: Module) -> object:
    """An object patch: often a method that is bound to a layer, or a module that wraps one."""
    if isinstance(value, Tensor):
        return value
    twins = {id(module): new.get_submodule(name) for name, module in old.named_modules()}
    function = value.__func__ if inspect.ismethod(value) else value
    for captured in injections.captured_by(function).values():  # a closure cannot be copied
        referent = captured.__self__ if inspect.ismethod(captured) else captured
        if id(referent) in twins:
            raise _refusal(key)
    try:
        return copy.deepcopy(value, twins)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise _refusal(key) from error


def _refusal(key: str) -> NibbleError:
    return NibbleError(
        f"The patch {key!r} is tied to the layers of the model as it was, and would be lost. "
        "Move the node that adds it to after this one."
    )
