"""What needs ComfyUI: a MODEL as a source, LoRA files baked into a source, and a MODEL quantized in memory."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.model_base
import comfy.model_management
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.files import dialects, kinds, open_model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile, listed
from comfy_nibble.loaders.files.opening import CONTAINERS, fingerprint
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml, reshaping, weights
from comfy_nibble.ops.compute import share_of
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.patcher.model_patcher import UNMATCHED
from comfy_nibble.ops.patches import preparing
from comfy_nibble.quantize import (
    baking,
    built_model,
    families,
    patch_stacks,
    plans,
    saved_form,
    sources,
    tensor_types,
    tuning,
)
from comfy_nibble.quantize.calibration.sums import Calibration
from comfy_nibble.quantize.encoding import Encoder, Piece, Progress
from comfy_nibble.quantize.patch_stacks import PREFIX, Stacks
from comfy_nibble.quantize.presets import Preset
from comfy_nibble.quantize.recipes import Recipe
from comfy_nibble.quantize.report import Report
from comfy_nibble.quantize.sources import Source, Weight

_ORIGIN = "nibble_origin"
_FEEDBACK_BYTES = 2 << 30


def _weights(model: Any) -> Iterator[Weight]:
    """Not from `state_dict()`, where each pack's layers put what suits them."""
    for path, layer in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            name, native = f"{path}.{leaf}".lstrip("."), _is_native(layer)
            if tensor is None or leaf in layer._non_persistent_buffers_set or (native and leaf in scales.COMPANIONS):
                continue
            if native and leaf == "weight":
                parts = layers.Mixed.Linear.state_dict(layer).items()
                yield sources.of_layer(name, {k: part.cpu() for k, part in parts if k != "bias"}, tuple(tensor.shape))
            else:
                yield sources.of_tensor(name, _plain_or_blocks(getattr(tensor, "home", tensor)))


def _is_native(layer: Any) -> bool:
    weight = getattr(layer, "weight", None)
    return isinstance(weight, QuantizedTensor) and not ggml.is_ggml(weight)


def _plain_or_blocks(tensor: Any) -> Any:
    if hasattr(tensor, "tensor_type"):
        raise NibbleError("This model was loaded by ComfyUI-GGUF. Load its file with the NibbleLoadModel node instead.")
    if not ggml.is_ggml(tensor):
        return tensor.detach().cpu()
    blocks = ggml.from_blocks(ggml.blocks(tensor).cpu(), ggml.packed(tensor).format.name, tensor.shape)
    return blocks if (numbers := weights.numbers(blocks)) is None else numbers


def _origin(patcher: Any) -> tuple[Path, Any] | None:
    """The file that the model was loaded from, and its fingerprint then, as far as its loader tells."""
    for argument in (patcher.cached_patcher_init or (None, ()))[1]:
        if isinstance(argument, dict) and isinstance(path := next(iter(argument), None), Path):
            return path, argument[path]
        if isinstance(argument, str) and os.path.isfile(argument):
            return Path(argument), fingerprint(Path(argument))
    origin: tuple[Path, Any] | None = patcher.get_attachment(_ORIGIN)
    return origin


def _origin_file(patcher: Any) -> ModelFile | None:
    origin = _origin(patcher)
    if origin is None or fingerprint(origin[0]) != origin[1]:
        return None
    return open_model_file(origin[0]) if origin[0].suffix.lower() in CONTAINERS or origin[0].is_dir() else None


def _source(patcher: Any, to_bake: Stacks) -> Source:
    """Of a model that `live.unpatch` has restored."""
    found = list(_weights(patcher.model.diffusion_model))
    weights.require_unchanged(part for weight in found for part in (weight.stored or {}).values())
    keys = [PREFIX + weight.name for weight in found]
    found = [
        patch_stacks.patched(replace(w, inner=w.name), k, to_bake.get(k, ())) for w, k in zip(found, keys, strict=True)
    ]
    family, file = families.family_of([weight.name for weight in found], families.DIFFUSION), _origin_file(patcher)
    count = sum(weight.patch is not None for weight in found)
    name = file.path.name if file else type(patcher.model).__name__
    metadata = sources.metadata_of(file) if file else {}
    baked, share = (f"patches on {count} tensors",) * (count > 0), share_of(patcher.model)
    return Source(name, found, family, kinds.DIFFUSION_MODEL, file, metadata, baked, error_share=share)


def for_saving(patcher: Any) -> Source:
    """The diffusion model with all its LoRAs and merges, under the names that it was published with."""
    rebuilding.unpatch(patcher)
    source = _source(patcher, patch_stacks.to_save(patcher))
    found = saved_form.as_in_a_file(source, patcher.model.model_config)
    flags = {name: tensor.decode() for name, tensor in dialects.flags(source.file).items()} if source.file else {}
    if patcher.model.model_type is comfy.model_base.ModelType.V_PREDICTION:  # ComfyUI tells by these empty tensors
        zsnr = bool(getattr(patcher.model.model_sampling, "zsnr", False))
        flags |= dict.fromkeys(["v_pred", *["ztsnr"] * zsnr], torch.empty(0))
    found = [weight for weight in found if weight.name not in flags]
    found += [replace(sources.of_tensor(name, tensor), inner=name) for name, tensor in flags.items()]
    notes = [] if source.file else ["The model's own file is unknown, so its metadata (an LTX config) is not kept."]
    if unsaved := patch_stacks.unsaved(patcher):
        notes.append(f"Not saved, as they are not weights: the patches of {listed(unsaved, 2)}.")
    source = replace(source, weights=found, notes=tuple(notes), is_live=True)
    built_model.require_known_again(source, patcher.model.model_config)
    return source


