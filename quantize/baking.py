"""Measures what is lost of a small change to a quantized weight, which rounds back to where it was."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.mapped import watching
from comfy_nibble.quantize import encoding, plans, presets, sources
from comfy_nibble.quantize.plans import Plan
from comfy_nibble.quantize.tensor_types import bits

LEAST_SHARE = 0.9
_SAMPLED_LAYERS = 24
_SAMPLED_WEIGHTS = 1 << 20  # of each
_FEWEST_ROWS = 32
_FINER = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")


class _ChangedRows(NamedTuple):
    before: Tensor
    after: Tensor
    peak_before: float  # of the whole matrix
    peak_after: float


@watching.in_use()
def require_kept(plan: Plan, tick: Callable[[], object]) -> float | None:
    """The share of the baked change that survives, or None if no changed weight was quantized before."""
    samples = _samples(plan, tick)
    if not samples:
        return None
    share = _share(plan, samples)
    if share >= LEAST_SHARE:
        return share
    if better := _preset_that_keeps(plan, samples):
        advice = f"Choose {better}, which keeps it, or start"
    else:
        advice = "Apply the LoRA when you sample, or start"
    raise NibbleError(
        f"{plan.source.name} is already quantized, and {plan.preset.name} would keep only {max(share, 0):.0%} of the "
        f"LoRA or merge and round the rest away. {advice} from the model's 16-bit file."
    )


def _samples(plan: Plan, tick: Callable[[], object]) -> dict[int, _ChangedRows]:
    """By the number of their step."""
    changed = [number for number, step in enumerate(plan.steps) if step.weight.patch and step.weight.is_quantized]
    stride = max(1, math.ceil(len(changed) / _SAMPLED_LAYERS))
    samples = {}
    for number in changed[::stride]:
        tick()
        weight = plan.steps[number].weight
        before = weight.unpatched()
        after = weight.values()
        is_comparable = before.shape == after.shape and before.ndim == 2 and after.isfinite().all()
        if is_comparable and not before.equal(after):
            every = max(1, min(before.numel() // _SAMPLED_WEIGHTS, len(before) // _FEWEST_ROWS))
            samples[number] = _ChangedRows(
                before[::every].clone(), after[::every].clone(), sources.peak(before), sources.peak(after)
            )
    return samples


def _preset_that_keeps(plan: Plan, samples: dict[int, _ChangedRows]) -> str | None:
    for preset in map(presets.preset_named, _FINER):
        is_finer = bits(preset.type) > bits(plan.preset.type)
        if is_finer and _share(plans.make(plan.source, preset), samples) >= LEAST_SHARE:
            return preset.name
    return None


def _share(plan: Plan, samples: dict[int, _ChangedRows]) -> float:
    kept = whole = 0.0
    for number, rows in samples.items():
        kind = plan.steps[number].type
        old = encoding.round_trip(kind, rows.before, rows.peak_before, plan.source.host_formats)
        new = encoding.round_trip(kind, rows.after, rows.peak_after, plan.source.host_formats)
        # Coarse types shrink everything a little, which is no loss of the change.
        gain = _dot(old, rows.before) / _dot(rows.before, rows.before) if old.any() else 1.0
        change = rows.after - rows.before
        kept += _dot(new - old, change) / gain
        whole += _dot(change, change)
    return kept / whole if whole else 1.0


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten().double(), second.flatten().double()))
