"""What a patcher holds that refers to its model's own layers, made to refer to those of a rebuilt model."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy.weight_adapter import BypassInjectionManager
from comfy_api.torch_helpers import torch_compile
from torch.nn import Module

from comfy_nibble.errors import NibbleError


def _captured(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def bypass_of(injection: Any) -> Any:
    """The `BypassInjectionManager` of a bypass LoRA's injection, and None for any other."""
    managers = (value for value in _captured(injection.inject).values() if isinstance(value, BypassInjectionManager))
    return next(managers, None)


def rebind(clone: Any, old: Module) -> None:
    """`clone` is a patcher of a new model with the same layer names as `old`. What cannot follow is refused."""
    clone.is_injected = False
    for key, injections in clone.injections.items():
        clone.injections[key] = [new for each in injections for new in _injections(key, each, clone, old)]
    for key, value in clone.object_patches.items():
        if key.startswith("diffusion_model"):
            clone.object_patches[key] = _object(key, value, clone.model, old)
    for wrapper in clone.get_wrappers(WrappersMP.APPLY_MODEL, torch_compile.COMPILE_KEY)[:1]:
        keys = list(_captured(wrapper)["compiled_module_dict"])
        options = clone.model_options[torch_compile.TORCH_COMPILE_KWARGS]
        torch_compile.set_torch_compile_wrapper(clone, keys=keys, **options)


def _refusal(key: str) -> NibbleError:
    return NibbleError(
        f"The patch {key!r} is tied to the layers of the model as it was, and would be lost. "
        "Move the node that adds it to after this one."
    )


def _injections(key: str, injection: Any, clone: Any, old: Module) -> list[Any]:
    if bypass := bypass_of(injection):
        manager = BypassInjectionManager()
        for name, (adapter, strength) in bypass.adapters.items():
            manager.add_adapter(name, adapter, strength)
        rebuilt: list[Any] = manager.create_injections(clone.model)
        return rebuilt
    before = list(_parts(old))
    injection.inject(clone)
    during = list(_parts(old))
    injection.eject(clone)
    if list(map(id, before)) != list(map(id, during)):
        raise _refusal(key)
    return [injection]


def _parts(model: Module) -> Iterator[object]:
    """All that an injection may replace or add to."""
    for module in model.modules():
        for value in vars(module).values():
            yield value
            if isinstance(value, dict | list):  # parameters, hooks, weight functions
                yield from value.values() if isinstance(value, dict) else value


def _object(key: str, value: Any, new: Module, old: Module) -> Any:
    """An object patch: often a method that is bound to a layer, or a module that wraps one."""
    if isinstance(value, torch.Tensor):
        return value
    twins = {id(module): new.get_submodule(name) for name, module in old.named_modules()}
    function = value.__func__ if inspect.ismethod(value) else value
    for captured in _captured(function).values():
        if id(captured.__self__ if inspect.ismethod(captured) else captured) in twins:
            raise _refusal(key)
    try:
        return copy.deepcopy(value, twins)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise _refusal(key) from error
