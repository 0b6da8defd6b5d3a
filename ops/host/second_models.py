"""Putting a patcher's patches on another model than its own."""

import uuid
from typing import Any, Protocol, cast

import comfy.model_patcher
import torch
from torch.nn import Module

from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import ModelPatcher


@mirrors("comfy.model_patcher.ModelPatcher")
class _Clonable(Protocol):
    parent: object
    hook_backup: dict[str, object]
    cached_hook_patches: dict[object, object]
    cached_patcher_init: object
    clone_base_uuid: uuid.UUID

    def get_clone_model_override(self) -> object: ...

    def clone(self, *, disable_dynamic: bool, model_override: object) -> Any: ...


@mirrors("comfy.ops")
class _LayerWithDtype(Protocol):
    weight_comfy_model_dtype: torch.dtype | None  # absent until a loader has noted it


def new_patcher(
    model: Module, load_device: torch.device, offload_device: torch.device, disable_dynamic: bool
) -> ModelPatcher:
    patcher: ModelPatcher
    if disable_dynamic:
        patcher = comfy.model_patcher.ModelPatcher(model, load_device=load_device, offload_device=offload_device)
    else:  # ComfyUI points this name at DynamicVRAM's patcher when that starts
        patcher = comfy.model_patcher.CoreModelPatcher(model, load_device=load_device, offload_device=offload_device)
    return patcher


def clone_onto(patcher: ModelPatcher, fresh: ModelPatcher) -> ModelPatcher:
    """A clone of `patcher`, with its patches and options, on the model of `fresh` and with its way to reload."""
    owner = cast(_Clonable, fresh)
    clone: _Clonable = cast(_Clonable, patcher).clone(
        disable_dynamic=not fresh.is_dynamic(), model_override=owner.get_clone_model_override()
    )
    clone.cached_patcher_init = owner.cached_patcher_init
    clone.clone_base_uuid = owner.clone_base_uuid
    # These lead to the old model and its weights.
    clone.parent = None
    clone.hook_backup = {}
    clone.cached_hook_patches = {}
    return cast(ModelPatcher, clone)


def built_dtype(layer: Module) -> torch.dtype:
    """Under DynamicVRAM a layer's weight keeps the file's dtype, and the model's is noted beside it."""
    noted: torch.dtype | None = getattr(layer, "weight_comfy_model_dtype", None)
    return noted or layer.get_parameter("weight").dtype
