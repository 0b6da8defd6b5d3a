"""The part of our patcher that hands weights out: to merge nodes, to LoRA extraction and to ComfyUI's save nodes."""

from collections import UserDict
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfy_nibble.ops import arranged, ggml, weights
from comfy_nibble.ops.mapped.watching import WatchedFile, in_use
from comfy_nibble.ops.modules.packed_layer import Stored, stored_layers
from comfy_nibble.ops.patches.preparing import Merge

if TYPE_CHECKING:
    Host = Any
else:
    Host = object


class Values(UserDict[str, Any]):
    """A state dict that decodes and patches some of its tensors when they are asked for."""

    def __init__(self, patcher: Any, tensors: dict[str, Any], computed: set[str]) -> None:
        self.patcher, self.data, self.computed = patcher, tensors, computed

    def __getitem__(self, key: str) -> Any:
        if key not in self.computed:
            return self.data[key]
        return self.patcher.patch_weight_to_device(key, self.data[key].device, return_weight=True)

    def __setitem__(self, key: str, value: Any) -> None:
        self.computed = self.computed - {key}
        self.data[key] = value


class Reading(Host):
    mapped_files: Collection[WatchedFile] = ()  # as `require_unchanged` last found them

    def require_unchanged(self) -> None:
        """Raise if a file was written to while this model, or one that is merged into it, maps it."""
        stacks = [list(source.values()) for source in (self.patches, *self.hook_patches.values())]
        homes = [layer.home for layer in stored_layers(self.model).values()]
        self.mapped_files = weights.files_of(weights.tensors_in([homes, stacks]))
        for file in self.mapped_files:
            file.require_unchanged()

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, inplace_update: bool = False, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        layer = self.owner(key)
        if layer is None and key in self.backup:  # ComfyUI would patch the patched value again
            if return_weight:
                return self._patched(key, self.backup[key].weight, device_to)
            comfy.utils.set_attr_param(self.model, key, self.backup[key].weight)
        if layer is None:
            return super().patch_weight_to_device(key, device_to, inplace_update, return_weight, **kwargs)
        return self._patched(key, getattr(layer, key.rpartition(".")[2]), device_to) if return_weight else None

    @in_use()
    def _patched(self, key: str, original: Any, device: torch.device | None) -> Tensor:
        stack, device = self.patches.get(key, []), device or original.device
        weights.require_unchanged(weights.tensors_in([original, stack]))
        if isinstance(original, QuantizedTensor):
            values = weights.decoded(weights.moved(original, device), torch.float32)
        else:
            values = original.to(device, torch.float32, copy=True)
        return Merge(key, stack)(values).to(original.dtype)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        """A merged model keeps these tensors, so it gets the file's and not the device's."""
        self.require_unchanged()
        stacks = super().get_key_patches(*args, **kwargs)
        for name, layer in self.owned_layers().items():
            if stack := stacks.get(f"{name}.weight"):
                stack[0] = layer.home, stack[0][1]
            for scale in layer.scale_names:
                stacks.pop(f"{name}.{scale}", None)
        return stacks

    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        """As in ComfyUI, a loaded model's values include its patches. Nodes that give a prefix want plain tensors."""
        tensors = super().model_state_dict(filter_prefix)
        patched = self.patches if self.model.current_weight_patches_uuid == self.patches_uuid else ()
        computed = {
            key for key in (patched if filter_prefix is None else tensors) if key in tensors and self.owner(key)
        }
        return Values(self, tensors, computed) if computed else tensors

    @in_use()
    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, Tensor]:
        """Plain numbers and native formats keep their bytes unless they are patched; the rest is decoded."""
        self.require_unchanged()
        tensors: dict[str, Tensor] = super().model_state_dict_for_saving(model, prefix)
        for name, layer in (self.model if model is None else model).named_modules():
            if isinstance(layer, Stored):
                for scale in layer.scale_names:
                    tensors.pop(f"{name}.{scale}", None)
                if layer.is_stored:
                    for extra in layer._parameters:
                        tensors.pop(f"{name}.{extra}", None)
                    tensors |= {f"{name}.{k}": v for k, v in self._saved(prefix + name, layer).items()}
        return tensors

    def _saved(self, name: str, layer: Stored) -> dict[str, Tensor]:
        def value(kind: str) -> Any:
            return self.patch_weight_to_device(f"{name}.{kind}", self.load_device, return_weight=True).to("cpu")

        bias = {} if layer.bias is None else {"bias": value("bias")}
        if f"{name}.weight" not in self.patches:
            if not ggml.is_ggml(arranged.source(layer.weight)):
                return {key: tensor.to("cpu") for key, tensor in layer.native.state_dict(layer).items()} | bias
            if (numbers := weights.numbers(layer.home)) is not None:
                return {"weight": numbers.to("cpu")} | bias
        smoothing = layer._parameters.get("pre_quant_scale")
        weight = value("weight")
        return {"weight": weight if smoothing is None else weight * smoothing.to(weight)} | bias
