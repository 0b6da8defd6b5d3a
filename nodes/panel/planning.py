"""What quantizing will give, from the quantizer's own plans, made without reading a weight."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders.files import kinds, open_model_file
from comfy_nibble.nodes.panel import contents
from comfy_nibble.nodes.panel.contents import Contents
from comfy_nibble.nodes.panel.own_randomness import OwnRandomness
from comfy_nibble.nodes.panel.remembering import Stamped, remembered
from comfy_nibble.ops import compute
from comfy_nibble.ops.host import native_formats
from comfy_nibble.quantize import built_model, cache, plans, presets, proven_formats, selection, sources, tuning
from comfy_nibble.quantize.plans import Plan
from comfy_nibble.quantize.recipes import Recipe
from comfy_nibble.quantize.sources import Source, Weight
from comfy_nibble.quantize.tensor_steps import Step
from comfy_nibble.quantize.tensor_types import MEMORY, is_blocks


class Door(enum.Enum):
    ON_LOAD = enum.auto()
    FILE = enum.auto()
    IN_MEMORY = enum.auto()
    SAVING = enum.auto()


@dataclass(frozen=True)
class Job:
    door: Door
    preset: str
    recipe: Recipe = Recipe()
    is_calibrated: bool = False
    bakes_patches: bool = False  # which layers they touch is not known, so all count


@dataclass(frozen=True)
class Planned:
    contents: Contents
    uses_calibration: bool
    is_a_limit: bool  # the result may be smaller


@remembered
def of_file(file: Stamped, job: Job) -> Planned | None:
    """None if a loader will load the file as it is."""
    plan = _plan(_source(file), job)
    return _planned(plan, job) if plan else None


@remembered
def of_model(files: tuple[Stamped, ...], on_load: Job | None, jobs: tuple[Job, ...]) -> Planned:
    """After a loader has made a MODEL of a file and any add-on, and each job has been done to that."""
    first, *add_ons = (_after(_source(file), on_load) for file in files)
    model = sources.diffusion_model_in(first)
    by_name = {weight.inner: weight for each in (*add_ons, model) for weight in each.weights if weight.inner}
    model = replace(model, weights=[weight.named(name) for name, weight in by_name.items()])
    for job in jobs[:-1]:
        model = _after(model, job)
    plan = _plan(model, jobs[-1])
    assert plan
    return _planned(plan, jobs[-1])


@remembered
def sizes_on_load(file: Stamped, names: tuple[str, ...]) -> dict[str, int]:
    """What would be resident of the file in each of these presets."""
    source = _examined(_source(file))
    sizes = {}
    for name in names:
        plan = cache.worthwhile_plan(source, presets.preset_named(name))
        held = plan.steps if plan else ()
        as_it_is = sum(weight.size for weight in source.weights if _is_resident(weight, source))
        sizes[name] = sum(step.size for step in held if _is_resident(step.weight, source)) or as_it_is
    return sizes


def _source(file: Stamped) -> Source:
    """A plan reads a weight only to see whether float16 can hold it, as it nearly always can. Zeros say so."""
    source = sources.of_file(open_model_file(file.path), native_formats.registered_formats())
    source = built_model.with_comfyuis_names(source)
    return replace(source, weights=[replace(weight, read=lambda: torch.zeros(1)) for weight in source.weights])


def _examined(source: Source) -> Source:
    with OwnRandomness():
        return built_model.examined(source)


def _plan(source: Source, job: Job) -> Plan | None:
    preset = presets.preset_named(job.preset, proven_formats.names())
    source = _examined(replace(source, is_live=job.door is Door.SAVING))
    if job.door is Door.ON_LOAD:
        return cache.worthwhile_plan(source, preset)
    if job.bakes_patches:
        source = replace(source, weights=[_patched(weight) for weight in source.weights])
    container = MEMORY if job.door is Door.IN_MEMORY else None
    return plans.make(source, tuning.preset_for(preset, job.recipe), job.recipe, container)


def _patched(weight: Weight) -> Weight:
    is_likely = selection.is_linear(weight) and selection.in_a_block(weight)
    return replace(weight, patch=torch.clone) if is_likely else weight


def _after(source: Source, job: Job | None) -> Source:
    """What the next node gets. A size target's types are chosen by the weights' values, so they are not known."""
    plan = None if job is None or job.recipe.size else _plan(source, job)
    if plan is None:
        return source
    weights = [replace(step.weight, type=step.type, size=step.size, stored={}, patch=None) for step in plan.steps]
    return replace(plan.source, weights=weights)


def _is_resident(weight: Weight, source: Source) -> bool:
    return bool(weight.inner) or source.kind is not kinds.CHECKPOINT


def _planned(plan: Plan, job: Job) -> Planned:
    own = [step for step in plan.steps if _is_resident(step.weight, plan.source)]
    can_calibrate = plan.source.may_run_alone or job.door is not Door.ON_LOAD  # a loader is given no calibration
    uses_calibration = can_calibrate and tuning.uses_calibration(plan)
    if plan.recipe.size:
        size = tuning.largest_size(plan)
        others = plan.size - sum(step.size for step in own)
        held = Contents(size, size - others, contents.matrices_among([]))
        return Planned(held, uses_calibration, is_a_limit=True)

    matrices = contents.matrices_among(
        (step.weight.name, step.type, step.weight.shape, step.weight.numel) for step in own
    )
    share = _calibrated_share(plan.steps) if job.is_calibrated and uses_calibration else 1.0
    held = Contents(plan.size, sum(step.size for step in own), matrices, min(share, plan.error_share))
    grows_by_patches = any(step.weight.patch and step.size > step.weight.size for step in plan.steps)
    return Planned(held, uses_calibration, grows_by_patches)


def _calibrated_share(steps: Sequence[Step]) -> float:
    blocks = [(FORMATS[step.type], step.weight.numel) for step in steps if is_blocks(step.type)]
    return compute.calibrated_share(blocks, sized=False)
