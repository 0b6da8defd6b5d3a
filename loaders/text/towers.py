"""Vision towers, which llama.cpp keeps in a second file, the mmproj. Needs no ComfyUI."""

import os
import re
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files.model_file import MappedFile, ModelFile, View, listed
from comfy_nibble.loaders.files.opening import open_model_file
from comfy_nibble.loaders.text import conventions, from_header, llama_cpp, names
from comfy_nibble.loaders.text.from_header import architecture

_IS_TOWER = re.compile(rb"general\.architecture\x08\0{3}\x04\0{7}clip")
_TABLE = re.compile(r"(^|\.)(token_embd|embed_tokens)\.weight$")
_MINIMAX_WIDTH = 5120  # of Qwen3-VL 32B, the one whose tower ComfyUI looks for without a prefix


def width(encoder: ModelFile) -> int:
    return next((t.shape[-1] for name, t in encoder.tensors.items() if _TABLE.search(name) and t.shape), 0)


def projector(tower: ModelFile) -> str:
    name = tower.strings.get("clip.projector_type") or tower.strings.get("clip.vision.projector_type", "")
    return f"{name} with deepstack" if any(".deepstack." in tensor for tensor in tower.tensors) else name


def _projectors(encoder: ModelFile) -> tuple[str, ...] | None:
    """None if the file does not say what it is."""
    name = architecture(encoder)
    has_none = name in names.ENCODERS and from_header.has_llama_cpps_names(encoder)
    return names.TOWERS_OF.get(name, () if has_none else None)


def inside(encoder: ModelFile) -> ModelFile | None:
    """The tower that the encoder's own file holds under llama.cpp's names, as if it were an mmproj."""
    tensors = from_header.tower_inside(encoder)
    if not tensors or not from_header.has_llama_cpps_names(encoder):
        return None
    tower = replace(encoder, tensors=tensors)
    if projector(tower) in names.TOWERS:
        return tower
    possible = _projectors(encoder) or ()
    if len(possible) != 1:
        problem = "holds a vision tower and does not say of which type. Use a file that has its tower in an mmproj."
        raise ModelFileError(encoder.path, problem)
    named = {"clip.projector_type": possible[0].removesuffix(" with deepstack")}
    return replace(tower, metadata=tower.metadata | named)


def fits(tower: ModelFile, encoder: ModelFile) -> bool:
    projectors = _projectors(encoder)
    right_type = projector(tower) in (names.TOWERS if projectors is None else projectors)
    return right_type and tower.metadata.get("clip.vision.projection_dim") == width(encoder)


def candidates(folder: Path) -> list[Path]:
    """The folder's mmproj files, whatever they are called. Reads only the start of each GGUF."""
    found = {}
    for path in sorted(folder.glob("*"), reverse=True):
        if path.suffix.lower() == ".gguf":
            try:
                if _IS_TOWER.search(MappedFile(path).data[:4096]):
                    found[os.path.realpath(path)] = path
            except ModelFileError:  # empty or unreadable, and not what the user asked for
                continue
    return sorted(found.values())


def beside(encoder: ModelFile, folder: Path) -> tuple[ModelFile | None, list[ModelFileError]]:
    """The one tower in `folder` that fits, and why some could not be opened."""
    has_its_own = any("visual." in name or "vision_model." in name for name in encoder.tensors)
    if has_its_own or not _projectors(encoder):
        return None, []
    matches = []
    faults = []
    for path in candidates(folder):
        try:
            tower = open_model_file(path)
        except ModelFileError as error:
            faults.append(error)
            continue
        if fits(tower, encoder):
            matches.append(tower)
    if len(matches) > 1:
        raise ModelFileError(
            encoder.path,
            f"fits several vision towers in its folder: {listed([tower.path.name for tower in matches])}. "
            "Choose one of them as mmproj, or none.",
        )
    return next(iter(matches), None), faults


def root(encoder: ModelFile, projector: str) -> str:
    """ComfyUI tells Qwen3-VL from Qwen3, and its sizes from each other, by where the tower is."""
    if projector == "qwen3vl_merger with deepstack":
        return "" if width(encoder) == _MINIMAX_WIDTH else "model."
    return "model." if projector == "qwen3vl_merger" else ""


def read(tower: ModelFile, encoder: ModelFile, view: View) -> dict[str, Tensor]:
    kind = projector(tower)
    stored = from_header.from_llama_cpp(tower, names.TOWERS[kind])
    tensors = llama_cpp.read(tower, stored, conventions.TOWERS.get(kind, {}), view)
    return {root(encoder, kind) + name: tensor for name, tensor in tensors.items()}


def signs(encoder: ModelFile) -> dict[str, tuple[int, ...]]:
    """The tower's tensors that ComfyUI must see to detect the encoder, with the part of their shapes that it reads."""
    if architecture(encoder) != "qwen3vl":
        return {}
    leaves = ("deepstack_merger_list.0.norm.weight", "merger.linear_fc2.weight")
    return {f"{root(encoder, 'qwen3vl_merger with deepstack')}visual.{name}": (width(encoder),) for name in leaves}
