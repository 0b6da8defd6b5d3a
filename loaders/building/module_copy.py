"""Copying a model that has been used, by taking what it is made of. Needs no ComfyUI.

Memory managers leave their own attributes on a model's modules, under new names in each release, and some hold
addresses that must never be copied. So an attribute is taken only if it is one of these:

- one that torch gives every module, or that the code of the model's own classes assigns;
- a setting: a dtype, or under a public name plain data, such as numbers and tensors in lists and dicts;
- a replacement for a method, a function, or a reference to a part of the model.
"""

import copy
import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import TypeVar, cast

import torch
from torch.nn import Module

_Model = TypeVar("_Model", bound=Module)

_SETTING_TYPES = (bool, int, float, str, torch.device, torch.dtype, torch.Tensor, Module, type(None))
_OUR_PACKAGE = __name__.partition(".")[0]


def copied(model: _Model, substitutes: Mapping[int, object]) -> _Model:
    """A deep copy. `substitutes` says, by the id of a module or any other object, what stands for it in the copy."""
    modules = list(model.modules())
    declared = set(vars(Module()))
    classes: set[type] = {type(module) for module in modules}
    for module_class in classes:
        declared |= _names_assigned_by(module_class)
    own = {id(module) for module in modules}

    # Each twin exists before any is filled, so that `deepcopy` never enters a module.
    originals = [module for module in modules if id(module) not in substitutes]
    twins = {id(module): object.__new__(type(module)) for module in originals}
    memo = {**twins, **substitutes}
    for module in originals:
        attributes = vars(twins[id(module)])
        for name, value in vars(module).items():
            if name in declared or _is_setting(name, value) or _is_behaviour(module, name, value, own):
                attributes[name] = copy.deepcopy(value, memo)
    return cast(_Model, twins[id(model)])


def _is_setting(name: str, value: object) -> bool:
    if isinstance(value, torch.dtype):  # ComfyUI notes one for each tensor, under a name that starts as the tensor's
        return True
    return not name.startswith("_") and _is_plain_data(value)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, _SETTING_TYPES)


def _is_behaviour(module: Module, name: str, value: object, own_modules: set[int]) -> bool:
    """Other packs patch a model in place with these."""
    replaces_a_method = callable(value) and inspect.isfunction(inspect.getattr_static(type(module), name, None))
    referent = value.__self__ if inspect.ismethod(value) else value
    return replaces_a_method or inspect.isfunction(value) or id(referent) in own_modules


@functools.cache
def _names_assigned_by(module_class: type) -> frozenset[str]:
    """What its methods and setters assign to, on any object. Our own mixins assign only where a weight is for now."""
    names: set[str] = set()
    for base in module_class.__mro__:
        if base is Module or base.__module__.partition(".")[0] == _OUR_PACKAGE:
            continue
        for member in vars(base).values():
            code = member.fset if isinstance(member, property) else member
            if inspect.isfunction(code) and inspect.isfunction(method := inspect.unwrap(code)):
                names.update(_names_assigned_in(method.__code__))
    return frozenset(names)


def _names_assigned_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # an inner function
            yield from _names_assigned_in(instruction.argval)
