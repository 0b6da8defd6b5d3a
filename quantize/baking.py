"""Measures what is lost of a small change to a quantized weight, which rounds back to where it was."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.mapped import watching
from comfy_nibble.quantize import encoding, plans, presets, sources
from comfy_nibble.quantize.plans import Plan
from comfy_nibble.quantize.tensor_types import bits

LEAST_SHARE = 0.9
_LAYERS, _WEIGHTS = 24, 1 << 20  # the sample
_FINER = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")

Sample = tuple[Tensor, Tensor, float, float]  # rows before and after the change, and each whole matrix's peak


@watching.in_use()
def require_kept(plan: Plan, tick: Callable[[], object]) -> float | None:
    """The share of the baked change that survives, or None if no changed weight was quantized before."""
    changed = [(i, s.weight) for i, s in enumerate(plan.steps) if s.weight.patch and s.weight.is_quantized]
    samples = {}
    for index, weight in changed[:: math.ceil(len(changed) / _LAYERS) or 1]:
        tick()
        before, after = weight.unpatched(), weight.values()
        if before.shape == after.shape and before.ndim == 2 and after.isfinite().all() and not before.equal(after):
            every = max(1, min(before.numel() // _WEIGHTS, len(before) // 32))
            samples[index] = before[::every].clone(), after[::every].clone(), sources.peak(before), sources.peak(after)
    if not samples:
        return None
    if (share := _share(plan, samples)) >= LEAST_SHARE:
        return share
    finer = (presets.preset_named(name) for name in _FINER)
    tried = (plans.make(plan.source, preset) for preset in finer if bits(preset.type) > bits(plan.preset.type))
    better = next((other.preset.name for other in tried if _share(other, samples) >= LEAST_SHARE), None)
    advice = f"Choose {better}, which keeps it, or start" if better else "Apply the LoRA when you sample, or start"
    raise NibbleError(
        f"{plan.source.name} is already quantized, and {plan.preset.name} would keep only {max(share, 0):.0%} of the "
        f"LoRA or merge and round the rest away. {advice} from the model's 16-bit file."
    )


def _share(plan: Plan, samples: dict[int, Sample]) -> float:
    kept = whole = 0.0
    for index, (before, after, peak_before, peak_after) in samples.items():
        kind, change = plan.steps[index].type, after - before
        old, new = encoding.round_trip(kind, before, peak_before), encoding.round_trip(kind, after, peak_after)
        gain = _dot(old, before) / _dot(before, before) if old.any() else 1.0  # coarse types shrink everything a little
        kept, whole = kept + _dot(new - old, change) / gain, whole + _dot(change, change)
    return kept / whole if whole else 1.0


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten().double(), second.flatten().double()))
