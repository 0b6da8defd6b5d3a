"""Gives each tensor its type, from its name, shape and role. No model is built."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.encode import ENCODABLE
from comfy_nibble.kernels.encode.hessian import Hessian
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders import kinds
from comfy_nibble.loaders.stored import DTYPES
from comfy_nibble.ops import compute
from comfy_nibble.quantize import families, native, sources
from comfy_nibble.quantize.presets import FLOATS, GGUF, SAFETENSORS, Preset
from comfy_nibble.quantize.recipes import KEEP, Recipe, Rule
from comfy_nibble.quantize.sources import Source, Weight

MEMORY = "memory"  # the container that holds every type
QUANTIZED, KEPT, LEFT_ALONE = "quantized", "kept", "left alone"

_SMALL, _NARROW = 1 << 14, 32  # the fewest weights, and the shortest side, of a matrix worth quantizing
_HALF_RANGE = 2.0**-10, 65504.0  # peaks at which float16 neither overflows nor runs out of digits
# For rows that are not whole blocks of 256: the nearest type with blocks of 32 that is no coarser.
_SHORTER = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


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
            if step.outcome == LEFT_ALONE and step.type in FORMATS and bits(step.type) < bits(self.preset.type):
                held[step.type] += step.weight.numel
        matrices = sum(step.weight.numel for step in self.steps if step.outcome != KEPT)
        return held.most_common(1)[0][0] if 2 * held.total() > matrices else self.preset.name

    @property
    def error_share(self) -> float:
        """Tells `compute=auto` that the result has less error than its types suggest."""
        inherited = self.source.error_share if any(step.outcome == LEFT_ALONE for step in self.steps) else 1.0
        if not any(step.hessian for step in self.steps):
            return inherited
        blocks = [(FORMATS[s.type], s.weight.numel) for s in self.steps if s.type in FORMATS and s.type not in DTYPES]
        return min(inherited, compute.calibrated_share(blocks, bool(self.recipe.size)))


def bits(kind: str) -> float:
    if kind in FORMATS:
        return 8 * FORMATS[kind].block_bytes / FORMATS[kind].block_weights
    return 8 * DTYPES[kind].itemsize if kind in DTYPES else native.bits(kind)


def holds(container: str, kind: str) -> bool:
    if container == GGUF:
        return kind in FORMATS and FORMATS[kind].type_id is not None
    return container == MEMORY or kind in DTYPES or kind not in FORMATS


def is_linear(weight: Weight) -> bool:
    named = weight.name.endswith(".weight") and not families.NOT_LINEAR.search(f".{weight.name}")
    return named and weight.is_real and len(weight.shape) == 2 and min(weight.shape) >= _NARROW


def make(source: Source, preset: Preset, recipe: Recipe | None = None, container: str | None = None) -> Plan:
    plan = _draft(source, preset, recipe, container)
    if not plan.recipe.size:
        _require_work(plan)
    return plan


def on_load(source: Source, preset: Preset) -> Plan:
    """A loader's `quantize` is there to save memory, so it takes in a checkpoint's large text encoders too."""
    steps = {step.weight.name: step for part in sources.models_in(source) for step in _draft(part, preset).steps}
    plan = Plan(source, preset, Recipe(), preset.container, [steps[weight.name] for weight in source.weights])
    _require_work(plan)
    return plan


def _draft(source: Source, preset: Preset, recipe: Recipe | None = None, container: str | None = None) -> Plan:
    plan = Plan(source, preset, recipe or Recipe(), container or preset.container, [])
    _check_container(plan)
    wanted, decided = _wanted(plan), Counter[Rule]()
    for weight in source.weights:
        kind, forced = wanted.get(weight), preset.type in FLOATS
        if rule := next((rule for rule in plan.recipe.rules if _applies(rule, weight, source)), None):
            decided[rule] += 1
            kind, forced = None if rule.type == KEEP else rule.type, rule.type in FLOATS
        plan.steps.append(_step(plan, weight, kind, forced))
    for rule in plan.recipe.rules:
        if not decided[rule]:
            raise NibbleError(_idle(rule, source))
    return plan


def alternatives(plan: Plan, types: Sequence[str]) -> dict[Weight, list[Step]]:
    """For each matrix that the preset decides, what asking for each of `types`, or for none, would give it."""
    free = (w for w in _wanted(plan) if not any(_applies(rule, w, plan.source) for rule in plan.recipe.rules))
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
    names = (weight.name for weight in plan.source.weights)
    if plan.container == SAFETENSORS and any(re.match(r"(\w+\.)?blk\.\d", name) for name in names):
        raise NibbleError(
            f"{plan.source.name} has llama.cpp's names, which only a GGUF can keep. "
            "Choose a GGUF preset, or start from the model's safetensors file."
        )


def _is_table(weight: Weight, source: Source) -> bool:
    is_matrix = len(weight.shape) == 2 and weight.is_real
    return source.kind is kinds.TEXT_ENCODER and is_matrix and bool(families.TOKEN_TABLE.search(weight.name))


def _wanted(plan: Plan) -> dict[Weight, str]:
    """The preset's type for each matrix that it quantizes."""
    source, preset, family = plan.source, plan.preset, plan.source.family
    if preset.type in FLOATS:
        return {weight: preset.type for weight in source.weights if weight.inner and is_linear(weight)}
    names = {w: w.inner for w in source.weights if w.inner and is_linear(w) and w.numel >= _SMALL}
    inside = {w: name for w, name in names.items() if families.IN_A_BLOCK.search(name)}
    inside = inside or {w: name for w, name in names.items() if not families.AT_AN_EDGE.search(name)}
    blocks = {w: int(found[1]) for w, name in inside.items() if (found := re.match(rf"{family.ends}\.(\d+)", name))}
    ends = {0, max(blocks.values(), default=0)}
    wanted = {}
    for weight, name in inside.items():
        roles = [role for role, pattern in families.ROLES.items() if pattern.search(name)]
        roles += ["end"] * (blocks.get(weight) in ends)
        if not re.search(family.keep, name) and not families.CONTROL_OUTPUT.search(name):
            wanted[weight] = max((preset.roles.get(role, preset.type) for role in roles), key=bits, default=preset.type)
    if preset.container == GGUF:  # an eighth of some text encoders, and too much to leave in 16 bits
        wanted |= {w: max("Q6_K", preset.type, key=bits) for w in source.weights if _is_table(w, source)}
    return wanted


