"""What a loader will make of a file as it is: its refusal, or a line that describes the part that it reads."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from comfy_nibble.loaders import inspection, verdict
from comfy_nibble.loaders.building import diagnosis, diffusers_names, diffusion
from comfy_nibble.loaders.files import dialects, kinds, open_model_file
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.text import encoder, from_header, pickles
from comfy_nibble.nodes.file_inputs import FileInput
from comfy_nibble.nodes.panel import contents
from comfy_nibble.nodes.panel.contents import Contents
from comfy_nibble.nodes.panel.own_randomness import OwnRandomness
from comfy_nibble.nodes.panel.remembering import Stamped, remembered
from comfy_nibble.ops import compute
from comfy_nibble.ops.host import consequences, detection
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.quantize import families, presets
from comfy_nibble.units import as_size

_UNCERTAIN = "Only a run can tell whether ComfyUI knows it"


class Description(NamedTuple):
    lines: tuple[str, ...]
    contents: Contents
    parameters: int = 0


@remembered
def described(stamped: Stamped, taken_by: FileInput) -> Description:
    """With no `wanted` and no `part`, the file is not for a loader, and is refused only if it cannot be opened."""
    whole = open_model_file(stamped.path)
    with diagnosis.explaining(whole.path, taken_by.wanted or kinds.UNKNOWN, whole if taken_by.wanted else None):
        file = taken_by.accepted(whole) if taken_by.wanted or taken_by.part else whole
        is_known = taken_by.wanted in verdict.DENOISERS and _require_detected(file)
        kind = kinds.kind_of(file)
        name = taken_by.part.name if taken_by.part else _family(file, kind)
        description = _description(name, _read_by(file, taken_by.wanted), _main_model(file, kind))
    if taken_by.wanted and kind is kinds.UNKNOWN and not is_known:
        return description._replace(lines=(*description.lines, _UNCERTAIN))
    return description


@remembered
def pickle_described(stamped: Stamped) -> Description:
    pickles.require_whole(stamped.path)
    size = stamped.path.stat().st_size
    return Description((f"PyTorch file · {as_size(size)}",), Contents(size, size, contents.matrices_among([])))


@remembered
def tower_described(
    encoders: tuple[Stamped, ...], clip_type: str, mmproj: Stamped | str | None, _neighbours: tuple[Stamped, ...]
) -> Description | None:
    """The separate vision tower that the loader will add to these encoders, if any."""
    choice = mmproj.path if isinstance(mmproj, Stamped) else mmproj
    tower = encoder.separate_tower([each.path for each in encoders], clip_type, choice)
    return _description("Vision tower", tower, tower.tensors) if tower else None


@remembered
def require_useful(model: Stamped, add_on: Stamped) -> None:
    with OwnRandomness():
        diffusion.require_useful(open_model_file(model.path), open_model_file(add_on.path))


def _require_detected(file: ModelFile) -> bool:
    """Raises if ComfyUI knows no such diffusion model. False if it needs values, or other names, to tell."""
    if consequences.cause(Use.QUANTIZING):  # `detection` may not work on this ComfyUI, where the loaders still do
        return False
    shapes = {name: tensor.shape for name, tensor in diffusion.stored(file).items()}
    if detection.model_config(shapes, dialects.metadata(file)):
        return True
    with diagnosis.explaining(file.path, kinds.DIFFUSION_MODEL, file):
        if detection.knows_no_such_names(shapes, dialects.metadata(file)) and not diffusers_names.row_sources(
            file, shapes
        ):
            raise diagnosis.UnrecognisedError
    return False


def _read_by(file: ModelFile, wanted: kinds.Kind | None) -> ModelFile:
    if wanted is None or (wanted is kinds.TEXT_ENCODER and from_header.tower_inside(file)):
        return file
    read = {tensor.name for tensor in verdict.tensors_for(file, wanted).values()}
    return replace(
        file, tensors={name: tensor for name, tensor in file.tensors.items() if name in read} or file.tensors
    )


def _main_model(file: ModelFile, kind: kinds.Kind) -> Collection[str]:
    if kind is not kinds.CHECKPOINT:
        return file.tensors
    return {tensor.name for tensor in dialects.diffusion_tensors(file).values()}


def _description(name: str, file: ModelFile, main_model: Collection[str]) -> Description:
    found = inspection.describe(file)
    size = found["memory"]["weights"]
    parts = [name, _main_types(found["types"], size)]
    if found["bits_per_weight"]:
        parts.append(f"{found['bits_per_weight']:.1f} bits")
    rows = [row for row in found["tensors"] if row["name"] in main_model]
    matrices = contents.matrices_among(
        (row["name"], presets.our_name_for(row["type"]), row["shape"], row["parameters"]) for row in rows
    )
    held = Contents(size, sum(row["bytes"] for row in rows), matrices, compute.share_in(file.metadata))
    return Description((" · ".join([*parts, as_size(size)]),), held, found["parameters"])


def _family(file: ModelFile, kind: kinds.Kind) -> str:
    if kind is kinds.TEXT_ENCODER:
        family = families.family_of(file.tensors, families.TEXT)
    elif kind in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.ADD_ON):
        family = families.family_of(dialects.diffusion_tensors(file), families.DIFFUSION)
    else:
        return kind.name
    is_vague = not family.sign or family.name == "language model"
    architecture = file.strings.get("general.architecture", "")[:32]
    if is_vague and architecture:
        return architecture
    return family.name if family.sign else kind.name


def _main_types(types: list[dict[str, Any]], size: int) -> str:
    """`types` has the largest first."""
    notable = [row for row in types[1:3] if row["bytes"] > size / 8]
    return " + ".join(row["type"] for row in types[:1] + notable)
