"""Gives each tensor its type, from the preset, the user's rules and what the container can hold."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.encode.hessian import Hessian
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders.files import kinds
from comfy_nibble.ops import compute
from comfy_nibble.quantize import families, native, roles, selection, sources
from comfy_nibble.quantize.presets import FLOATS, GGUF, SAFETENSORS, Preset
from comfy_nibble.quantize.recipes import KEEP, Recipe, Rule
from comfy_nibble.quantize.selection import SMALL, is_linear
from comfy_nibble.quantize.sources import Source, Weight
from comfy_nibble.quantize.tensor_types import MEMORY, bits, fitting_blocks, holds, is_blocks

QUANTIZED, KEPT, LEFT_ALONE = "quantized", "kept", "left alone"

_HALF_RANGE = 2.0**-10, 65504.0  # peaks at which float16 neither overflows nor runs out of digits


class NothingToQuantizeError(NibbleError):
    """The output would be the source again."""


@dataclass(frozen=True)
class Step:
    weight: Weight
    type: str
    outcome: str
    importance: Tensor | None = None  # of each column, for the GGML encoders
    hessian: Hessian | None = None  # with one, they feed errors back

    @property
    def copies(self) -> bool:
        return self.type == self.weight.type and self.weight.stored is not None and self.weight.patch is None

    @property
    def is_folded(self) -> bool:
        """Its blocks run across its rows, so a GGUF stores it in another shape and notes the true one."""
        return is_blocks(self.type) and self.weight.shape[-1] % FORMATS[self.type].block_weights != 0

    @property
    def size(self) -> int:
        """Exact, but for the markers and the scales' padding in ComfyUI's own formats."""
        return self.weight.size if self.copies else math.ceil(self.weight.numel * bits(self.type) / 8)


@dataclass(frozen=True)
class Plan:
    source: Source
    preset: Preset
    recipe: Recipe
    container: str
    steps: list[Step]
    calibration: str | None = None  # its name
    device: torch.device = torch.device("cpu")  # for error feedback
    wanted: Mapping[Weight, str] = field(default_factory=dict)  # what the preset alone would quantize, and to what

    @property
    def size(self) -> int:
        return sum(step.size for step in self.steps)

    @property
    def label(self) -> str:
        """The preset's name, unless most weights are left in coarser types: then the commonest of those."""
        if self.recipe.size:
            return self.preset.name
        held = Counter[str]()
        for step in self.steps:
            if step.outcome == LEFT_ALONE and is_blocks(step.type) and bits(step.type) < bits(self.preset.type):
                held[step.type] += step.weight.numel
        matrices = sum(step.weight.numel for step in self.steps if step.outcome != KEPT)
        return held.most_common(1)[0][0] if 2 * held.total() > matrices else self.preset.name

    @property
    def error_share(self) -> float:
        """Tells `compute=auto` that the result has less error than its types suggest."""
        inherited = self.source.error_share if any(step.outcome == LEFT_ALONE for step in self.steps) else 1.0
        if not any(step.hessian for step in self.steps):
            return inherited
        blocks = [(FORMATS[s.type], s.weight.numel) for s in self.steps if is_blocks(s.type)]
        return min(inherited, compute.calibrated_share(blocks, bool(self.recipe.size)))


def make(source: Source, preset: Preset, recipe: Recipe | None = None, container: str | None = None) -> Plan:
    plan = _draft(source, preset, recipe, container)
    if not plan.recipe.size:
        _require_work(plan)
    return plan


def on_load(source: Source, preset: Preset) -> Plan:
    """A loader's `quantize` is there to save memory, so it takes in a checkpoint's large text encoders too."""
    if source.family.name == families.CLIP.name and preset.type not in FLOATS:
        raise NothingToQuantizeError(f"{source.name} is a CLIP, which is small and loses much. Use it as it is.")
    steps = {step.weight.name: step for part in sources.models_in(source) for step in _draft(part, preset).steps}
    plan = Plan(source, preset, Recipe(), preset.container, [steps[weight.name] for weight in source.weights])
    _require_work(plan)
    return plan


