"""A model as a list of weights, each read only when its turn comes. Needs no ComfyUI."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.dtypes import DTYPES, TYPE_OF
from comfy_nibble.loaders.files import dialects, gguf_file, kinds, scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor
from comfy_nibble.ops import branched, compute, ggml, weights
from comfy_nibble.ops.mapped import watching
from comfy_nibble.quantize import families, native, presets, roles
from comfy_nibble.quantize.families import Family
from comfy_nibble.quantize.native import NO_HOST, HostFormats, NativeLayer
from comfy_nibble.quantize.progress_bar import Progress
from comfy_nibble.quantize.roles import Role

SLAB = 1 << 23  # weights taken at a time

_TEXT = (kinds.TEXT_ENCODER, kinds.VISION_TOWER, kinds.CLIP_VISION)
_OLD_FLAG = "scaled_fp8"  # the tensor that marked a model as scaled, before `comfy_quant`
_LARGE_ENCODER = re.compile(r"text_encoders\.(?!clip_)(\w+)\.transformer\.(.+)")
# These describe the source's bytes or their arrangement, and would be false of ours.
_STALE = (
    "_quantization_metadata", scales.FORK_MARKER, gguf_file.ORIGINAL_SHAPE, "split.", "general.alignment",
    "modelspec.hash_", "nibble.",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    shape: tuple[int, ...]
    type: str  # as the source holds it: "BF16", "Q4_K", "fp8_e4m3"
    size: int
    read: Callable[[], Tensor]  # a plain or a GGML tensor, with its scales applied
    stored: dict[str, Tensor] | None = None  # by the ends of their names, the tensors that can be copied as they are
    inner: str | None = None  # the name without a prefix; None outside the model, as in a checkpoint's VAE
    patch: Callable[[Tensor], Tensor] | None = None  # LoRAs and merges to bake in; may write to its float32 argument
    known_role: Role | None = None  # from the built model, or from the tensors beside it
    width_is_read: bool = False  # by ComfyUI's detection

    @property
    def role(self) -> Role:
        if not self.is_real:
            return Role.OTHER
        return self.known_role or roles.guessed(self.name, self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.type not in DTYPES or self.type.startswith("F8")

    @property
    def is_real(self) -> bool:
        return self.type not in DTYPES or DTYPES[self.type].is_floating_point

    @property
    def is_copyable(self) -> bool:
        """Whether its stored tensors are all that there is to it."""
        return self.stored is not None and self.patch is None

    @property
    def stored_tensors(self) -> list[Tensor]:
        return list(self.stored.values()) if self.stored else []

    def named(self, name: str) -> "Weight":
        """As one of the model's own tensors, under a name without a prefix."""
        return replace(self, name=name, inner=name)

    def unpatched(self) -> Tensor:
        return weights.decoded(self.read(), torch.float32)

    def values(self) -> Tensor:
        """A plain or a GGML tensor."""
        if self.patch is None:
            return self.read()
        return self.patch(self.unpatched().clone())


@dataclass(frozen=True)
class Source:
    name: str
    weights: list[Weight]
    family: Family
    kind: kinds.Kind
    file: ModelFile | None = None
    metadata: dict[str, str | bytes] = field(default_factory=dict)  # bytes: a GGUF value with its type
    baked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_live: bool = False  # a model in memory: `file` is only where it came from
    error_share: float = 1.0  # see `Plan.error_share`
    check_output: Callable[[Path], str | None] | None = None  # needs ComfyUI: see `built_model.examined`
    host_formats: HostFormats = field(default_factory=dict)  # beside ours, the formats that it can be written in

    @property
    def strings(self) -> dict[str, str]:
        """The metadata that ComfyUI sees."""
        return {key: value for key, value in self.metadata.items() if isinstance(value, str)}

    @property
    def may_be_diffusion(self) -> bool:
        return self.kind in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.UNKNOWN)

    @property
    def may_run_alone(self) -> bool:
        """`best` can calibrate no other source."""
        return self.may_be_diffusion or self.kind is kinds.TEXT_ENCODER

    def with_note(self, note: str) -> "Source":
        return replace(self, notes=(*self.notes, note))

    def require_unchanged(self) -> None:
        if self.file:
            for part in self.file.parts:
                part.require_unchanged()

    def report(self, progress: Progress, done: int, total: int) -> None:
        """A pause in reading the source, at which it may be written to."""
        with watching.paused():
            progress(done, total)
        self.require_unchanged()


