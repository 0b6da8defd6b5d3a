"""Which layers our patcher moves and patches itself. All the others are left to ComfyUI."""

import comfy.utils

from comfy_nibble.ops.host import adapters
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.ops.modules.packed_layer import PackedLayer, packed_layers

OWN_PARAMETERS = ("weight", "bias")


def owned_layers(patcher: ModelPatcher) -> dict[str, PackedLayer]:
    layers = packed_layers(patcher.model)
    return {name: layer for name, layer in layers.items() if not _is_resized(patcher, name, layer)}


def owner(patcher: ModelPatcher, key: str) -> PackedLayer | None:
    """The owned layer whose weight or bias has this key."""
    name, _, parameter = key.rpartition(".")
    if not name or parameter not in OWN_PARAMETERS:
        return None
    layer = comfy.utils.get_attr(patcher.model, name)
    if isinstance(layer, PackedLayer) and layer.is_packed and not _is_resized(patcher, name, layer):
        return layer
    return None


def _is_resized(patcher: ModelPatcher, name: str, layer: PackedLayer) -> bool:
    """Models read the shape of such a weight, so ComfyUI merges it, and restores it from its backup."""
    key = f"{name}.weight"
    if key not in patcher.patches:
        return False
    shape = layer.weight.shape
    return adapters.shape_after(key, shape, patcher.patches[key]) != shape
