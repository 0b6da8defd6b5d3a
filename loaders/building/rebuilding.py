"""A MODEL from any loader becomes one of ours, with other weights in its Linear layers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor
from torch.nn import Module

from comfy_nibble.loaders.building import rebinding
from comfy_nibble.ops import ggml, weights
from comfy_nibble.ops.mapped import watching
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.modules.packed_layer import Stored, stored_layers
from comfy_nibble.ops.patcher.model_patcher import adopt

# (key, unpatched weight) -> a tensor that `Stored.hold` takes, or the state dict of a layer in one of ComfyUI's formats
# ("weight", "weight_scale", "comfy_quant"), or None to keep the weight.
Replace = Callable[[str, Any], Tensor | dict[str, Tensor] | None]

# What DynamicVRAM and our patcher leave on a model that has been loaded.
RESIDUE = (
    "_v", "_v_weight", "_v_bias", "_v_signature", "_pins", "_pin_state", "_prefetch", "weight_lowvram_function",
    "bias_lowvram_function", "dynamic_vbars", "dynamic_pins", "dynamic_patchers", "nibble_loaded", "streamed",
    "weight_function", "bias_function", "sharded", "nibble_elsewhere", "nibble_units",
)  # fmt: skip


def is_linear(module: Module) -> bool:
    """Whether it is a Linear of ComfyUI's, of another pack's or of ours. A model's own subclass may do more."""
    return type(module).__name__ == "Linear" and hasattr(module, "comfy_cast_weights") and module.weight is not None


def _weight_of(layer: Any) -> Any:
    return layer.home if isinstance(layer, Stored) else layer.weight


def _as_it_is(layer: Any) -> Tensor | dict[str, Tensor]:
    weight = _weight_of(layer)
    is_native = hasattr(weight, "_layout_cls") and not ggml.is_ggml(weight)
    found: Tensor | dict[str, Tensor] = dict(layers.Mixed.Linear.state_dict(layer)) if is_native else weight
    return found


def _linear(source: Any, key: str, replace: Replace) -> Module:
    dtype = getattr(source, "weight_comfy_model_dtype", None) or source.weight.dtype
    layer = layers.Linear(source.in_features, source.out_features, source.bias is not None, dtype=dtype)
    layer._full_precision_mm = getattr(source, "_full_precision_mm", False)
    if (new := replace(key, _weight_of(source))) is None:
        new = _as_it_is(source)
    tensors = new if isinstance(new, dict) else {"weight": new}
    layer.load_state_dict(tensors | ({} if source.bias is None else {"bias": source.bias.cpu()}), strict=False)
    return layer


def _copy(model: Module, replace: Replace) -> Any:
    """Stored bytes never change, so the copy shares them. The rest is copied, since ComfyUI patches it in place."""
    config = getattr(model, "model_config", None)  # it answers to any attribute, so it cannot be copied
    memo: dict[int, Any] = {id(config): config}
    for module in model.modules():  # not numbers: all zeros are one object
        memo |= {id(vars(module)[name]): None for name in RESIDUE if not isinstance(vars(module).get(name), int | None)}
    for layer in stored_layers(model).values():
        memo[id(layer.weight)] = weights.parameter(weights.moved(layer.home, layer.home.device))
    for name, module in model.named_modules():
        if is_linear(module):
            memo[id(module)] = _linear(module, f"{name}.weight", replace)
    copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        for name in RESIDUE:
            vars(module).pop(name, None)
    return copied


@dataclass(frozen=True)
class Rebuilt:
    """A model that no file holds: the Linear layers of `template`, in the model that `first_init` loads."""

    template: Module
    devices: tuple[torch.device, ...]
    compute: str
    first_init: Any  # the `cached_patcher_init` of the loader

    @staticmethod
    def of(patcher: Any) -> "Rebuilt | None":
        factory, arguments = (patcher.cached_patcher_init or (None, [None]))[:2]
        return arguments[0] if factory is _fresh else None

    def linears(self) -> dict[str, Any]:
        """As a `Replace` returns them."""
        return {f"{name}.weight": _as_it_is(layer) for name, layer in self.template.named_modules() if is_linear(layer)}


def _fresh(model: Rebuilt, disable_dynamic: bool = False) -> Any:
    kind = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = kind(_copy(model.template, lambda *_: None), *model.devices)
    for layer in stored_layers(patcher.model).values():
        layer.shares_weight = True
    adopt(patcher, model.compute)
    patcher.cached_patcher_init = _fresh, (model,)
    return patcher


def clone_onto(patcher: Any, fresh: Any) -> Any:
    """A clone of `patcher`, with its patches and options, on the model of `fresh`."""
    clone = patcher.clone(disable_dynamic=not fresh.is_dynamic(), model_override=fresh.get_clone_model_override())
    clone.parent, clone.hook_backup, clone.cached_hook_patches = None, {}, {}
    clone.cached_patcher_init, clone.clone_base_uuid = fresh.cached_patcher_init, fresh.clone_base_uuid
    return clone


def unpatch(patcher: Any) -> None:
    """ComfyUI merges patches into the weights of its own models, and puts object patches and injections in any."""
    comfy.model_management.unload_model_and_clones(patcher)
    patcher.unpatch_model(patcher.offload_device)


@watching.in_use()
def rebuilt(patcher: Any, replace: Replace, compute: str = "auto", error_share: float | None = None) -> Any:
    """A clone of `patcher`, with its patches and options, on a new model. `patcher`'s own model does not change."""
    unpatch(patcher)
    weights.require_unchanged(layer.home for layer in stored_layers(patcher.model).values())
    devices = patcher.load_device, patcher.offload_device
    template = _copy(patcher.model, replace)
    if error_share is not None:
        template.nibble_error_share = error_share
    first_init = earlier.first_init if (earlier := Rebuilt.of(patcher)) else patcher.cached_patcher_init
    fresh = _fresh(Rebuilt(template, devices, compute, first_init), not patcher.is_dynamic())
    clone = clone_onto(patcher, fresh)
    adopt(clone, compute)
    rebinding.rebind(clone, patcher.model)
    return clone
