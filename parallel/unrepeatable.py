"""What other nodes do to a model that the workers cannot repeat. Each is found and named, never passed over."""

import functools
import inspect
from collections.abc import Iterator

from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import replication
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.parallel.wire import Unsendable, described

_ON_EVERY_RANK = ("comfy", "comfy_nibble", "torch", "einops")  # the packages that a model is built from


def refuse_rivals(patcher: ModelPatcher) -> None:
    """These go with neither a split sequence nor sharded weights."""
    for rival in replication.rivals(patcher):
        raise NibbleError(f"A model cannot be used for both Parallel and {rival}. Bypass one of them.")


def require_repeatable(patcher: ModelPatcher) -> None:
    """Raises `Unsendable`. Patches and the model's arguments are checked as they are packed."""
    for change in replication.local_changes(patcher):
        raise Unsendable(f"the model has {change}")
    for change in changes(patcher.model.diffusion_model):
        raise Unsendable(change)


def changes(net: Module) -> Iterator[str]:
    """Describes the code in a model that ComfyUI did not put there: on a class, on a module, or as a hook."""
    methods_by_class: dict[type, dict[str, object]] = {}
    for name, module in net.named_modules(prefix="diffusion_model"):
        kind = type(module)
        if kind not in methods_by_class:
            methods_by_class[kind] = _methods(kind)
            for key, method in methods_by_class[kind].items():
                if _is_foreign(method):
                    yield f"{name}.{key} is {described(method)}"

        methods = methods_by_class[kind]
        for key in vars(module).keys() & methods.keys():
            replacement = vars(module)[key]
            was_put_back = inspect.ismethod(replacement) and replacement.__func__ is methods[key]
            if not was_put_back:
                yield f"{name}.{key} is {described(replacement)}"

        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if _is_foreign(hook):
                yield f"{name} has the hook {described(hook)}"


def _methods(kind: type) -> dict[str, object]:
    members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
    return {name: member for name, member in members if inspect.isfunction(member)}


def _is_foreign(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    package = described(function).partition(".")[0]
    return package not in _ON_EVERY_RANK
