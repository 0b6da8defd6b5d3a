"""Renames or re-signs one of ComfyUI's names in this process, by rewriting the compiled code that is loaded.

Meant for a forked process, whose ComfyUI is a copy. Importing a changed tree would take seconds for each name.
"""

import functools
import gc
import inspect
import sys
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace

import comfy_aimdo
import torch

from comfy_nibble.commands import comfyui
from comfy_nibble.ops.host import attribute_search, contract

RENAME, NEW_PARAMETER, RENAME_PARAMETER = "rename", "add a parameter to", "rename a parameter of"
FOLDERS = (str(comfyui.find()), *(str(Path(folder)) for folder in comfy_aimdo.__path__))
NOT_COMFYUIS = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module())}


@dataclass(frozen=True, order=True)
class Change:
    name: str
    kind: str
    parameter: str = ""

    def __str__(self):
        return f"{self.kind} {self.name} {self.parameter}".strip()


@functools.cache
def host():
    """ComfyUI's and aimdo's modules, classes and functions. Call it before forking."""
    files = {name: vars(module).get("__file__") or "" for name, module in sys.modules.items() if module}
    modules = {name: sys.modules[name] for name, file in files.items() if file.startswith(FOLDERS)}
    everything = gc.get_objects()
    return SimpleNamespace(
        modules=modules,
        classes=[each for each in everything if issubclass(type(each), type) and each.__module__ in modules],
        functions=[
            each for each in everything if type(each) is FunctionType and each.__code__.co_filename.startswith(FOLDERS)
        ],
    )


def all_changes():
    """For each thing that the door uses and ComfyUI defines. A module is left to the names in it."""
    changes = set()
    for need in filter(contract.applies, contract.needs()):
        if not _is_hosts_own(need):
            continue
        changes.add(Change(need.name, RENAME))
        if need.is_method or need.positional is not None:
            for name in (need.name, *(contract.overrides_of(need.name) if need.is_method else ())):
                changes |= _new_signatures(name, need)
    return sorted(changes)


def _is_hosts_own(need):
    path, _, leaf = need.name.rpartition(".")
    try:
        found = contract.resolved(need.name)
    except (ImportError, AttributeError):
        return need.is_on_instances
    return bool(path) and not inspect.ismodule(found) and _holder(contract.resolved(path), leaf) is not None


def _holder(owner, leaf):
    """The object of ComfyUI's in whose `vars` the name is."""
    if not inspect.isclass(owner) and leaf in getattr(owner, "__dict__", ()):
        return owner
    classes = owner.__mro__ if inspect.isclass(owner) else type(owner).__mro__
    return next((each for each in classes if leaf in vars(each) and each.__module__ in host().modules), None)


def _new_signatures(name, need):
    function = _function(name)
    if function is None:
        return set()
    used = [each for each in (*need.leading, *need.keywords) if each in inspect.signature(function).parameters]
    changes = {Change(name, RENAME_PARAMETER, each) for each in used[-1:]}
    takes_whatever_comes = need.passes_more and not need.leading
    return changes if takes_whatever_comes else changes | {Change(name, NEW_PARAMETER)}


def _function(name):
    found = contract.resolved(name)
    if inspect.isclass(found):
        return next((each for each in (found.__new__, found.__init__) if inspect.isfunction(each)), None)
    found = found.__func__ if inspect.ismethod(found) else found
    return found if inspect.isfunction(found) else None


def apply(change):
    if change.kind == RENAME:
        _rename(change.name)
    else:
        _sign_anew(change)
    attribute_search.code_of.cache_clear()


# ---- A new name


def _rename(name):
    """A name like `patches_uuid` changes everywhere. One like `size` has namesakes, and changes in its owner only."""
    path, _, old = name.rpartition(".")
    new = f"{old}_renamed"
    owner = contract.resolved(path)
    is_key = inspect.ismodule(owner) and not hasattr(owner, old)  # other tuples name the keywords of calls
    holders = [owner, _holder(owner, old)]
    if "_" in old and old not in NOT_COMFYUIS:
        holders += [*host().modules.values(), *host().classes]
        is_in_scope = bool
    else:
        is_in_scope = _scope_of(owner)

    def respelled(constant):
        if isinstance(constant, tuple) and is_key:
            return tuple(map(respelled, constant))
        return new if isinstance(constant, str) and constant == old else constant

    def rewritten(code):
        constants = [rewritten(each) if isinstance(each, CodeType) else each for each in code.co_consts]
        names = code.co_names
        if is_in_scope(code):
            constants = list(map(respelled, constants))
            names = tuple(new if each == old else each for each in names)
        return code.replace(co_consts=tuple(constants), co_names=names)

    for function in host().functions:
        if old in _words_in(function.__code__):
            function.__code__ = rewritten(function.__code__)
    for module in host().modules.values():
        get_code = module.__loader__.get_code
        module.__loader__ = SimpleNamespace(get_code=lambda name, get_code=get_code: rewritten(get_code(name)))
    for holder in (each for each in holders if each is not None):
        if old in vars(holder):
            setattr(holder, new, vars(holder)[old])
            delattr(holder, old)
        vars(holder).get("__annotations__", {}).pop(old, None)


def _scope_of(owner):
    if inspect.ismodule(owner):
        return lambda code: code.co_filename == owner.__file__
    classes = [each for each in getattr(owner, "__mro__", ()) if each.__module__ in host().modules]
    bodies = [
        code for each in classes for code in attribute_search.code_of(each.__module__) if code.co_name == each.__name__
    ]
    places = {_place(code) for body in bodies for code in attribute_search.nested(body)}
    return lambda code: _place(code) in places


def _place(code):
    return Path(code.co_filename).name, code.co_firstlineno, code.co_name


_words = {}


def _words_in(code):
    if id(code) not in _words:
        parts = attribute_search.nested(code)
        words = {word for part in parts for word in (*part.co_names, *part.co_consts) if isinstance(word, str)}
        _words[id(code)] = code, words  # the code is kept, so that its id is not used again
    return _words[id(code)][1]


def index_words():
    """Before forking, so that no child has to."""
    for function in host().functions:
        _words_in(function.__code__)


# ---- A new signature


def _sign_anew(change):
    """ComfyUI's own calls are as if they had been adapted. All others must fit the new signature."""
    function = _function(change.name)
    parameters = list(inspect.signature(function).parameters.values())
    if change.kind == NEW_PARAMETER:
        place = int(bool(parameters) and parameters[0].name in ("self", "cls", "_cls"))
        parameters.insert(place, Parameter("added", Parameter.POSITIONAL_OR_KEYWORD))
    else:
        parameters = [each.replace(name="renamed") if each.name == change.parameter else each for each in parameters]
    signature = inspect.Signature(parameters)

    @functools.wraps(function)
    def signed_anew(*args, **kwargs):
        if not inspect.currentframe().f_back.f_code.co_filename.startswith(FOLDERS):
            signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    signed_anew.__signature__ = signature
    for holder in (*host().modules.values(), *host().classes):
        for name, value in list(vars(holder).items()):
            if value is function:
                setattr(holder, name, signed_anew)
            elif type(value) in (classmethod, staticmethod) and value.__func__ is function:
                setattr(holder, name, type(value)(signed_anew))
