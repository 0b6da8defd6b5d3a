"""The start-up check: ComfyUI has each name that this package uses, and takes the arguments that we pass.

There is no list to keep. The check reads this package's source, and finds there:

- each name that is imported from ComfyUI, or reached through one that is, and the arguments of each call of one;
- each class marked `@mirrors`, for what lives on ComfyUI's objects;
- each `added_in`, for what only newer versions have.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from comfy_nibble.errors import NibbleError

OLDEST = "0.30.0"
# The top-level modules of ComfyUI and of DynamicVRAM.
HOST_MODULES = frozenset(
    {"comfy", "comfy_aimdo", "comfy_api", "comfy_extras", "execution", "folder_paths", "nodes", "server"}
)

_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class Need:
    """One thing that we use. `name` is dotted, from its module on."""

    name: str
    is_on_instances: bool = False  # ComfyUI's code sets it on objects, so neither module nor class need have it
    positional: int | None = None  # how many arguments a call passes by position; None if it is not called
    keywords: tuple[str, ...] = ()
    leading: tuple[str, ...] = ()  # the first parameters of a method, which must keep their names and order
    since: str = OLDEST


def mirrors(owner: str, since: str = OLDEST) -> Callable[[_Class], _Class]:
    """Marks a protocol or a mixin whose attributes and methods are those of `owner`, a class or module of ComfyUI's.

    An annotation without a value is ComfyUI's attribute, and every method is ComfyUI's method.
    """
    return lambda marked: marked


def added_in(since: str, name: str) -> Any:
    """What `name` is, or None on a ComfyUI from before `since` that lacks it. From then on it is required."""
    try:
        return _resolved(name)
    except (ImportError, AttributeError):
        if _is_at_least(since):
            raise
        return None


def require_host() -> None:
    if found := faults():
        raise NibbleError(
            f"ComfyUI-Nibble needs ComfyUI {OLDEST} or later, and this one {'; '.join(found[:3])}. "
            "Update ComfyUI and its requirements; if they are up to date, update ComfyUI-Nibble."
        )


def faults() -> list[str]:
    found = [_fault(need) for need in needs() if _is_at_least(need.since)]
    return list(dict.fromkeys(filter(None, found)))


@functools.cache
def needs() -> tuple[Need, ...]:
    found: list[Need] = []
    for path in sorted(Path(__file__).parent.glob("*.py")):
        found += needs_in(ast.parse(path.read_bytes()))
    return tuple(dict.fromkeys(found))


# ---- Reading our source


def needs_in(tree: ast.Module) -> Iterator[Need]:
    nodes = list(ast.walk(tree))
    imported = dict(binding for node in nodes for binding in _bindings(node))
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            yield from _mirrored(node)
        elif isinstance(node, ast.Call) and _is_call_of(node, "added_in"):
            since, added = map(ast.literal_eval, node.args)
            yield Need(added, since=since)
        elif isinstance(node, ast.Call) and (name := _host_name(node.func, imported)):
            positional = sum(not isinstance(argument, ast.Starred) for argument in node.args)
            keywords = tuple(keyword.arg for keyword in node.keywords if keyword.arg)
            is_whole = positional == len(node.args) and len(keywords) == len(node.keywords)
            yield Need(name, positional=positional, keywords=keywords) if is_whole else Need(name)
        elif isinstance(node, ast.Name | ast.Attribute) and (name := _host_name(node, imported)):
            yield Need(name)


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The local names that an import from ComfyUI makes, and what each stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            if (top := alias.name.partition(".")[0]) in HOST_MODULES:
                yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in HOST_MODULES:
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _host_name(node: ast.expr, imported: dict[str, str]) -> str | None:
    if isinstance(node, ast.Name):
        return imported.get(node.id)
    if isinstance(node, ast.Attribute) and (start := _host_name(node.value, imported)):
        return f"{start}.{node.attr}"
    return None


def _is_call_of(node: ast.expr, function: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == function


def _mirrored(marked: ast.ClassDef) -> Iterator[Need]:
    for mark in marked.decorator_list:
        if not (isinstance(mark, ast.Call) and _is_call_of(mark, "mirrors")):
            continue
        owner = ast.literal_eval(mark.args[0])
        since = next((ast.literal_eval(keyword.value) for keyword in mark.keywords), OLDEST)
        for member in marked.body:
            if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name) and member.value is None:
                yield Need(f"{owner}.{member.target.id}", is_on_instances=True, since=since)
            elif isinstance(member, ast.FunctionDef):
                leading = tuple(parameter.arg for parameter in member.args.args if parameter.arg not in ("self", "cls"))
                keywords = tuple(parameter.arg for parameter in member.args.kwonlyargs)
                yield Need(f"{owner}.{member.name}", leading=leading, keywords=keywords, since=since)


# ---- Asking ComfyUI


def _fault(need: Need) -> str | None:
    try:
        found = _resolved(need.name)
    except (ImportError, AttributeError):
        return None if need.is_on_instances and _is_mentioned(need.name) else f"has no {need.name}"
    is_called = need.positional is not None or need.leading or need.keywords
    if is_called and (inspect.isfunction(found) or inspect.ismethod(found) or _is_written_in_python(found)):
        signature = inspect.signature(found)
        if not _takes(signature, need):
            return f"has changed {need.name}, which now takes ({', '.join(signature.parameters)})"
    return None


def _resolved(name: str) -> Any:
    """`pkgutil.resolve_name` would first try to import each function as a module."""
    owner, _, last = name.rpartition(".")
    if name in sys.modules or not owner:
        return importlib.import_module(name)
    parent = _resolved(owner)
    is_submodule = inspect.ismodule(parent) and not hasattr(parent, last)
    return importlib.import_module(name) if is_submodule else getattr(parent, last)


def _is_written_in_python(found: object) -> bool:
    return inspect.isclass(found) and any(map(inspect.isfunction, (found.__init__, found.__new__)))


def _takes(signature: inspect.Signature, need: Need) -> bool:
    keywords = dict.fromkeys(need.keywords)
    try:
        if need.positional is not None:
            signature.bind(*[None] * need.positional, **keywords)
            return True
        signature.bind_partial(**keywords)
    except TypeError:
        return False
    names = tuple(name for name in signature.parameters if name != "self")
    return names[: len(need.leading)] == need.leading


def _is_mentioned(name: str) -> bool:
    """Whether the code of the owner's module has the attribute's name."""
    owner, _, attribute = name.rpartition(".")
    try:
        module = inspect.getmodule(_resolved(owner))
    except (ImportError, AttributeError):
        return False
    return module is not None and attribute in _names_in_module(module.__name__)


@functools.cache
def _names_in_module(name: str) -> frozenset[str]:
    loader: Any = sys.modules[name].__loader__
    return frozenset(_names_in(loader.get_code(name)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as in `hasattr(layer, "name")`
            yield constant


@functools.cache
def _is_at_least(version: str) -> bool:
    """Any ComfyUI is held to what the oldest has, so that one that is too old is told what it lacks."""
    return version == OLDEST or _numbers(_resolved("comfyui_version.__version__")) >= _numbers(version)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