def with_loras(source: Source, loras: Sequence[tuple[Path, float]]) -> Source:
    """A file's weights with LoRA files to bake in. ComfyUI builds the model, to say which layer each tensor is for."""
    assert source.file
    patcher, notes = load_model(source.file.path), []
    known = comfy.lora.model_lora_keys_unet(patcher.model, {})
    for path, strength in loras:
        tensors = {name: reshaping.dense(tensor) for name, tensor in open_model_file(path).state_dict().items()}
        loaded = comfy.lora.load_lora(comfy.lora_convert.convert_lora(tensors), known, log_missing=False)
        if not (applied := patcher.add_patches(loaded, strength)):
            raise ModelFileError(path, f"matches no layer of {source.name}. Use a LoRA made for this model.")
        used = {id(tensor) for key in applied for tensor in weights.tensors_in(loaded[key])}
        if unused := [name for name, tensor in tensors.items() if tensor.ndim > 1 and id(tensor) not in used]:
            notes.append(f"Not baked from {path.name}, as they are not for the diffusion model: {listed(unused, 2)}.")
    stand_ins = {weight.inner: torch.empty(weight.shape, device="meta") for weight in source.weights if weight.inner}
    keys = {id(t): PREFIX + k for k, t in patcher.model.model_config.process_unet_state_dict(dict(stand_ins)).items()}
    key_of = {name: keys.get(id(tensor), "") for name, tensor in stand_ins.items()}
    if lost := sorted(patcher.patches.keys() - key_of.values()):
        raise NibbleError(
            f"ComfyUI rearranges {listed(lost, 2)} when it loads {source.name}. Bake the LoRA with NibbleSaveModel."
        )
    found = [
        patch_stacks.patched(w, key := key_of.get(w.inner or "", ""), patcher.patches.get(key, ()))
        for w in source.weights
    ]
    baked = tuple(f"{path.name}:{json.dumps(strength)}" for path, strength in loras)
    return replace(source, weights=found, baked=baked, notes=(*source.notes, *notes))


def planned(
    source: Source,
    preset: Preset,
    recipe: Recipe | None,
    container: str | None,
    calibration: Calibration | None,
    progress: Progress,
) -> plans.Plan:
    """Error feedback runs on ComfyUI's device, where room is made for it."""
    device = comfy.model_management.get_torch_device()
    plan = tuning.make(built_model.examined(source), preset, recipe, container, calibration, progress, device)
    if plan.device.type != "cpu" and any(step.hessian for step in plan.steps):
        comfy.model_management.free_memory(_FEEDBACK_BYTES, device)
    return plan


def quantized(
    patcher: Any,
    preset: Preset,
    recipe: Recipe | None = None,
    compute: str = "auto",
    progress: Progress = lambda *_: None,
    calibration: Calibration | None = None,
) -> tuple[Any, Report]:
    """A new MODEL. Merges are baked in, with whatever was applied before them; other patches stay patches."""
    rebuilding.unpatch(patcher)
    linear = {f"{name}.weight" for name, module in patcher.model.named_modules() if rebuilding.is_linear(module)}
    merges = {key: stack[: _last_merge(stack)] for key, stack in patcher.patches.items() if key in linear}
    plan = planned(_source(patcher, merges), preset, recipe, tensor_types.MEMORY, calibration, progress)
    # Only Linear layers are rebuilt.
    steps = [
        s if PREFIX + s.weight.name in linear else plans.Step(s.weight, s.weight.type, plans.KEPT) for s in plan.steps
    ]
    encoder, made = Encoder(plan := replace(plan, steps=steps), progress), dict[str, Any]()
    share = baking.require_kept(plan, encoder.tick)
    for step in steps:
        key = PREFIX + step.weight.name
        encoder.run(step, partial(_collect, made, key) if key in linear and not step.copies else lambda _: None)
    clone = rebuilding.rebuilt(patcher, lambda key, _: made.get(key), compute, plan.error_share)
    clone.patches = {key: rest for key, stack in patcher.patches.items() if (rest := stack[len(merges.get(key, ())) :])}
    clone.patches_uuid = uuid.uuid4()
    clone.set_attachments(_ORIGIN, _origin(patcher))
    clone.set_attachments(UNMATCHED, patch_stacks.has_unmatched_lora(patcher))
    return clone, Report(plan, encoder.done, share)


def _last_merge(stack: Sequence[preparing.Patch]) -> int:
    merges = (
        count for count, patch in enumerate(stack, 1) if isinstance(patch[1], list) and preparing.effective([patch])
    )
    return max(merges, default=0)


def _collect(made: dict[str, Any], key: str, pieces: Iterator[Piece]) -> None:
    first, *others = pieces
    if others:
        made[key] = {piece.name.rpartition(".")[2]: next(iter(piece.chunks)) for piece in (first, *others)}
    else:
        data = torch.cat([chunk.reshape(-1).view(torch.uint8) for chunk in first.chunks])
        made[key] = ggml.from_blocks(data, first.type, first.shape)
