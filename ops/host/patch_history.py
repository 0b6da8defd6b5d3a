"""What a patcher knows of its patches beyond the public table: their identity, and the kinds that are kept apart."""

import uuid
from typing import Any, Protocol, cast

from comfy_nibble.ops.host.contract import mirrors
from comfy_nibble.ops.host.types import ModelPatcher


@mirrors("comfy.model_patcher.ModelPatcher")
class _PatchTables(Protocol):
    parent: "_PatchTables | None"  # the patcher that this one is a clone of
    patches_uuid: uuid.UUID
    patches: dict[str, list[Any]]
    hook_patches: dict[object, dict[str, list[Any]]]
    weight_wrapper_patches: dict[str, list[object]]
    object_patches: dict[str, object]
    force_cast_weights: bool


def set_patches(patcher: ModelPatcher, patches: dict[str, list[Any]]) -> None:
    tables = cast(_PatchTables, patcher)
    tables.patches = patches
    tables.patches_uuid = uuid.uuid4()  # by which ComfyUI sees that a loaded model must be patched again


def has_run_time_patches(patcher: ModelPatcher) -> bool:
    """Hook LoRAs and weight wrappers, which change a weight only while the model runs."""
    tables = cast(_PatchTables, patcher)
    return any(tables.hook_patches.values()) or bool(tables.weight_wrapper_patches)


def was_patched_in_vain(patcher: ModelPatcher) -> bool:
    """Whether it descends from a clone whose patches are new in name only, as after a LoRA that matched nothing."""
    clone = cast(_PatchTables, patcher)
    while clone.parent is not None:
        if clone.patches_uuid != clone.parent.patches_uuid and _census(clone) == _census(clone.parent):
            return True
        clone = clone.parent
    return False


def _census(patcher: _PatchTables) -> tuple[object, ...]:
    """What ComfyUI draws a new `patches_uuid` for."""
    tables = (patcher.patches, patcher.hook_patches, patcher.weight_wrapper_patches)
    counts = [sum(map(len, table.values())) for table in tables]
    return counts, patcher.force_cast_weights, patcher.object_patches.get("manual_cast_dtype")
