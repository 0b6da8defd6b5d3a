"""Which patches fit a weight. ComfyUI only logs one that does not, each time that it meets it, and goes on."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import (
    BOFTAdapter,
    GLoRAAdapter,
    LoHaAdapter,
    LoKrAdapter,
    LoRAAdapter,
    OFTAdapter,
    WeightAdapterBase,
)

from comfy_nibble.ops.patches.branches import Patch, has_no_rank

_FACTORED = (LoRAAdapter, LoHaAdapter, LoKrAdapter)
_ROTATIONS = (OFTAdapter, BOFTAdapter)
_NEED_ONLY_SHAPES = (*_FACTORED, *_ROTATIONS, GLoRAAdapter)
_ALPHA = 2  # its place in an adapter's `weights`
_NEW_SHAPE = 5  # in a LoRA's
_NOTHING = ("diff", (torch.zeros(()),))


def _with(adapter: Any, place: int, item: float | None) -> Any:
    changed = copy.copy(adapter)
    changed.weights = (*adapter.weights[:place], item, *adapter.weights[place + 1 :])
    return changed


def _usable(value: Any) -> Any:
    """ComfyUI divides alpha by the rank, even if that is 0."""
    return _with(value, _ALPHA, None) if type(value) in _FACTORED and has_no_rank(value) else value


def usable(values: dict[Any, Any]) -> dict[Any, Any]:
    """The same patches, in a form that ComfyUI's arithmetic takes."""
    return {key: _usable(value) for key, value in values.items()}


def _shape_after(key: str, shape: Sequence[int], patches: Sequence[Patch]) -> tuple[int, ...]:
    return tuple(comfy.lora.calculate_shape(patches, torch.empty(tuple(shape), device="meta"), key))


def _fits(key: str, shape: Sequence[int], patch: Patch) -> bool:
    """By result: whether ComfyUI's arithmetic writes to a stand-in for the weight. If not, ComfyUI logs why."""
    _, value, _, offset, function = patch
    shape = _shape_after(key, shape, [patch])
    if isinstance(value, list):  # another model's weight, and its patches
        value = (torch.empty(_shape_after(key, value[0][0].shape, value[1:]), device="meta"),)
    elif type(value) is LoRAAdapter:
        value = _with(value, _NEW_SHAPE, None)  # or it would write to a padded copy
    elif type(value) in _ROTATIONS and value.weights[_ALPHA]:
        value = _with(value, _ALPHA, 0)  # or it would compare a norm with it
    needs_numbers = isinstance(value, WeightAdapterBase) and type(value) not in _NEED_ONLY_SHAPES
    with torch.inference_mode(False):  # only an ordinary tensor counts the writes to it
        stand_in = torch.empty(shape, device="cpu" if needs_numbers else "meta").fill_(1)
    writes = stand_in._version
    trial = (1.0, value, 1.0, offset, function)
    result = comfy.lora.calculate_weight([trial], stand_in, key, torch.float32, {key: [(stand_in,)]})
    return result is not stand_in or stand_in._version > writes


def fitted(key: str, shape: Sequence[int], patches: Sequence[Patch]) -> tuple[list[Patch], int]:
    """Patches that give ComfyUI's result without its complaints, and the number that did not fit."""
    kept: list[Patch] = []
    misfits = 0
    for strength, value, strength_model, offset, function in patches:
        if isinstance(value, list):
            inner, inner_misfits = fitted(key, value[0][0].shape, value[1:])
            value = [value[0], *inner]
            misfits += inner_misfits
        patch = (strength, _usable(value), strength_model, offset, function)
        if _fits(key, _shape_after(key, shape, kept), patch):
            kept.append(patch)
            continue
        misfits += 1
        if strength_model != 1:  # ComfyUI scales the weight all the same
            kept.append((0.0, _NOTHING, strength_model, offset, None))
    return kept, misfits


class Verdicts:
    """One patcher's, so that each patch is tried, and complained of, once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Patch, list[Patch]]] = {}

    def forget_all_but(self, stacks: Iterable[Sequence[Patch]]) -> None:
        """A hook's patches last for one run."""
        lasting = {id(patch[1]) for stack in stacks for patch in stack}
        self._known = {identity: known for identity, known in self._known.items() if id(known[0][1]) in lasting}

    def fitted(self, key: str, shape: Sequence[int], patch: Patch) -> list[Patch]:
        strength, value, strength_model, offset, function = patch
        identity = (key, id(value), strength_model, offset, id(function))  # a hook's strength follows its schedule
        if identity not in self._known:
            kept, _ = fitted(key, shape, [patch])
            self._known[identity] = patch, kept  # `patch` keeps the ids from being reused
        kept = self._known[identity][1]
        return [each if each[1] is _NOTHING else (strength, *each[1:]) for each in kept]
