"""ComfyUI's patches, run without touching the stored weight: as branches beside it, or merged into a decoded copy."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy.lora
import torch
from comfy.weight_adapter import LoHaAdapter, LoRAAdapter, WeightAdapterBase
from torch import Tensor

from comfy_nibble.ops import weights
from comfy_nibble.ops.modules.packed_layer import Stored
from comfy_nibble.ops.patches import branches
from comfy_nibble.ops.patches.branches import Branch, runs_beside

Patch = branches.Patch


@dataclass(frozen=True, eq=False)
class Merge:
    """An entry of `weight_function`: ComfyUI's own arithmetic, on the copy that it is given."""

    key: str
    patches: Sequence[Patch]
    on_copy: bool = False  # under DynamicVRAM, a bias function is given the resident bias

    def __call__(self, weight: Tensor) -> Tensor:
        weight = weight.clone() if self.on_copy else weight
        merged = weight if _rounds_once(self.patches) else weight.float()
        needs_base = any(_kind(patch) == "model_as_lora" for patch in self.patches)
        base = {self.key: [(merged.clone(),)]} if needs_base else None
        # A factor may lie outside float16's range although the product does not.
        of_factors = torch.float32 if merged.dtype is torch.float16 else merged.dtype
        if not torch.compiler.is_compiling():
            weights.keep(weights.tensors_in(self.patches))  # another model's weights
        patched: Tensor = comfy.lora.calculate_weight(self.patches, merged, self.key, of_factors, base)
        return patched.to(weight.dtype)


@dataclass(frozen=True, eq=False)
class Replace:
    """An entry of `bias_function`: the bias with its patches, worked out once."""

    value: Tensor

    def __call__(self, bias: Tensor) -> Tensor:
        return self.value.to(bias, copy=True)  # not in place: under DynamicVRAM, `bias` is the resident one


class Prepared(NamedTuple):
    """One layer's patches, ready to run."""

    weight_function: tuple[Merge, ...] = ()
    bias_function: tuple[Replace | Merge, ...] = ()
    branches: tuple[Branch, ...] = ()
    nbytes: int = 0  # on the device


def _kind(patch: Patch) -> str | None:
    value = patch[1]
    return value[0] if isinstance(value, tuple) and isinstance(value[0], str) else None


def _rounds_once(patches: Sequence[Patch]) -> bool:
    """One addition rounds a 16-bit weight no more than a dense model's merge does, so it needs no float32 copy."""
    if len(patches) != 1 or patches[0][2] != 1:
        return False
    adapter = patches[0][1]
    if type(adapter) is LoHaAdapter:
        return adapter.weights[7] is None  # DoRA's norms
    return type(adapter) is LoRAAdapter and branches.magnitudes(patches[0]) is None


def effective(patches: Sequence[Patch]) -> list[Patch]:
    """Without those that a merge node adds for blocks that it leaves alone."""
    return [p for p in patches if not (isinstance(p[1], list) and p[0] == 0 and p[2] == 1 and p[4] is None)]


def _factors(patches: Sequence[Patch]) -> list[Tensor]:
    """Adapters are small and stay on the device. A full diff, or another model's weight, travels on each call."""
    return list(weights.tensors_in([patch[1] for patch in patches if isinstance(patch[1], WeightAdapterBase)]))


def _moved(patch: Patch, device: torch.device) -> Patch:
    if not isinstance(patch[1], WeightAdapterBase):
        return patch
    adapter = copy.copy(patch[1])
    adapter.weights = tuple(item.to(device) if isinstance(item, Tensor) else item for item in adapter.weights)
    return patch[0], adapter, *patch[2:]


def lasting_bytes(layer: Stored, patches: Sequence[Patch], bias_patches: Sequence[Patch], dtype: torch.dtype) -> int:
    """What `prepare` will keep on the device."""
    beside = runs_beside(layer, patches)
    factors = sum(t.numel() * dtype.itemsize if beside else t.nbytes for t in _factors(patches))
    gains = [norms.numel() for patch in patches if beside and (norms := branches.magnitudes(patch)) is not None]
    return factors + sum(gains) * (8 - dtype.itemsize) + (layer.bias.numel() * dtype.itemsize if bias_patches else 0)


def prepare(
    name: str,
    layer: Stored,
    patches: Sequence[Patch],
    bias_patches: Sequence[Patch],
    device: torch.device,
    dtype: torch.dtype,
) -> Prepared:
    ready = Prepared(nbytes=lasting_bytes(layer, patches, bias_patches, dtype))

    def bias() -> Tensor:
        if layer.bias is None:
            return torch.zeros(len(layer.weight), device=device)
        return Merge(f"{name}.bias", bias_patches)(layer.bias.to(device, torch.float32, copy=True))

    def weight_after(earlier: Sequence[Patch]) -> Tensor:
        weights.keep([layer.weight])
        return Merge(f"{name}.weight", earlier)(weights.decoded(weights.moved(layer.weight, device), torch.float32))

    if bias_patches:
        ready = ready._replace(bias_function=(Replace(bias().to(dtype)),))
    if not patches:
        return ready
    if runs_beside(layer, patches):
        ready = ready._replace(branches=branches.build(patches, weight_after, bias, device, dtype))
        if not ready.branches:  # all are of rank 0
            return ready
    else:
        patches = [_moved(patch, device) for patch in patches]
    return ready._replace(weight_function=(Merge(f"{name}.weight", patches),))


def unprepared(name: str, patches: Sequence[Patch], bias_patches: Sequence[Patch]) -> Prepared:
    """Right but slow, and with nothing kept on the device."""
    weight, bias = Merge(f"{name}.weight", patches), Merge(f"{name}.bias", bias_patches, on_copy=True)
    return Prepared((weight,) if patches else (), (bias,) if bias_patches else ())


def install(layer: Stored, ready: Prepared) -> None:
    """Replace our patches, and the ones that ComfyUI put there, and keep the functions of others after them."""

    def others(functions: Sequence[Any]) -> list[Any]:
        return [f for f in functions if not isinstance(f, Merge | Replace) and not hasattr(f, "is_lowvram_patch")]

    vars(layer).update(
        weight_function=[*ready.weight_function, *others(layer.weight_function)],
        bias_function=[*ready.bias_function, *others(layer.bias_function)],
        weight_lowvram_function=None,
        bias_lowvram_function=None,
        branches=ready.branches,
        comfy_force_forward=bool(ready.weight_function or ready.bias_function) or not layer.scale_names,
    )
