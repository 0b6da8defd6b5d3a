"""Putting DynamicVRAM's books right after a failure.

A cast that fails halfway leaves its layers marked as prefetched, their pages locked, and a copy in pinned RAM half
written. ComfyUI trusts all three later on: it would read freed VRAM, or a wrong weight, even after unloading.
"""

import contextlib
from collections.abc import Iterator
from typing import Protocol, cast

import comfy.model_management
from torch.nn import Module

from comfy_nibble.ops.host import dynamic_vram
from comfy_nibble.ops.host.cast_layers import UnfusedLayer
from comfy_nibble.ops.host.contract import mirrors

_EVERYTHING = 1e32  # bytes


@mirrors("comfy.model_patcher.ModelPatcherDynamic")
class _DynamicPatcher(Protocol):
    def partially_unload_ram(self, ram_to_unload: float) -> int: ...


@contextlib.contextmanager
def on_failure(called: Module) -> Iterator[None]:
    """Around a call of a model or of a layer."""
    try:
        yield
    except comfy.model_management.InterruptProcessingException:
        raise  # it comes between casts, and cancelling a run should not cost the next one its weights
    except BaseException:
        start_afresh(called)
        raise


def _has_our_layers(model: Module) -> bool:
    return any(isinstance(layer, UnfusedLayer) for layer in model.modules())


def start_afresh(called: Module) -> None:
    """Our models on its device will read their files again. That includes the others, since it may have called them."""
    loaded = filter(None, comfy.model_management.loaded_models())  # a dropped one is None
    ours = [patcher for patcher in loaded if patcher.is_dynamic() and _has_our_layers(patcher.model)]
    devices = {patcher.load_device for patcher in ours if called in patcher.model.modules()}
    for patcher in ours:
        if patcher.load_device in devices:
            comfy.model_management.synchronize()
            dynamic_vram.abandon_casts(patcher.model)
            cast(_DynamicPatcher, patcher).partially_unload_ram(_EVERYTHING)
