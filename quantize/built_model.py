"""What ComfyUI makes of a source: the model that it builds from the shapes, and whether it loads what we write."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import comfy.model_detection
import torch
from comfy.supported_models_base import BASE as ModelConfig
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders.building import diffusers_names
from comfy_nibble.loaders.checkpoint import load_checkpoint
from comfy_nibble.loaders.controlnet import load_controlnet
from comfy_nibble.loaders.files import dialects, kinds, open_model_file
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.text.encoder import load_text_encoder
from comfy_nibble.ops import reshaping
from comfy_nibble.ops.modules import layers
from comfy_nibble.quantize import families, roles, sources
from comfy_nibble.quantize.roles import Role
from comfy_nibble.quantize.sources import Source, Weight

Shapes = Mapping[str, Sequence[int]]

_DIFFUSION = (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.UNKNOWN)
# Detection and the models' constructors trust the names and shapes that they meet.
_NOT_THAT_MODEL = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, AssertionError)


def examined(source: Source) -> Source:
    """The source under ComfyUI's names, with each tensor's role in the built model, and a check for its outputs."""
    if source.family.foreign and source.kind is kinds.DIFFUSION_MODEL and source.file:
        source = _translated(source, source.file)
    source = replace(source, weights=sources.with_routers(source.weights))
    if source.kind not in _DIFFUSION:
        return replace(source, check_output=partial(_check_output, source, None))
    sizes, metadata = _header(source)
    config = _detected(_StandIns(sizes), metadata)
    checked = replace(source, check_output=partial(_check_output, source, config))
    if config is None:
        return checked
    found, widths = _roles(sizes, metadata), _widths_that_detection_reads(sizes, metadata)

    def described(weight: Weight) -> Weight:
        is_settled = not weight.is_real or weight.role is Role.ROUTER
        role = weight.role if is_settled else found.get(weight.inner or "", weight.role)
        return replace(weight, known_role=role, width_is_read=weight.inner in widths)

    return replace(checked, weights=[described(weight) for weight in source.weights])


def require_known_again(source: Source, built: ModelConfig) -> None:
    """Raise unless ComfyUI detects a loaded model's saved tensors as that model. A patch may make it a relative."""
    sizes, metadata = _header(source)
    found = _detected(_StandIns(sizes), metadata)
    if found is None or (type(found) is not type(built) and not source.baked):
        raise NibbleError(
            f"ComfyUI would not know {source.name} again from its saved tensors, so no loader would take the file. "
            "Quantize the model's own file with NibbleQuantizeFile."
        )


def _header(source: Source) -> tuple[Shapes, dict[str, str]]:
    sizes = {weight.inner: weight.shape for weight in source.weights if weight.inner}
    return sizes, {key: value for key, value in source.metadata.items() if isinstance(value, str)}


class _StandIns(dict[str, Tensor]):
    """A state dict without values, which notes the tensors that are taken from it."""

    def __init__(self, sizes: Shapes) -> None:
        super().__init__({name: torch.empty(tuple(shape), device="meta") for name, shape in sizes.items()})
        self.taken: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Tensor | None = None) -> Tensor | None:  # type: ignore[override]
        return self[name] if name in self else default


def _detected(tensors: dict[str, Tensor], metadata: dict[str, str]) -> ModelConfig | None:
    try:
        return comfy.model_detection.model_config_from_unet(tensors, "", metadata=metadata)
    except _NOT_THAT_MODEL:
        return None


def _is_same(first: ModelConfig | None, second: ModelConfig) -> bool:
    return first is not None and type(first) is type(second) and bool(first.unet_config == second.unet_config)


