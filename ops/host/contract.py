"""The start-up check: ComfyUI has each name that this package uses, and takes the arguments that we pass.

There is no list to keep. The check reads this package's source, and finds there:

- each name that is imported from ComfyUI, or reached through one that is, and the arguments of each call of one;
- each class marked `@mirrors`, for what lives on ComfyUI's objects;
- each `added_in`, for what only newer versions have.

`consequences` says what each fault costs.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeVar

from comfy_nibble.ops.host import attribute_search

OLDEST = "0.30.0"
# The top-level modules of ComfyUI and of DynamicVRAM.
HOST_MODULES = frozenset(
    {"comfy", "comfy_aimdo", "comfy_api", "comfy_extras", "execution", "folder_paths", "nodes", "server"}
)

_Class = TypeVar("_Class", bound=type)
_THE_CHECK = ("attribute_search", "consequences", "contract")  # these modules use nothing of ComfyUI's
_IMPORTS = ast.Import, ast.ImportFrom
_NAMES = ast.Name, ast.Attribute
_LEAVES = frozenset({ast.Name, ast.Constant, ast.Load})
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


@dataclass(frozen=True)
class Need:
    """One thing that we use. `name` is dotted, from its module on."""

    name: str
    is_on_instances: bool = False  # ComfyUI's code sets it on objects, so neither module nor class need have it
    positional: int | None = None  # how many arguments a call passes by position; None if it is not called
    keywords: tuple[str, ...] = ()
    passes_more: bool = False  # there may be further arguments, from `*args` or `**kwargs`
    leading: tuple[str, ...] = ()  # the first parameters of a method, which must keep their names and order
    is_method: bool = False  # we call it on an object, with `leading` and `keywords`
    since: str = OLDEST
    if_present: str | None = None  # it is needed only of a ComfyUI that has this name
    place: str = ""  # who uses it: a module of this package, and its class or function, as in "adapters.merged"


@dataclass(frozen=True)
class Fault:
    need: Need
    text: str  # continues "This ComfyUI ..."


def mirrors(owner: str, since: str = OLDEST, if_present: str | None = None) -> Callable[[_Class], _Class]:
    """Marks a protocol or a mixin whose attributes and methods are those of `owner`, a class or module of ComfyUI's.

    An annotation without a value is ComfyUI's attribute, and every method is ComfyUI's method. For what came with
    a release that we do not know, `if_present` names something else that came with it.
    """
    return lambda marked: marked


def added_in(since: str, name: str) -> Any:
    """What `name` is, or None on a ComfyUI from before `since` that lacks it. From then on it is required."""
    try:
        return resolved(name)
    except (ImportError, AttributeError):
        if _is_at_least(since):
            raise
        return None


def faults(among: Iterable[Need] | None = None) -> list[Fault]:
    found = (Fault(need, _fault(need)) for need in (needs() if among is None else among) if applies(need))
    return [fault for fault in found if fault.text]


def applies(need: Need) -> bool:
    """Whether the installed ComfyUI is new enough to be asked for it."""
    return _is_at_least(need.since) and (need.if_present is None or _exists(need.if_present))


@functools.cache
def needs() -> tuple[Need, ...]:
    found: list[Need] = []
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if path.stem not in _THE_CHECK:
            found += needs_in(ast.parse(path.read_bytes()), path.stem)
    return tuple(dict.fromkeys(found))


# ---- Reading our source


def needs_in(tree: ast.Module, module: str = "") -> Iterator[Need]:
    parts = {statement: _nodes_in(statement) for statement in tree.body}
    everything = [node for nodes in parts.values() for node in nodes]
    imports = [node for node in everything if isinstance(node, _IMPORTS)]
    imported = dict(binding for node in imports for binding in _bindings(node))
    forwarding = {node.name for node in everything if isinstance(node, ast.FunctionDef) and node.args.vararg}
    for statement, nodes in parts.items():
        is_named = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        place = f"{module}.{statement.name}" if is_named else module  # type: ignore[attr-defined]
        for need in _needs_among(nodes, imported, forwarding):
            yield dataclasses.replace(need, place=place)


def _nodes_in(statement: ast.stmt) -> list[ast.AST]:
    """As `ast.walk`, in half the time: this runs at each start."""
    found: list[ast.AST] = [statement]
    for node in found:
        if type(node) in _LEAVES:
            continue
        for child in vars(node).values():
            if isinstance(child, ast.AST):
                found.append(child)
            elif type(child) is list:
                found += [item for item in child if isinstance(item, ast.AST)]
    return found


def _needs_among(nodes: list[ast.AST], imported: dict[str, str], forwarding: set[str]) -> Iterator[Need]:
    for node in nodes:
        if isinstance(node, _NAMES):
            if name := _host_name(node, imported):
                yield Need(name)
        elif isinstance(node, ast.ClassDef):
            yield from _mirrored(node, forwarding)
        elif isinstance(node, ast.Call):
            if _is_call_of(node, "added_in"):
                since, added = map(ast.literal_eval, node.args)
                yield Need(added, since=since)
            elif name := _host_name(node.func, imported):
                yield _called(name, node)


def _called(name: str, call: ast.Call) -> Need:
    positional = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    keywords = tuple(keyword.arg for keyword in call.keywords if keyword.arg)
    passes_more = positional + len(keywords) < len(call.args) + len(call.keywords)
    return Need(name, positional=positional, keywords=keywords, passes_more=passes_more)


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


def _mirrored(marked: ast.ClassDef, forwarding: set[str]) -> Iterator[Need]:
    """`forwarding` are the methods that the module defines with `*args`: they take whatever ComfyUI passes."""
    for mark in marked.decorator_list:
        if not (isinstance(mark, ast.Call) and _is_call_of(mark, "mirrors")):
            continue
        owner = ast.literal_eval(mark.args[0])
        when = {keyword.arg: ast.literal_eval(keyword.value) for keyword in mark.keywords if keyword.arg}
        for member in marked.body:
            if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name) and member.value is None:
                yield Need(f"{owner}.{member.target.id}", is_on_instances=True, **when)
            elif isinstance(member, ast.FunctionDef):
                yield Need(
                    f"{owner}.{member.name}",
                    leading=tuple(each.arg for each in member.args.args if each.arg not in ("self", "cls")),
                    keywords=tuple(each.arg for each in member.args.kwonlyargs),
                    passes_more=member.name in forwarding or member.args.kwarg is not None,
                    is_method=True,
                    **when,
                )


# ---- Asking ComfyUI


def _fault(need: Need) -> str:
    """Empty if there is none."""
    try:
        found = resolved(need.name)
    except (ImportError, AttributeError):
        return "" if need.is_on_instances and _is_set_on_instances(need.name) else f"has no {need.name}"
    if need.positional is None and not need.is_method:
        return ""
    versions = {need.name: found} | (overrides_of(need.name) if need.is_method else {})
    return next(filter(None, (_fault_of_call(name, each, need) for name, each in versions.items())), "")


def overrides_of(name: str) -> dict[str, Any]:
    """Of a method, by the subclasses in its own module. DynamicVRAM's patcher is one."""
    path, _, method = name.rpartition(".")
    owner = resolved(path)
    if not inspect.isclass(owner):
        return {}
    siblings = [each for each in type.__subclasses__(owner) if each.__module__ == owner.__module__]
    declared = [each for each in siblings if vars(sys.modules[owner.__module__]).get(each.__name__) is each]
    return {
        f"{each.__module__}.{each.__name__}.{method}": vars(each)[method] for each in declared if method in vars(each)
    }


