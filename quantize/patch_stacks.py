"""Everything that changes a MODEL's weights, as patches to bake in. What cannot be baked is refused."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops import weights
from comfy_nibble.ops.host import adapters, injections, patch_history
from comfy_nibble.ops.host.adapters import Patch
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.ops.patcher.model_patcher import UNMATCHED, PackedPatcher
from comfy_nibble.ops.patches import fitting, preparing
from comfy_nibble.quantize.sources import Weight

PREFIX = "diffusion_model."
Stacks = dict[str, list[Patch]]


def patched(weight: Weight, key: str, stack: Sequence[Patch]) -> Weight:
    stack = preparing.effective(stack)
    if not stack or not weight.is_real:
        return weight
    problem = f"A LoRA or merge does not fit {key!r}, of shape {weight.shape}. Use one made for this model."
    try:
        stack, misfits = fitting.fitted(key, weight.shape, stack)
    except (RuntimeError, ValueError, IndexError) as error:  # ComfyUI lets some mismatches through
        raise NibbleError(problem) from error
    if misfits:
        raise NibbleError(problem)
    shape = adapters.shape_after(key, weight.shape, stack)
    return replace(weight, shape=shape, patch=partial(_merged, key, stack))


def _merged(key: str, stack: Sequence[Patch], values: Tensor) -> Tensor:
    weights.require_unchanged(adapters.tensors_in(stack))
    return preparing.Merge(key, stack)(values)


def to_save(patcher: ModelPatcher) -> Stacks:
    if has_unmatched_lora(patcher):
        raise NibbleError(
            "A LoRA on this model matches no layer of it, so the file would not hold it. "
            "Use a LoRA made for this model, or bypass its node."
        )
    if patch_history.has_run_time_patches(patcher):
        raise _unsavable("a hook LoRA or a weight wrapper")
    stacks = {key: list(stack) for key, stack in patcher.patches.items()}
    for key, patch in _replaced(patcher):
        stacks.setdefault(key, []).insert(0, patch)
    for key, patch in _bypassed(patcher):
        stacks.setdefault(key, []).append(patch)
    return stacks


def unsaved(patcher: ModelPatcher) -> list[str]:
    """Object patches that change how the diffusion model runs, and not its weights."""
    others = [key for key, value in patcher.object_patches.items() if not isinstance(value, Tensor)]
    return [key for key in others if key.startswith(PREFIX)]


def _unsavable(what: str) -> NibbleError:
    return NibbleError(
        f"This model has {what}, which a file cannot hold. Use Load LoRA instead, or add it after loading the file."
    )


def _replaced(patcher: ModelPatcher) -> Iterator[tuple[str, Patch]]:
    """Object patches that put other weights in."""
    own = patcher.model.state_dict().keys()
    for key, value in patcher.object_patches.items():
        if not key.startswith(PREFIX.rstrip(".")):
            continue
        if isinstance(value, Tensor) and key in own:
            yield key, Patch(1.0, ("set", (value,)))
        elif isinstance(value, Tensor) or (isinstance(value, torch.nn.Module) and value.state_dict()):
            raise _unsavable(f"a patch that replaces {key!r}")


def _bypassed(patcher: ModelPatcher) -> Iterator[tuple[str, Patch]]:
    """A bypass LoRA adds its plain product to the output. Other adapters differ from their merged form there."""
    for key, added in injections.of(patcher).items():
        for injection in added:
            yield from _bypass_patches(key, injection)


def _bypass_patches(key: str, injection: injections.Injection) -> Iterator[tuple[str, Patch]]:
    bypassed = injections.bypass_adapters(injection)
    if bypassed is None:
        raise _unsavable(f"the injection {key!r}")
    for name, (adapter, strength) in bypassed.items():
        if not adapters.is_plain_lora(adapter):
            raise _unsavable("a bypass adapter that is not a plain LoRA")
        yield f"{name}.weight", Patch(strength, adapter)


def has_unmatched_lora(patcher: ModelPatcher) -> bool:
    """Our patcher notes it. ComfyUI's does not, so its history is read."""
    if isinstance(patcher, PackedPatcher):
        return bool(patcher.get_attachment(UNMATCHED))
    return patch_history.was_patched_in_vain(patcher)
