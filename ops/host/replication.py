"""What a patcher carries beside its model: the part that another process can repeat, and the part that it cannot."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, cast

import comfy.model_management
import comfy.patcher_extension
import comfy.utils
import comfy.weight_adapter
import torch

from comfy_nibble.ops.host import adapters, patch_history, second_models
from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import ModelPatcher

# What ComfyUI's own LoRA loader puts into a patch, beside tensors and numbers.
PATCH_PARTS = {item.__name__: item for item in (*comfy.weight_adapter.adapters, comfy.utils.swap_scale_shift)}


@mirrors("comfy.model_patcher.ModelPatcher")
class _PatcherState(Protocol):
    force_cast_weights: bool
    injections: dict[str, list[object]]
    weight_wrapper_patches: dict[str, list[object]]
    current_hooks: object
    is_multigpu_base_clone: bool
    callbacks: dict[str, dict[str, list[object]]]  # by kind and key
    wrappers: dict[str, dict[str, list[object]]]
    size: int  # of the model, once it has been asked for
    parent: object

    def get_combined_hook_patches(self, hooks: object) -> dict[str, object]: ...

    def get_additional_models_with_key(self, key: str) -> list[object]: ...

    def pre_run(self) -> None: ...

    def cleanup(self) -> None: ...


@mirrors("comfy.weight_adapter.WeightAdapterBase")
class _Adapter(Protocol):
    loaded_keys: set[str]


def _state(patcher: ModelPatcher) -> _PatcherState:
    return cast(_PatcherState, patcher)


# ---- What can be repeated


class Patching(NamedTuple):
    """All that turns a freshly loaded model into a patched clone."""

    patches: dict[str, list[Any]]
    manual_cast_dtype: torch.dtype | None
    force_cast_weights: bool


def patching_of(patcher: ModelPatcher) -> Patching:
    patches = {
        key: [tuple(_without_key_names(patch)) for patch in adapters.named(stack)]
        for key, stack in patcher.patches.items()
    }
    return Patching(patches, patcher.model.manual_cast_dtype, _state(patcher).force_cast_weights)


def _without_key_names(patch: adapters.Patch) -> adapters.Patch:
    """Every adapter lists all the keys of its file. Sent with each, that is over 100 MB for a Qwen-Image LoRA."""
    if not isinstance(patch.value, comfy.weight_adapter.WeightAdapterBase):
        return patch
    adapter: _Adapter = copy.copy(patch.value)
    adapter.loaded_keys = set()
    return patch._replace(value=adapter)


def patched(plain: ModelPatcher, patching: Patching) -> ModelPatcher:
    clone = plain.clone()
    patch_history.set_patches(clone, patching.patches)
    _state(clone).force_cast_weights = patching.force_cast_weights
    clone.add_object_patch("manual_cast_dtype", patching.manual_cast_dtype)
    return clone


def moved_onto(patcher: ModelPatcher, fresh: ModelPatcher) -> ModelPatcher:
    """A clone of `patcher` on the model of `fresh`, with the callbacks and wrappers of both."""
    clone = second_models.clone_onto(patcher, fresh)
    own = _state(clone)
    loaded = _state(fresh)
    for table, needed in ((own.callbacks, loaded.callbacks), (own.wrappers, loaded.wrappers)):
        for kind, by_key in needed.items():
            table[kind] = by_key | table.get(kind, {})
    own.size = loaded.size
    settled = clone.clone()  # on which those callbacks act
    _state(settled).parent = fresh  # through which ComfyUI finds the model once the clone is gone
    return settled


# ---- What cannot


def rivals(patcher: ModelPatcher) -> Iterator[str]:
    """ComfyUI's features that need the whole model in this process, and are in use."""
    state = _state(patcher)
    if state.is_multigpu_base_clone or state.get_additional_models_with_key("multigpu"):
        yield "ComfyUI's CFG split"
    if patcher.get_wrappers(comfy.patcher_extension.WrappersMP.APPLY_MODEL, "torch.compile"):
        yield "TorchCompileModel"
    if comfy.model_management.in_training:
        yield "training"


def local_changes(patcher: ModelPatcher) -> Iterator[str]:
    """Describes each change to the diffusion model that rests on code or models in this process."""
    state = _state(patcher)
    for key in patcher.object_patches:
        if key.startswith("diffusion_model"):
            yield f"the object patch {key!r}"
    for key, injections in state.injections.items():
        if injections:
            yield f"the injection {key!r}"
    for key in state.weight_wrapper_patches:
        yield f"the weight wrapper on {key!r}"
    for key in state.get_combined_hook_patches(state.current_hooks):
        yield f"the hook LoRA on {key!r}"
    for key, stack in patcher.patches.items():
        if any(patch.is_merge for patch in adapters.named(stack)):
            yield f"the model merge on {key!r}"


# ---- What a sampler does around its steps


def begin_sampling(patcher: ModelPatcher, memory_required: int) -> None:
    comfy.model_management.load_models_gpu([patcher], memory_required=memory_required)
    _state(patcher).pre_run()


def end_sampling(patcher: ModelPatcher) -> None:
    _state(patcher).cleanup()
