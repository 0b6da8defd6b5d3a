"""A model as a list of weights, each read only when its turn comes. Needs no ComfyUI."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.kernels import routes
from comfy_nibble.loaders.files import dialects, gguf_file, kinds, scales
from comfy_nibble.loaders.files.model_file import DTYPES, ModelFile, StoredTensor
from comfy_nibble.ops import compute, ggml, reshaping, weights
from comfy_nibble.ops.mapped import watching
from comfy_nibble.quantize import families, native, presets, roles
from comfy_nibble.quantize.families import Family
from comfy_nibble.quantize.roles import Role

TYPE_OF = {dtype: name for name, dtype in DTYPES.items()}
SLAB = 1 << 23  # weights taken at a time

_TEXT = (kinds.TEXT_ENCODER, kinds.VISION_TOWER, kinds.CLIP_VISION)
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

    def unpatched(self) -> Tensor:
        return weights.decoded(self.read(), torch.float32)

    def values(self) -> Tensor:
        """A plain or a GGML tensor."""
        return self.read() if self.patch is None else self.patch(self.unpatched().clone())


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

    def require_unchanged(self) -> None:
        for part in self.file.parts if self.file else ():
            part.require_unchanged()

    def report(self, progress: Callable[[int, int], object], done: int, total: int) -> None:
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
        for part in reshaping.dense(tensor).reshape(-1, columns).split(rows):
            yield part.float() if part.dtype.is_floating_point and part.itemsize == 1 else part


def peak(tensor: Tensor) -> float:
    """The largest magnitude; NaN if there is one."""
    bounds = [abs(float(bound)) for part in slabs(tensor) for bound in part.aminmax()]
    return math.nan if any(map(math.isnan, bounds)) else max(bounds, default=0.0)


def of_tensor(name: str, tensor: Any) -> Weight:
    """From a plain or a GGML tensor."""
    kind, size = TYPE_OF[tensor.dtype], tensor.numel() * tensor.dtype.itemsize
    if ggml.is_ggml(tensor):
        kind, size = ggml.packed(tensor).format.name, ggml.blocks(tensor).numel()
    return Weight(name, tuple(tensor.shape), kind, size, lambda: tensor, {"": tensor})


def of_layer(name: str, layer: native.Layer, shape: tuple[int, ...] | None = None) -> Weight:
    """From a layer in one of ComfyUI's formats."""
    kind = native.type_of(scales.marker_in(layer["comfy_quant"]))
    shape, size = shape or native.shape_of(kind, layer), sum(part.nbytes for part in layer.values())
    return Weight(name, shape, kind, size, partial(native.decode, name, layer, shape), layer)


def of_file(file: ModelFile) -> Source:
    kind = kinds.kind_of(file)
    if kind in (kinds.LORA, kinds.VAE):
        raise ModelFileError(file.path, f"is a {kind.name}, which has nothing to quantize. {kind.advice}")
    model = file.tensors if kind in _TEXT else dialects.diffusion_tensors(file)
    family = families.family_of(model or [""], families.TEXT if kind in _TEXT else families.DIFFUSION)
    scales.scaled_layers(file, model)  # refuses another library's layers, which show only among their siblings
    inside = {tensor.name for tensor in model.values()}
    others = {name: tensor for name, tensor in file.tensors.items() if name not in inside}
    found = [replace(w, name=model[w.name].name, inner=w.name) for w in _component(file, model)]
    is_xl = families.T5_WIDTH in model and model[families.T5_WIDTH].shape[:1] != (10240,)
    if is_xl or kind is kinds.CONTROLNET or kind.is_for_comfyuis_loader:
        family = replace(family, scaled=False)
    found = with_routers([*found, *_component(file, others)])
    share = compute.share_in(file.metadata)
    return Source(file.path.absolute().name, found, family, kind, file, metadata_of(file), error_share=share)


def with_routers(found: list[Weight]) -> list[Weight]:
    names = roles.routers({weight.name: weight.shape for weight in found})
    return [replace(weight, known_role=Role.ROUTER) if weight.name in names else weight for weight in found]


def models_in(source: Source) -> list[Source]:
    """The source without a checkpoint's large text encoders, and each of those as a source of its own."""
    rest, encoders = [], defaultdict(list)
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


def metadata_of(file: ModelFile) -> dict[str, str | bytes]:
    typed = gguf_file.entries(file.parts[0]) if file.container == presets.GGUF else {}
    found: dict[str, str | bytes] = {**typed, **dialects.metadata(file)}
    return {key: value for key, value in found.items() if not key.startswith(_STALE)}


def _component(file: ModelFile, tensors: dict[str, StoredTensor]) -> Iterator[Weight]:
    declared = scales.markers(file, tensors)
    flags = {name.removesuffix("scaled_fp8"): t for name, t in tensors.items() if name.split(".")[-1] == "scaled_fp8"}
    layers: dict[str, dict[str, StoredTensor]] = {}
    for layer in (name.removesuffix(".weight") for name in tensors if name.endswith(".weight")):
        names = [f"{layer}.{leaf}" for leaf in ("weight", *scales.COMPANIONS, *scales.RESPELLED)]
        parts = {name: tensors[name] for name in names if name in tensors}
        if layer in declared or any(_is_scale(name) for name in parts):
            flag = next((flag for start, flag in flags.items() if layer.startswith(start)), None)
            layers[layer] = parts | ({"scaled_fp8": flag} if flag else {})
    taken = {tensor.name for parts in (flags, *layers.values()) for tensor in parts.values()}
    rest = scales.read(file, {name: tensor for name, tensor in tensors.items() if tensor.name not in taken})
    for name in tensors:
        layer = name.removesuffix(".weight")
        if name in rest:
            yield of_tensor(name, rest[name])
        elif layer in layers and layer != name:
            yield _scaled(file, layer, layers[layer], layer in declared)


def _is_scale(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return scales.RESPELLED.get(leaf, leaf) == "weight_scale"


def _scaled(file: ModelFile, layer: str, parts: dict[str, StoredTensor], declared: bool) -> Weight:
    def settled() -> native.Layer:
        return {name.rpartition(".")[2]: tensor for name, tensor in scales.read(file, parts).items()}

    def values() -> Tensor:
        found = settled()
        return native.decode(name, found, codes.shape) if "comfy_quant" in found else found["weight"]

    name = f"{layer}.weight"
    codes, one_scale = parts[name], any(_is_scale(key) and part.numel == 1 for key, part in parts.items())
    # Reading any other layer multiplies its scales in, which must wait until its turn.
    if codes.dtype and codes.dtype.itemsize == 1 and (declared or one_scale) and "comfy_quant" in (found := settled()):
        return of_layer(name, found)
    return Weight(name, codes.shape, f"scaled {codes.type}", sum(part.size for part in parts.values()), values)