def _fault_of_call(name: str, found: Any, need: Need) -> str:
    if not callable(found):
        return f"has changed {name}, which can no longer be called"
    if inspect.isfunction(found) or inspect.ismethod(found) or _is_written_in_python(found):
        signature = inspect.signature(found)
        # Other packs wrap ComfyUI's functions, and name the parameters as they like.
        is_another_packs = _package_of(found.__module__) not in (*HOST_MODULES, _package_of(name))
        if not (_accepts(signature, need) and (is_another_packs or _has_our_names(signature, need))):
            return f"has changed {name}, which now takes ({', '.join(signature.parameters)})"
    return ""


def _package_of(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _exists(name: str) -> bool:
    try:
        resolved(name)
    except (ImportError, AttributeError):
        return False
    return True


def resolved(name: str) -> Any:
    """`pkgutil.resolve_name` would first try to import each function as a module."""
    owner, _, last = name.rpartition(".")
    if name in sys.modules or not owner:
        return importlib.import_module(name)
    parent = resolved(owner)
    if inspect.isclass(parent) and last in vars(type) and not any(last in vars(base) for base in parent.__mro__):
        raise AttributeError(name)  # every class can be called, whether or not its objects can
    is_submodule = inspect.ismodule(parent) and not hasattr(parent, last)
    return importlib.import_module(name) if is_submodule else getattr(parent, last)


def _is_written_in_python(found: object) -> bool:
    return inspect.isclass(found) and any(map(inspect.isfunction, (found.__init__, found.__new__)))


def _accepts(signature: inspect.Signature, need: Need) -> bool:
    has_self = need.is_method and list(signature.parameters)[:1] == ["self"]
    positional = (need.positional or len(need.leading)) + has_self
    bind = signature.bind_partial if need.passes_more else signature.bind
    try:
        bind(*[None] * positional, **dict.fromkeys(need.keywords))
    except TypeError:
        return False
    return True


def _has_our_names(signature: inspect.Signature, need: Need) -> bool:
    """A call can be accepted and still misread: its arguments have moved, or `**kwargs` swallows one."""
    named = [name for name, each in signature.parameters.items() if each.kind not in _VARIADIC and name != "self"]
    if not named and len(signature.parameters) > 1:
        return True  # it passes everything on
    return tuple(named[: len(need.leading)]) == need.leading and set(need.keywords) <= set(named)


def _is_set_on_instances(name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    return _exists(owner) and attribute_search.is_set_by(resolved(owner), attribute)


@functools.cache
def _is_at_least(version: str) -> bool:
    """Any ComfyUI is held to what the oldest has, so that one that is too old is told what it lacks."""
    return version == OLDEST or _numbers(resolved("comfyui_version.__version__")) >= _numbers(version)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
