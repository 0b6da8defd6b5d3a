"""What a run did, or would do, in a few lines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.stored import listed
from comfy_nibble.loaders.units import as_size
from comfy_nibble.quantize import plans
from comfy_nibble.quantize.encoding import Done
from comfy_nibble.quantize.plans import Plan, Step

_WORST = 5


@dataclass(frozen=True)
class Report:
    plan: Plan
    done: list[Done]
    share: float | None = None  # of the baked change, where the source was already quantized

    @property
    def label(self) -> str:
        return self.plan.label

    def require_size(self, size: int) -> None:
        """A size target is planned from a few rows of each tensor, which can miss a value that its type cannot hold."""
        if size > self.plan.recipe.size > 0:
            names = listed([done.step.weight.name for done in self.done if done.out_of_range])
            raise NibbleError(
                f"{names} had to stay in high precision, which takes {self.plan.source.name} over its size target. "
                "Add the rule `NAME = keep` for each, and the other tensors will make room."
            )

    def __str__(self) -> str:
        lines = summary(self.plan, [done.step for done in self.done])
        if names := [done.step.weight.name for done in self.done if done.out_of_range]:
            lines.append(f"Kept because their values are too large or too small for the preset: {listed(names)}.")
        if self.share is not None:
            lines.append(f"The new types keep {min(self.share, 1):.0%} of what was baked in.")
        if worst := sorted((done for done in self.done if done.error), key=lambda done: -done.error)[:_WORST]:
            lines.append("Largest relative errors (RMS):")
            lines += [f"  {done.error:7.2%}  {done.step.type:8} {done.step.weight.name!r}" for done in worst]
        return "\n".join(lines)


def summary(plan: Plan, steps: Sequence[Step]) -> list[str]:
    source, preset = plan.source, plan.preset
    before, after = sum(step.weight.size for step in steps), sum(step.size for step in steps)
    lines = [f"{source.name} ({source.family.name}) to {plan.label}: {as_size(before)} -> {as_size(after)}"]
    titles = {
        plans.QUANTIZED: "Quantized",
        plans.KEPT: "Kept in high precision",
        plans.LEFT_ALONE: f"Left alone, already as small as {preset.name} asks",
    }
    for outcome, title in titles.items():
        if types := Counter(step.type for step in steps if step.outcome == outcome):
            counts = ", ".join(f"{count} {kind}" for kind, count in types.most_common())
            lines.append(f"{title}: {types.total()} tensors ({counts})")
    changed = [step for step in steps if step.outcome == plans.QUANTIZED and not step.copies]
    if again := sum(step.weight.is_quantized and plans.bits(step.type) < 16 for step in changed):
        lines.append(f"{again} tensors were already quantized, so two errors add up. A 16-bit source gives less.")
    if any(step.type.startswith("F8") for step in changed):
        lines.append("ComfyUI's own loader ignores scales in this kind of model, so it is written as plain FP8.")
    if source.baked:
        lines.append(f"Baked in: {', '.join(source.baked)}")
    return [*lines, *source.notes]


def preview(plan: Plan) -> str:
    """Each tensor's type, then the summary."""
    rows = [f"{s.weight.type:>10} -> {s.type:8} {s.size:>14,}  {s.weight.name!r}" for s in plan.steps]
    return "\n".join([*rows, *summary(plan, plan.steps)])