def _widths_that_detection_reads(sizes: Shapes, metadata: dict[str, str]) -> set[str]:
    """A 4-bit native format stores a matrix at half its width, which would make ComfyUI build another model."""
    tensors = _StandIns(sizes)
    expected = comfy.model_detection.detect_unet_config(tensors, "", metadata)

    def matters(name: str) -> bool:
        rows, columns = sizes[name]
        halved = dict(tensors) | {name: torch.empty(rows, columns // 2, device="meta")}
        try:
            return bool(comfy.model_detection.detect_unet_config(halved, "", metadata) != expected)
        except _NOT_THAT_MODEL:
            return True

    return {name for name in tuple(tensors.taken) if len(sizes[name]) == 2 and matters(name)}


def _roles(sizes: Shapes, metadata: dict[str, str]) -> dict[str, Role]:
    """Empty if the model cannot be built without its values."""
    tensors = _StandIns(sizes)
    config = _detected(tensors, metadata)
    assert config is not None
    try:
        config.set_inference_dtype(torch.float32, None)
        config.custom_operations = layers.Operations
        model = config.get_model(dict(tensors), "", device=torch.device("meta")).diffusion_model
        renamed = config.process_unet_state_dict(dict(tensors))
    except _NOT_THAT_MODEL:
        return {}
    modules = dict(model.named_modules(remove_duplicate=False))
    keys = {id(tensor): key for key, tensor in renamed.items()}
    found = {}
    for name, tensor in tensors.items():
        path, _, leaf = keys.get(id(tensor), "").rpartition(".")
        if not leaf:
            found[name] = Role.REARRANGED
        elif leaf == "weight" and path in modules and tensor.ndim > 1:
            found[name] = _role_in(modules[path], tensor.shape)
        else:
            found[name] = Role.OTHER
    return found


def _role_in(module: Module, shape: Sequence[int]) -> Role:
    """Only the layers that a model takes from its loader can hold a quantized weight."""
    if isinstance(module, layers.Linear) and len(shape) == 2:
        return Role.LINEAR
    if isinstance(module, layers.MoEExperts):
        return Role.EXPERTS
    if isinstance(module, layers.Embedding):
        return Role.TABLE
    return roles.of_convolution(shape) if isinstance(module, layers.Convolution) else Role.OTHER


def _check_output(source: Source, config: ModelConfig | None, path: Path) -> str | None:
    """Raises unless the file loads as the source's model. Returns a note if the source itself does not load."""
    if config is not None and not _is_same(_detected_in(open_model_file(path)), config):
        raise NibbleError(
            f"Nothing was saved: ComfyUI would take the quantized {source.name} for another model than "
            f"{type(config).__name__}. Choose another preset, or remove the rules."
        )
    load = _loader(source.kind)
    if load is None or (problem := _problem(load, path)) is None:
        return None
    if config is None and source.file and (inherited := _problem(load, source.file.path)):
        return f"The output could not be checked, as the source does not load either: it {inherited}"
    raise NibbleError(f"Nothing was saved: the quantized {source.name} would not load. It {problem}")


def _detected_in(file: ModelFile) -> ModelConfig | None:
    sizes = {name: tensor.shape for name, tensor in dialects.diffusion_tensors(file).items()}
    return _detected(_StandIns(sizes), dialects.metadata(file))


def _loader(kind: kinds.Kind) -> Callable[[Path], object] | None:
    """None for a file that loads only beside another, or only in ComfyUI's own loader."""
    if kind is kinds.CHECKPOINT:  # some models are built with their conditioners
        return partial(load_checkpoint, parts=["model"], disable_dynamic=True)
    if kind in _DIFFUSION:
        return partial(load_model, disable_dynamic=True)
    if kind is kinds.TEXT_ENCODER:
        return lambda path: load_text_encoder([path], mmproj=None, disable_dynamic=True)
    return load_controlnet if kind is kinds.CONTROLNET else None


def _problem(load: Callable[[Path], object], path: Path) -> str | None:
    """What the loader says of the file, after its name."""
    problem = None
    try:
        load(path)
    except ModelFileError as error:
        problem = str(error).removeprefix(f"{path.name} ")
    gc.collect()  # a model has cycles, and Windows renames no file that is still mapped
    return problem


def _translated(source: Source, file: ModelFile) -> Source:
    """Neither ComfyUI nor ComfyUI-GGUF can join diffusers' q, k and v once they are quantized."""

    def joined(pieces: list[tuple[str, Tensor]]) -> Tensor:
        return reshaping.gathered([(by_name[name].read(), rows) for name, rows in pieces])

    by_name = {weight.inner: weight for weight in source.weights if weight.inner}
    targets = diffusers_names.row_sources(file, {name: weight.shape for name, weight in by_name.items()})
    if not targets:
        return source
    renamed = []
    for target, pieces in targets.items():
        first = by_name[pieces[0][0] if pieces else target]
        if pieces and not diffusers_names.is_renamed(pieces):
            height = sum(len(rows) for _, rows in pieces)
            size = first.size * height // first.shape[0]
            first = Weight(target, (height, *first.shape[1:]), first.type, size, partial(joined, pieces))
        renamed.append(replace(first, name=target, inner=target))
    others = [weight for weight in source.weights if not weight.inner]
    family = families.family_of(targets, families.DIFFUSION)
    return replace(source, weights=renamed + others, family=family)
