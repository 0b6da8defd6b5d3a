"""What other nodes do to a model that the workers cannot repeat. Each is found and named, never passed over."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import comfy.model_management
from comfy.patcher_extension import WrappersMP
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel.wire import Unsendable, described

_OURS = ("comfy", "comfy_nibble", "torch", "einops")  # what every rank builds its model from


def refuse_rivals(patcher: Any) -> None:
    """These go with neither a split sequence nor sharded weights."""
    rivals = {
        "ComfyUI's CFG split": patcher.is_multigpu_base_clone or patcher.get_additional_models_with_key("multigpu"),
        "TorchCompileModel": patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"),
        "training": comfy.model_management.in_training,
    }
    for name, is_used in rivals.items():
        if is_used:
            raise NibbleError(f"A model cannot be used for both Parallel and {name}. Bypass one of them.")


def _is_foreign(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return described(function).partition(".")[0] not in _OURS


def changes(net: Module) -> Iterator[str]:
    methods: dict[type, dict[str, Any]] = {}
    for name, module in net.named_modules(prefix="diffusion_model"):
        kind = type(module)
        if kind not in methods:
            members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
            methods[kind] = {key: value for key, value in members if inspect.isfunction(value)}
            yield from (f"{name}.{key} is {described(f)}" for key, f in methods[kind].items() if _is_foreign(f))
        for key in vars(module).keys() & methods[kind].keys():
            if getattr(vars(module)[key], "__func__", None) is not methods[kind][key]:
                yield f"{name}.{key} is {described(vars(module)[key])}"
        for hook in filter(_is_foreign, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())):
            yield f"{name} has the hook {described(hook)}"


def require_repeatable(patcher: Any) -> None:
    """Raises `Unsendable`. Patches and the model's arguments are checked as they are packed."""
    for problem in (
        *(f"the object patch {key!r}" for key in patcher.object_patches if key.startswith("diffusion_model")),
        *(f"the injection {key!r}" for key, injections in patcher.injections.items() if injections),
        *(f"the weight wrapper on {key!r}" for key in patcher.weight_wrapper_patches),
        *(f"the hook LoRA on {key!r}" for key in patcher.get_combined_hook_patches(patcher.current_hooks)),
        *(
            f"the model merge on {key!r}"
            for key, stack in patcher.patches.items()
            if any(isinstance(patch[1], list) for patch in stack)
        ),
    ):
        raise Unsendable(f"the model has {problem}")
    for problem in changes(patcher.model.diffusion_model):
        raise Unsendable(problem)
