"""Which of a recipe's rules decides each tensor."""

from collections.abc import Sequence

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.quantize.presets import FLOATS
from comfy_nibble.quantize.recipes import KEEP, Rule
from comfy_nibble.quantize.roles import NARROW, Role
from comfy_nibble.quantize.selection import is_linear
from comfy_nibble.quantize.sources import Source, Weight
from comfy_nibble.quantize.tensor_types import fitting_blocks


def first_for(weight: Weight, rules: Sequence[Rule]) -> Rule | None:
    return next((rule for rule in rules if _applies(rule, weight)), None)


def decided(source: Source, rules: Sequence[Rule]) -> dict[Weight, Rule]:
    """Raises for a rule that decides nothing: it is most likely mistyped."""
    found = {}
    for weight in source.weights:
        if rule := first_for(weight, rules):
            found[weight] = rule
    used = set(found.values())
    for rule in rules:
        if rule not in used:
            raise NibbleError(_why_idle(rule, source))
    return found


def _applies(rule: Rule, weight: Weight) -> bool:
    """A rule wins wherever its type can hold the tensor."""
    if not weight.is_real or not rule.matches(weight.name):
        return False
    if rule.type in (KEEP, *FLOATS):
        return True
    if rule.type not in FORMATS:  # ComfyUI has its own formats for Linear layers only
        return len(weight.shape) == 2 and weight.role in (Role.LINEAR, Role.ROUTER)
    if len(weight.shape) < 2 or weight.numel == 0:
        return False
    is_weight = weight.name.endswith("weight") or min(weight.shape[-2:]) >= NARROW
    return is_weight and fitting_blocks(rule.type, weight.numel) is not None


def _why_idle(rule: Rule, source: Source) -> str:
    if any(_applies(rule, weight) for weight in source.weights):
        return f"The rule {str(rule)!r} matches nothing that an earlier rule has not taken. Move it up, or remove it."
    examples = [weight.name for weight in source.weights if is_linear(weight)] or [source.weights[0].name]
    return (
        f"The rule {str(rule)!r} matches nothing in {source.name} that can have this type. "
        f"Correct its pattern: the names look like {examples[len(examples) // 2]!r}."
    )
