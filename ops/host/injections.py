"""Patches that ComfyUI keeps as closures over a model's layers: injections, bypass LoRAs and torch.compile."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, cast

import comfy.patcher_extension
import comfy.weight_adapter
import comfy_api.torch_helpers.torch_compile
from torch.nn import Module

from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import ModelPatcher

BypassAdapters = dict[str, tuple[Any, float]]  # by the layer's name, an adapter and its strength


@mirrors("comfy.patcher_extension.PatcherInjection")
class Injection(Protocol):
    """It changes a patcher's model before a run, and changes it back afterwards."""

    inject: Callable[[ModelPatcher], None]
    eject: Callable[[ModelPatcher], None]


@mirrors("comfy.model_patcher.ModelPatcher")
class _HasInjections(Protocol):
    injections: dict[str, list[Injection]]
    is_injected: bool


@mirrors("comfy.weight_adapter.BypassInjectionManager")
class _BypassManager(Protocol):
    adapters: BypassAdapters

    def add_adapter(self, key: str, adapter: Any, strength: float) -> None: ...

    def create_injections(self, model: Module) -> list[Injection]: ...


def of(patcher: ModelPatcher) -> dict[str, list[Injection]]:
    """By the key of the node that added them."""
    return cast(_HasInjections, patcher).injections


def replace_all(patcher: ModelPatcher, injections: dict[str, list[Injection]]) -> None:
    """For a patcher whose model has none of them in it yet."""
    holder = cast(_HasInjections, patcher)
    holder.injections = injections
    holder.is_injected = False


def bypass_adapters(injection: Injection) -> BypassAdapters | None:
    """None unless it is a bypass LoRA's injection."""
    for value in captured_by(injection.inject).values():
        if isinstance(value, comfy.weight_adapter.BypassInjectionManager):
            return cast(_BypassManager, value).adapters
    return None


def bypass_injections(adapters: BypassAdapters, model: Module) -> list[Injection]:
    manager: _BypassManager = comfy.weight_adapter.BypassInjectionManager()
    for name, (adapter, strength) in adapters.items():
        manager.add_adapter(name, adapter, strength)
    return manager.create_injections(model)


def compile_again(patcher: ModelPatcher) -> None:
    """If the patcher came from TorchCompileModel, what was compiled is now taken from its present model."""
    wrappers = patcher.get_wrappers(
        comfy.patcher_extension.WrappersMP.APPLY_MODEL, comfy_api.torch_helpers.torch_compile.COMPILE_KEY
    )
    if wrappers:
        keys = list(captured_by(wrappers[0])["compiled_module_dict"])
        options = patcher.model_options[comfy_api.torch_helpers.torch_compile.TORCH_COMPILE_KWARGS]
        comfy_api.torch_helpers.torch_compile.set_torch_compile_wrapper(patcher, keys=keys, **options)


def captured_by(function: object) -> dict[str, Any]:
    """A closure's variables."""
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