def _applies(rule: Rule, weight: Weight, source: Source) -> bool:
    if not weight.is_real or not rule.matches(weight.name):
        return False
    return rule.type in (KEEP, *FLOATS) or is_linear(weight) or (rule.type in ENCODABLE and _is_table(weight, source))


def _idle(rule: Rule, source: Source) -> str:
    if any(_applies(rule, weight, source) for weight in source.weights):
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
        is_matrix = weight.name.endswith("weight") and len(weight.shape) in (2, 3)
        if (is_matrix or plan.container != GGUF) and (kind is None or bits(weight.type) <= bits(kind)):
            return Step(weight, weight.type, LEFT_ALONE)
    return Step(weight, kind, QUANTIZED) if kind else Step(weight, precise(plan, weight), KEPT)


def _fitting(plan: Plan, weight: Weight, kind: str) -> str | None:
    """`kind`, or the nearest type that the weight's shape and its loaders allow."""
    if kind in FORMATS:
        choices = (kind, _SHORTER.get(kind, kind))
        return next((name for name in choices if weight.shape[-1] % FORMATS[name].block_weights == 0), None)
    if plan.container == SAFETENSORS and not (plan.source.family.scaled and weight.inner):
        return "F8_E5M2" if kind == "fp8_e5m2" else "F8_E4M3"
    narrowed = kind not in ("fp8_e4m3", "fp8_e5m2", "mxfp8", "int8") and families.WIDTH_IS_READ.search(weight.name)
    return kind if native.fits(kind, weight.shape) and not narrowed else "fp8_e4m3"


def precise(plan: Plan, weight: Weight) -> str:
    """The type of a tensor that is not quantized. In a GGUF, one that other loaders read in its place."""
    small = len(weight.shape) < 2 or weight.numel < _SMALL
    if plan.container != GGUF:
        if not weight.is_real or not (weight.is_quantized or (weight.patch and small)):
            return weight.type
        return "F32" if small else "F16" if plan.preset.type == "F16" else "BF16"
    if not weight.is_real:
        return _integer_type(weight)
    if weight.patch is None and (weight.type == "F16" or (weight.type == "BF16" and is_linear(weight))):
        return weight.type
    if small:
        return "F32"
    peak = sources.peak(weight.read())
    return "F16" if not peak or _HALF_RANGE[0] <= peak <= _HALF_RANGE[1] else "F32"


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
        cause = "it has no large Linear weights in rows of whole blocks. Use it as it is"
    raise NothingToQuantizeError(f"{source.name} has nothing to quantize: {cause}.")