def _draft(source: Source, preset: Preset, recipe: Recipe | None = None, container: str | None = None) -> Plan:
    plan = Plan(source, preset, recipe or Recipe(), container or preset.container, [])
    _check_container(plan)
    wanted = selection.wanted_types(source, preset)
    if preset.type == "BF16" and plan.container == GGUF:
        wanted = _with_exact_edges(wanted)
    plan, decided = replace(plan, wanted=wanted), Counter[Rule]()
    for weight in source.weights:
        kind, forced = wanted.get(weight), preset.type in FLOATS
        if rule := next((rule for rule in plan.recipe.rules if _applies(rule, weight)), None):
            decided[rule] += 1
            kind, forced = None if rule.type == KEEP else rule.type, rule.type in FLOATS
        plan.steps.append(_step(plan, weight, kind, forced))
    for rule in plan.recipe.rules:
        if not decided[rule]:
            raise NibbleError(_idle(rule, source))
    return plan


def _with_exact_edges(wanted: dict[Weight, str]) -> dict[Weight, str]:
    """For a BF16 GGUF: see `_may_be_bytes`."""
    if not any(map(selection.in_a_block, wanted)):
        return wanted
    return {weight: kind if selection.in_a_block(weight) else "F32" for weight, kind in wanted.items()}


def alternatives(plan: Plan, types: Sequence[str]) -> dict[Weight, list[Step]]:
    """For each matrix that the preset decides, what asking for each of `types`, or for none, would give it."""
    free = (w for w in plan.wanted if not any(_applies(rule, w) for rule in plan.recipe.rules))
    return {
        w: list({s.type: s for s in (_step(plan, w, kind, False) for kind in (*types, None))}.values()) for w in free
    }


def _check_container(plan: Plan) -> None:
    for rule in plan.recipe.rules:
        if rule.type != KEEP and not holds(plan.container, rule.type):
            raise NibbleError(
                f"The rule {str(rule)!r} names a type that a {plan.container} file cannot hold. "
                "Use GGML types with a GGUF preset, and ComfyUI's own with a native one."
            )
    kind = plan.source.kind
    is_plain = plan.container == SAFETENSORS and (plan.preset.type in FLOATS or kind is kinds.CLIP_VISION)
    if kind.is_for_comfyuis_loader and not is_plain:
        raise NibbleError(
            f"{plan.source.name} is a {kind.name}, and no node loads one as {plan.preset.name} in a "
            f"{plan.container} file. Use it as it is. {kind.advice}"
        )
    names = (weight.name for weight in plan.source.weights)
    if plan.container == SAFETENSORS and any(re.match(r"(\w+\.)?blk\.\d", name) for name in names):
        raise NibbleError(
            f"{plan.source.name} has llama.cpp's names, which only a GGUF can keep. "
            "Choose a GGUF preset, or start from the model's safetensors file."
        )


def _applies(rule: Rule, weight: Weight) -> bool:
    """A rule wins wherever its type can hold the tensor."""
    if not weight.is_real or not rule.matches(weight.name):
        return False
    if rule.type in (KEEP, *FLOATS):
        return True
    if rule.type not in FORMATS:  # ComfyUI has its own formats for Linear layers only
        return len(weight.shape) == 2 and weight.role in (roles.Role.LINEAR, roles.Role.ROUTER)
    is_weight = len(weight.shape) > 1 and (weight.name.endswith("weight") or min(weight.shape[-2:]) >= roles.NARROW)
    return is_weight and weight.numel > 0 and fitting_blocks(rule.type, weight.numel) is not None


def _idle(rule: Rule, source: Source) -> str:
    if any(_applies(rule, weight) for weight in source.weights):
        return f"The rule {str(rule)!r} matches nothing that an earlier rule has not taken. Move it up, or remove it."
    examples = [weight.name for weight in source.weights if is_linear(weight)] or [source.weights[0].name]
    return (
        f"The rule {str(rule)!r} matches nothing in {source.name} that can have this type. "
        f"Correct its pattern: the names look like {examples[len(examples) // 2]!r}."
    )