def slabs(tensor: Tensor, size: int = SLAB) -> Iterator[Tensor]:
    """Plain [rows, columns] pieces of a plain or GGML tensor. All but the last have a multiple of 128 rows."""
    if not tensor.numel():
        return
    columns = tensor.shape[-1] if tensor.ndim else 1
    rows = max(128, size // columns // 128 * 128)
    if ggml.is_ggml(tensor) and columns % ggml.packed(tensor).format.block_weights == 0:
        packed = ggml.packed(tensor)
        for blocks in packed.blocks.reshape(-1, packed.format.bytes_for(columns)).split(rows):
            yield routes.decode(packed._replace(blocks=blocks), torch.float32)
    else:
        for part in weights.decoded(tensor).reshape(-1, columns).split(rows):
            is_fp8 = part.dtype.is_floating_point and part.itemsize == 1
            yield part.float() if is_fp8 else part


def peak(tensor: Tensor) -> float:
    """The largest magnitude; NaN if there is one."""
    bounds = [abs(float(bound)) for part in slabs(tensor) for bound in part.aminmax()]
    return math.nan if any(map(math.isnan, bounds)) else max(bounds, default=0.0)


def shapes_of(found: Iterable[Weight]) -> dict[str, tuple[int, ...]]:
    """Of the model's own tensors, by their names without a prefix."""
    return {weight.inner: weight.shape for weight in found if weight.inner}


def stored_bytes(tensor: Tensor) -> Tensor:
    """A GGML tensor's blocks, or a plain tensor itself."""
    return ggml.blocks(tensor) if ggml.is_ggml(tensor) else tensor


def of_tensor(name: str, tensor: Tensor) -> Weight:
    """From a plain, a GGML or a branched tensor."""
    if branched.is_branched(tensor):
        form = branched.form_of(tensor)
        layer = branched.as_stored(tensor)
        size = sum(part.nbytes for part in layer.values())
        return Weight(name, form.shape, form.kind, size, partial(weights.decoded, tensor, torch.float32), layer)
    kind = ggml.packed(tensor).format.name if ggml.is_ggml(tensor) else TYPE_OF[tensor.dtype]
    return Weight(name, tuple(tensor.shape), kind, stored_bytes(tensor).nbytes, lambda: tensor, {"": tensor})


def of_layer(
    name: str, layer: NativeLayer, host_formats: HostFormats, path: Path, shape: tuple[int, ...] | None = None
) -> Weight:
    """From a layer in one of ComfyUI's formats, and the file that it came from."""
    kind = native.type_of(scales.marker_in(layer["comfy_quant"], path))
    shape = shape or native.shape_of(kind, layer)
    size = sum(part.nbytes for part in layer.values())
    return Weight(name, shape, kind, size, partial(native.decode, name, layer, shape, host_formats, path), layer)


def of_file(file: ModelFile, host_formats: HostFormats = NO_HOST) -> Source:
    """`host_formats` are needed to read or write a format that is newer than this pack."""
    kind = kinds.kind_of(file)
    if kind in (kinds.LORA, kinds.VAE):
        raise ModelFileError(file.path, f"is {kind.with_article}, which has nothing to quantize. {kind.advice}")
    model = file.tensors if kind in (*_TEXT, kinds.MODEL_PATCH) else dialects.diffusion_tensors(file)
    scales.scaled_layers(file, model)  # refuses another library's layers, which show only among their siblings

    found = []
    for weight in _component(file, model, host_formats):
        found.append(replace(weight, name=model[weight.name].name, inner=weight.name))
    inside = {tensor.name for tensor in model.values()}
    others = {name: tensor for name, tensor in file.tensors.items() if name not in inside}
    found += _component(file, others, host_formats)

    return Source(
        name=file.path.absolute().name,
        weights=with_routers(found),
        family=_family_of(model, kind),
        kind=kind,
        file=file,
        metadata=metadata_of(file),
        error_share=compute.share_in(file.metadata),
        host_formats=host_formats,
    )


def _family_of(model: dict[str, StoredTensor], kind: kinds.Kind) -> Family:
    family = families.family_of(model or [""], families.TEXT if kind in _TEXT else families.DIFFUSION)
    is_t5_xl = families.T5_WIDTH in model and model[families.T5_WIDTH].shape[:1] != (10240,)
    if is_t5_xl or kind in (kinds.CONTROLNET, kinds.MODEL_PATCH) or kind.is_for_comfyuis_loader:
        return replace(family, scaled=False)
    return family


def with_routers(found: list[Weight]) -> list[Weight]:
    names = roles.routers({weight.name: weight.shape for weight in found})
    return [replace(weight, known_role=Role.ROUTER) if weight.name in names else weight for weight in found]


def models_in(source: Source) -> list[Source]:
    """The source without a checkpoint's large text encoders, and each of those as a source of its own."""
    rest = []
    encoders = defaultdict(list)
    for weight in source.weights:
        if source.kind is kinds.CHECKPOINT and (match := _LARGE_ENCODER.fullmatch(weight.name)):
            encoders[match[1]].append(replace(weight, inner=match[2]))
        else:
            rest.append(weight)
    parts = [replace(source, weights=rest)]
    for found in encoders.values():
        family = families.family_of([weight.inner or "" for weight in found], families.TEXT)
        parts.append(replace(source, weights=found, family=family, kind=kinds.TEXT_ENCODER))
    return parts


def diffusion_model_in(source: Source) -> Source:
    """A checkpoint without its text encoders and VAE. The tensors that say how to sample the model stay."""
    if not source.may_be_diffusion:
        raise NibbleError(
            f"{source.name} is {source.kind.with_article}, and holds no diffusion model. Quantize all of it."
        )
    if source.kind is not kinds.CHECKPOINT:
        return source
    kept = [weight for weight in source.weights if weight.inner or weight.name in dialects.FLAGS]
    found = [weight.named(weight.inner or weight.name) for weight in kept]
    note = f"This is the diffusion model alone. {kinds.DIFFUSION_MODEL.advice}"
    return replace(source, weights=found, kind=kinds.DIFFUSION_MODEL, notes=(*source.notes, note))


def metadata_of(file: ModelFile) -> dict[str, str | bytes]:
    typed = gguf_file.entries(file.parts[0]) if file.container == presets.GGUF else {}
    found: dict[str, str | bytes] = {**typed, **dialects.metadata(file)}
    return {key: value for key, value in found.items() if not key.startswith(_STALE)}


def _component(file: ModelFile, tensors: dict[str, StoredTensor], host_formats: HostFormats) -> Iterator[Weight]:
    """A layer with scales is one weight, whatever number of tensors it has."""
    declared = scales.markers(file, tensors)
    flags = {name.removesuffix(_OLD_FLAG): tensor for name, tensor in tensors.items() if _leaf(name) == _OLD_FLAG}
    scaled: dict[str, dict[str, StoredTensor]] = {}  # by the weight's name, all the layer's tensors
    for name in tensors:
        if not name.endswith(".weight"):
            continue
        layer = name.removesuffix(".weight")
        spellings = [f"{layer}.{leaf}" for leaf in ("weight", *scales.COMPANIONS, *scales.RESPELLED)]
        parts = {spelling: tensors[spelling] for spelling in spellings if spelling in tensors}
        if layer in declared or any(map(_is_scale, parts)):
            flag = next((flag for prefix, flag in flags.items() if layer.startswith(prefix)), None)
            scaled[name] = parts | {_OLD_FLAG: flag} if flag else parts

    taken = {tensor.name for parts in (flags, *scaled.values()) for tensor in parts.values()}
    plain = scales.read(file, {name: tensor for name, tensor in tensors.items() if tensor.name not in taken})
    for name in tensors:
        if name in plain:
            yield of_tensor(name, plain[name])
        elif name in scaled:
            yield _scaled(file, name, scaled[name], name.removesuffix(".weight") in declared, host_formats)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_scale(name: str) -> bool:
    return scales.RESPELLED.get(_leaf(name), _leaf(name)) == "weight_scale"


def _scaled(
    file: ModelFile, name: str, parts: dict[str, StoredTensor], is_declared: bool, host_formats: HostFormats
) -> Weight:
    codes = parts[name]

    def read_layer() -> NativeLayer:
        return {_leaf(key): tensor for key, tensor in scales.read(file, parts).items()}

    def values() -> Tensor:
        layer = read_layer()
        if "comfy_quant" in layer:
            return native.decode(name, layer, codes.shape, host_formats, file.path)
        return layer["weight"]

    if is_declared and codes.type == "I32" and branched.is_branched(weight := read_layer()["weight"]):
        return of_tensor(name, weight)
    # Reading any other layer multiplies its scales in, which must wait until its turn.
    has_bytes = codes.dtype is not None and codes.dtype.itemsize == 1
    has_one_scale = any(_is_scale(key) and part.numel == 1 for key, part in parts.items())
    if has_bytes and (is_declared or has_one_scale):
        layer = read_layer()
        if "comfy_quant" in layer:
            return of_layer(name, layer, host_formats, file.path)
    size = sum(part.size for part in parts.values())
    return Weight(name, codes.shape, f"scaled {codes.type}", size, values)
