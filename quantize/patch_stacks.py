"""Everything that changes a MODEL's weights, as patches to bake in. What cannot be baked is refused."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.building import rebinding
from comfy_nibble.ops import weights
from comfy_nibble.ops.patcher.model_patcher import UNMATCHED, Patcher
from comfy_nibble.ops.patches import fitting, preparing
from comfy_nibble.ops.patches.preparing import Patch
from comfy_nibble.quantize.sources import Weight

PREFIX = "diffusion_model."
Stacks = dict[str, list[Patch]]


def patched(weight: Weight, key: str, stack: Sequence[Patch]) -> Weight:
    if not (stack := preparing.effective(stack)) or not weight.is_real:
        return weight
    problem = f"A LoRA or merge does not fit {key!r}, of shape {weight.shape}. Use one made for this model."
    try:
        stack, misfits = fitting.fitted(key, weight.shape, stack)
    except (RuntimeError, ValueError, IndexError) as error:  # ComfyUI lets some mismatches through
        raise NibbleError(problem) from error
    if misfits:
        raise NibbleError(problem)
    shape = comfy.lora.calculate_shape(stack, torch.empty(weight.shape, device="meta"), key)
    return replace(weight, shape=tuple(shape), patch=partial(_merged, key, stack))


def _merged(key: str, stack: Sequence[Patch], values: Tensor) -> Tensor:
    weights.require_unchanged(weights.tensors_in(stack))
    return preparing.Merge(key, stack)(values)


def to_save(patcher: Any) -> Stacks:
    if has_unmatched_lora(patcher):
        raise NibbleError(
            "A LoRA on this model matches no layer of it, so the file would not hold it. "
            "Use a LoRA made for this model, or bypass its node."
        )
    if any(patcher.hook_patches.values()) or patcher.weight_wrapper_patches:
        raise _unsavable("a hook LoRA or a weight wrapper")
    stacks = {key: list(stack) for key, stack in patcher.patches.items()}
    for key, patch in _replaced(patcher):
        stacks.setdefault(key, []).insert(0, patch)
    for key, patch in _bypassed(patcher):
        stacks.setdefault(key, []).append(patch)
    return stacks


def unsaved(patcher: Any) -> list[str]:
    """Object patches that change how the diffusion model runs, and not its weights."""
    return [k for k, value in patcher.object_patches.items() if k.startswith(PREFIX) and not isinstance(value, Tensor)]


def _unsavable(what: str) -> NibbleError:
    return NibbleError(
        f"This model has {what}, which a file cannot hold. Use Load LoRA instead, or add it after loading the file."
    )


def _replaced(patcher: Any) -> Iterator[tuple[str, Patch]]:
    """Object patches that put other weights in."""
    own = patcher.model.state_dict().keys()
    for key, value in patcher.object_patches.items():
        if not key.startswith(PREFIX[:-1]):
            continue
        if isinstance(value, Tensor) and key in own:
            yield key, (1.0, ("set", (value,)), 1.0, None, None)
        elif isinstance(value, Tensor) or (isinstance(value, torch.nn.Module) and value.state_dict()):
            raise _unsavable(f"a patch that replaces {key!r}")


def _bypassed(patcher: Any) -> Iterator[tuple[str, Patch]]:
    """A bypass LoRA adds its plain product to the output. Other adapters differ from their merged form there."""
    for key, injections in patcher.injections.items():
        for bypass in map(rebinding.bypass_of, injections):
            if bypass is None:
                raise _unsavable(f"the injection {key!r}")
            for name, (adapter, strength) in bypass.adapters.items():
                if type(adapter) is not LoRAAdapter or any(extra is not None for extra in adapter.weights[3:]):
                    raise _unsavable("a bypass adapter that is not a plain LoRA")
                yield f"{name}.weight", (strength, adapter, 1.0, None, None)


def has_unmatched_lora(patcher: Any) -> bool:
    """Our patcher notes it. Of ComfyUI's, all that shows is a clone whose patches are new in name only."""
    if isinstance(patcher, Patcher):
        return bool(patcher.get_attachment(UNMATCHED))
    while (parent := patcher.parent) is not None:
        if patcher.patches_uuid != parent.patches_uuid and _census(patcher) == _census(parent):
            return True
        patcher = parent
    return False


def _census(patcher: Any) -> tuple[object, ...]:
    """What ComfyUI draws a new `patches_uuid` for."""
    tables = (patcher.patches, patcher.hook_patches, patcher.weight_wrapper_patches)
    counts = [sum(map(len, table.values())) for table in tables]
    return counts, patcher.force_cast_weights, patcher.object_patches.get("manual_cast_dtype")