def _step(plan: Plan, weight: Weight, kind: str | None, forced: bool) -> Step:
    stays = weight.stored is not None and weight.patch is None and holds(plan.container, weight.type)
    if kind in FLOATS:
        unreadable = kind == "BF16" and plan.container == GGUF and not is_linear(weight)
        return Step(weight, "F32", KEPT) if unreadable else Step(weight, kind, QUANTIZED)
    if kind is None and weight.inner is None and weight.is_quantized and is_linear(weight) and not (stays or forced):
        kind = "Q8_0" if plan.container == GGUF else None  # a checkpoint's FP8 text encoder, which GGUF cannot hold
    kind = kind and _fitting(plan, weight, kind)
    if stays and weight.is_quantized and not forced:
        is_matrix = weight.name.endswith("weight") and len(weight.shape) > 1
        if (is_matrix or plan.container != GGUF) and (kind is None or bits(weight.type) <= bits(kind)):
            return Step(weight, weight.type, LEFT_ALONE)
    return Step(weight, kind, QUANTIZED) if kind else Step(weight, precise(plan, weight), KEPT)


def _fitting(plan: Plan, weight: Weight, kind: str) -> str | None:
    """`kind`, or the nearest type that the weight's shape and its loaders allow."""
    if kind in FORMATS:
        return fitting_blocks(kind, weight.shape[-1]) or fitting_blocks(kind, weight.numel)
    if plan.container == SAFETENSORS and not (plan.source.family.scaled and weight.inner):
        return "F8_E5M2" if kind == "fp8_e5m2" else "F8_E4M3"
    is_narrowed = kind not in ("fp8_e4m3", "fp8_e5m2", "mxfp8", "int8")
    misleads = is_narrowed and (weight.width_is_read or families.WIDTH_IS_READ.search(weight.name))
    return kind if native.fits(kind, weight.shape) and not misleads else "fp8_e4m3"


def precise(plan: Plan, weight: Weight) -> str:
    """The type of a tensor that is not quantized. In a GGUF, one that other loaders read in its place."""
    small = len(weight.shape) < 2 or weight.numel < SMALL
    if plan.container != GGUF:
        if not weight.is_real or not (weight.is_quantized or (weight.patch and small)):
            return weight.type
        return "F32" if small else "F16" if plan.preset.type == "F16" else "BF16"
    if not weight.is_real:
        return _integer_type(weight)
    if weight.patch is None and weight.type == "F16":
        return weight.type
    if weight.patch is None and weight.type == "BF16" and _may_be_bytes(plan, weight):
        return weight.type
    if small:
        return "F32"
    peak = sources.peak(weight.read())
    return "F16" if not peak or _HALF_RANGE[0] <= peak <= _HALF_RANGE[1] else "F32"


def _may_be_bytes(plan: Plan, weight: Weight) -> bool:
    """ComfyUI-GGUF holds BF16 as bytes, and some models cast their inputs to the dtype of an outer Linear."""
    return is_linear(weight) and (weight.inner is None or (weight in plan.wanted and selection.in_a_block(weight)))


def _integer_type(weight: Weight) -> str:
    if weight.type == "C64":
        raise NibbleError(f"{weight.name!r} is complex, and a GGUF cannot hold that. Choose a native preset.")
    if weight.type in ("U8", "I8") and families.TOKENIZER.search(weight.name):
        return "I8"
    return "F32" if sources.peak(weight.read().double()) <= 1 << 24 else "I64"  # diffusers refuses integer types


def rescued(plan: Plan, step: Step) -> Step:
    """For a tensor whose values turn out to be beyond its type's range."""
    weight = step.weight
    wide = "F32" if weight.type != "BF16" or (plan.container == GGUF and not is_linear(weight)) else "BF16"
    return replace(step, type=weight.type if weight.type == "F16" else wide, outcome=KEPT, hessian=None)


def _require_work(plan: Plan) -> None:
    source = plan.source
    repacks = source.is_live or (plan.preset.type in FLOATS and source.file and source.file.container != plan.container)
    if any(step.weight.patch for step in plan.steps) or (repacks and plan.container != MEMORY):
        return
    if any(step.outcome == QUANTIZED and not step.copies for step in plan.steps):
        return
    if any(step.outcome != KEPT for step in plan.steps):
        cause = f"its matrices are already as small as {plan.preset.name} asks. Choose a smaller preset"
    else:
        cause = "it has no large matrices that this type can hold. Use it as it is"
    raise NothingToQuantizeError(f"{source.name} has nothing to quantize: {cause}.")
