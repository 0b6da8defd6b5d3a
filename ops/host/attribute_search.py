"""Whether ComfyUI's code gives its objects an attribute, which no module or class shows until there is an object.

It reads the compiled files, not the live functions, which other packs may have replaced with wrappers.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any


def is_set_by(owner: object, attribute: str) -> bool:
    """A class must set it on `self`. A mixin, which has no `__init__`, leaves that to the rest of its module."""
    if not inspect.isclass(owner):
        module = inspect.getmodule(owner)
        return module is not None and _is_set_in_module(module.__name__, attribute)
    if attribute in inspect.get_annotations(owner):  # as a dataclass's field is
        return True
    if "__init__" not in vars(owner) and _is_set_in_module(owner.__module__, attribute):
        return True
    return any(_is_set_in_class(base, attribute) for base in owner.__mro__ if base is not object)


def _is_set_in_class(owner: type, attribute: str) -> bool:
    bodies = [code for code in code_of(owner.__module__) if code.co_name == owner.__name__]
    methods = (method for body in bodies for method in nested(body))
    return any(_targets(method, attribute) & {"self", owner.__name__} for method in methods)


def _is_set_in_module(module: str, attribute: str) -> bool:
    """On any object. A string counts, as in `setattr`, and so does a name in the body of a class."""
    everything = code_of(module)
    if any(attribute in _constants(code) for code in everything):
        return True
    if attribute.startswith("_"):  # it has no namesakes, so it is enough that the module reads it
        return any(attribute in code.co_names for code in everything)
    return any(_targets(code, attribute) for code in everything)


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        yield from constant if isinstance(constant, tuple) else (constant,)  # the keys of a dictionary are a tuple


def _targets(code: CodeType, attribute: str) -> set[str]:
    """The variables on which the code sets the attribute, with "" for anything but a variable."""
    return _assignments(code).get(attribute, set()) if attribute in code.co_names else set()


@functools.cache
def _assignments(code: CodeType) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname in ("STORE_ATTR", "STORE_NAME"):
            found.setdefault(instruction.argval, set()).add(_variable_loaded_by(before))
    return found


def _variable_loaded_by(instruction: dis.Instruction) -> str:
    if not any(kind in instruction.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return ""
    name = instruction.argval
    return str(name[-1] if isinstance(name, tuple) else name)  # from Python 3.13, one instruction may load two


@functools.cache
def code_of(module: str) -> tuple[CodeType, ...]:
    """Of the module, and of each class and function in it."""
    loader: Any = sys.modules[module].__loader__
    code = loader.get_code(module)
    return () if code is None else tuple(nested(code))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
