"""ComfyUI's patches, run without touching the stored weight: as branches beside it, or merged into a decoded copy.

A patch is ComfyUI's tuple `(strength, value, strength_model, offset, function)`.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy.lora
import torch
import torch.nn.functional as F
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter, WeightAdapterBase
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.ops import weights
from comfy_nibble.ops.stored import Stored

Patch = Sequence[Any]
Span = tuple[int, int] | None  # start and length, or everything
Window = tuple[Span, Span]  # a weight's rows and columns


def part(tensor: Tensor, span: Span) -> Tensor:
    return tensor if span is None else tensor.narrow(-1, *span)


class LowRank(NamedTuple):
    """weight[rows, columns] += up @ down, for all the LoRAs on that window at once."""

    rows: Span
    columns: Span
    up: Tensor
    down: Tensor

    def add(self, y: Tensor, x: Tensor) -> None:
        routes.add_low_rank(part(y, self.rows), part(x, self.columns), self.down.to(x), self.up.to(x))

    def add_rows(self, y: Tensor, ids: Tensor) -> None:
        y += self.up[ids.to(self.up.device)].to(y) @ self.down.to(y)


class Kronecker(NamedTuple):
    """weight[rows, columns] += kron(outer, inner[-1] @ ... @ inner[0]), which is never formed."""

    rows: Span
    columns: Span
    outer: Tensor
    inner: tuple[Tensor, ...]

    def add(self, y: Tensor, x: Tensor) -> None:
        groups = part(x, self.columns).unflatten(-1, (self.outer.shape[1], -1))
        for factor in self.inner[:-1]:
            groups = F.linear(groups, factor.to(x))
        part(y, self.rows).add_(F.linear(self.outer.to(x) @ groups, self.inner[-1].to(x)).flatten(-2))


@dataclass(frozen=True, eq=False)
class Merge:
    """An entry of `weight_function`: ComfyUI's own arithmetic, in float32, on the copy that it is given."""

    key: str
    patches: Sequence[Patch]

    def __call__(self, weight: Tensor) -> Tensor:
        merged = weight.float()
        needs_base = any(_kind(patch) == "model_as_lora" for patch in self.patches)
        base = {self.key: [(merged.clone(),)]} if needs_base else None
        patched: Tensor = comfy.lora.calculate_weight(self.patches, merged, self.key, torch.float32, base)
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
    bias_function: tuple[Replace, ...] = ()
    branches: tuple[LowRank | Kronecker, ...] = ()
    nbytes: int = 0  # on the device


def _kind(patch: Patch) -> str | None:
    value = patch[1]
    return value[0] if isinstance(value, tuple) and isinstance(value[0], str) else None


def effective(patches: Sequence[Patch]) -> list[Patch]:
    """Without those that a merge node adds for blocks that it leaves alone."""
    return [p for p in patches if not (isinstance(p[1], list) and p[0] == 0 and p[2] == 1 and p[4] is None)]


def _window(patch: Patch) -> Window:
    offset = patch[3]
    if offset is None:
        return None, None
    return ((offset[1], offset[2]), None) if offset[0] == 0 else (None, (offset[1], offset[2]))


def _added_shape(adapter: Any) -> tuple[int, int] | None:
    """The shape of the matrix that the adapter adds, if that is all it does and a branch can stand for it."""
    if type(adapter) is LoRAAdapter:
        up, down, _, *extras = adapter.weights  # a middle factor, DoRA's norms, a new shape
        if all(extra is None for extra in extras) and up[0].numel() == len(down):
            return len(up), down[0].numel()
    elif type(adapter) is LoKrAdapter:
        w1, w2, _, w1_up, w1_down, w2_up, w2_down, *extras = adapter.weights  # a Tucker core, DoRA's norms
        if all(extra is None for extra in extras) and all(t.ndim in (0, 2) for t in weights.tensors_in(adapter)):
            outer = (len(w1_up), w1_down.shape[1]) if w1 is None else w1.shape
            inner = (len(w2_up), w2_down.shape[1]) if w2 is None else w2.shape
            return outer[0] * inner[0], outer[1] * inner[1]
    return None


def runs_beside(layer: Stored, patches: Sequence[Patch]) -> bool:
    """All or none: the order of the patches matters as soon as one of them does more than add."""

    def adds(patch: Patch) -> bool:
        _, adapter, strength_model, offset, function = patch
        if isinstance(layer, torch.nn.Embedding) and (offset is not None or type(adapter) is not LoRAAdapter):
            return False
        spans = zip(_window(patch), layer.weight.shape, strict=True)
        shape = tuple(size if span is None else min(span[1], size - span[0]) for span, size in spans)
        return bool(strength_model == 1 and function is None and _added_shape(adapter) == shape)

    return layer.takes_branches and all(map(adds, patches))


def _kronecker(patch: Patch, device: torch.device, dtype: torch.dtype) -> Kronecker:
    w1, w2, alpha, w1_up, w1_down, w2_up, w2_down = patch[1].weights[:7]
    rank = len(w2_down) if w2 is None else len(w1_down) if w1 is None else None
    outer = w1_up.float() @ w1_down.float() if w1 is None else w1.float()
    outer = outer * (patch[0] * (1 if alpha is None or rank is None else alpha / rank))
    inner = (w2_down, w2_up) if w2 is None else (w2,)
    return Kronecker(*_window(patch), outer.to(device, dtype), tuple(factor.to(device, dtype) for factor in inner))


def _low_rank(window: Window, patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> LowRank:
    ups, downs = [], []
    for strength, adapter, *_ in patches:
        up, down, alpha = adapter.weights[:3]
        scale = strength * (1 if alpha is None else alpha / len(down))
        ups.append((up.flatten(1).to(device).float() * scale).to(dtype))
        downs.append(down.flatten(1).to(device, dtype))
    return LowRank(*window, torch.cat(ups, 1), torch.cat(downs))


def _branches(patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> tuple[LowRank | Kronecker, ...]:
    windows: dict[Window, list[Patch]] = {}
    for patch in patches:
        if type(patch[1]) is LoRAAdapter:
            windows.setdefault(_window(patch), []).append(patch)
    return (
        *(_low_rank(window, stacked, device, dtype) for window, stacked in windows.items()),
        *(_kronecker(patch, device, dtype) for patch in patches if type(patch[1]) is LoKrAdapter),
    )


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
    return factors + (layer.bias.numel() * dtype.itemsize if bias_patches else 0)


def prepare(
    name: str,
    layer: Stored,
    patches: Sequence[Patch],
    bias_patches: Sequence[Patch],
    device: torch.device,
    dtype: torch.dtype,
) -> Prepared:
    ready = Prepared(nbytes=lasting_bytes(layer, patches, bias_patches, dtype))
    if bias_patches:
        bias = Merge(f"{name}.bias", bias_patches)(layer.bias.to(device, torch.float32, copy=True))
        ready = ready._replace(bias_function=(Replace(bias.to(dtype)),))
    if not patches:
        return ready
    if runs_beside(layer, patches):
        ready = ready._replace(branches=_branches(patches, device, dtype))
    else:
        patches = [_moved(patch, device) for patch in patches]
    return ready._replace(weight_function=(Merge(f"{name}.weight", patches),))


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
