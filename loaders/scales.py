"""Weights whose scales are separate tensors, in every spelling, as ComfyUI's `comfy_quant` form. Needs no ComfyUI."""

import json
import logging
from typing import Any

import torch
from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.stored import ModelFile, StoredTensor, View, damaged

Marker = dict[str, Any]

FORK_MARKER = "comfy.gguf.quant."
# What may stand beside `<layer>.weight`, in ComfyUI's spelling.
_OF_GROUPED_INTEGERS = ("weight_s_rel", "weight_s_channel", "weight_codebook")
COMPANIONS = ("comfy_quant", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", *_OF_GROUPED_INTEGERS)
RESPELLED = {"scale_weight": "weight_scale", "weight_scale_inv": "weight_scale", "scale_input": "input_scale"}

_CODE_BITS = {"nvfp4": 4, "convrot_w4a4": 4, "asym_w4a8_int8": 4, "w6a8_int8": 6}
_FORMAT_OF = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8_tensorwise"}
_FOREIGN = {
    "quant_map": "bitsandbytes",
    "SCB": "bitsandbytes",
    "qweight": "Nunchaku, GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_zero_point": "compressed-tensors",
    "_data": "quanto",
}
_USE_ANOTHER = "Use a GGUF, FP8 or unquantized file of this model."


def markers(file: ModelFile, tensors: dict[str, StoredTensor]) -> dict[str, Marker]:
    """What the file declares about its layers, by their names in `tensors`."""
    strings = file.strings
    table = _json(file, "_quantization_metadata", strings.get("_quantization_metadata", "{}")).get("layers", {})
    if not isinstance(table, dict):
        raise damaged(file.path, "'_quantization_metadata' does not list layers")
    found = {}
    for name, weight in tensors.items():
        layer, _, leaf = name.rpartition(".")
        if leaf != "weight":
            continue
        marker = table.get(weight.name.removesuffix(".weight"), table.get(layer))
        if text := strings.get(FORK_MARKER + weight.name):
            marker = _from_fork(file, weight, _json(file, FORK_MARKER + weight.name, text))
        elif marker is None and (note := tensors.get(f"{layer}.comfy_quant")):
            marker = _json(file, note.name, note.decode(torch.uint8).numpy().tobytes())  # GGUF has no bytes
        if marker is not None:
            if not isinstance(marker, dict) or not isinstance(marker.get("format"), str):
                raise damaged(file.path, f"it does not say how {weight.name!r} is quantized")
            found[layer] = marker
    return found


def read(file: ModelFile, tensors: dict[str, StoredTensor], view: View = StoredTensor.raw) -> dict[str, Tensor]:
    """One component's state dict. A scale that ComfyUI would ignore or reject is multiplied in."""
    weights = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        if leaf in _FOREIGN:
            raise ModelFileError(file.path, f"is quantized with {_FOREIGN[leaf]}, which is unsupported. {_USE_ANOTHER}")
        if leaf in RESPELLED and f"{layer}.weight" in tensors:
            name = f"{layer}.{RESPELLED[leaf]}"
        if leaf != "comfy_quant":  # written anew below
            weights[name] = tensor.read(view)
    old_flag = weights.pop("scaled_fp8", None)
    options = {"full_precision_matrix_mult": True} if old_flag is not None and old_flag.numel() == 2 else {}
    declared = markers(file, tensors)
    scaled = [name.removesuffix("_scale") for name in weights if name.endswith(".weight_scale")]
    layers = dict.fromkeys([*declared, *(name.removesuffix(".weight") for name in scaled if name in weights)])
    for layer in layers:
        _settle(file, weights, layer, declared.get(layer, options))
    if widened := sum(f"{layer}.comfy_quant" not in weights for layer in layers):
        logging.info(f"Nibble: {widened} layers of {file.path.name} have scales that need them held in 16 bits.")
    return weights


def _settle(file: ModelFile, weights: dict[str, Tensor], layer: str, marker: Marker) -> None:
    from comfy_nibble.ops.weights import marker_tensor  # late, as in StoredTensor.read

    weight, scale = weights[f"{layer}.weight"], weights.get(f"{layer}.weight_scale")
    declared = marker.get("format")
    weights[f"{layer}.comfy_quant"] = marker_tensor(marker)
    if weight.dtype.is_floating_point and weight.dtype.itemsize > 1:  # a converter widened the codes, or encoded them
        return widen(file, weights, layer)
    if declared not in (None, *_FORMAT_OF.values()):
        if declared == "convrot_w4a4" and scale is not None:
            weights[f"{layer}.weight_scale"] = scale.float().flatten()
        return None
    if scale is None:
        raise ModelFileError(file.path, f"is missing the scale of {layer!r}. {_USE_ANOTHER}")
    if declared and weight.ndim > 2:  # experts, with a scale each
        return None
    name = _FORMAT_OF.get(weight.dtype, declared)  # old files call E5M2 layers E4M3
    per_row = name == "int8_tensorwise" and weight.ndim == 2 and scale.numel() == len(weight)
    if name is None or weight.ndim != 2 or not (scale.numel() == 1 or per_row):
        return widen(file, weights, layer)
    weights[f"{layer}.weight_scale"] = scale.float().reshape((-1, 1) if per_row else ())
    weights[f"{layer}.comfy_quant"] = marker_tensor(marker | {"format": name})
    return None


def widen(file: ModelFile, weights: dict[str, Tensor], layer: str) -> None:
    """Replaces a layer's codes and scales by their product, in bfloat16: finer than any code, and wide in range."""
    from comfy_nibble.loaders import shapes

    weight = weights[f"{layer}.weight"]
    parts = {leaf: weights.pop(f"{layer}.{leaf}") for leaf in COMPANIONS if f"{layer}.{leaf}" in weights}
    marker, scale = marker_in(parts["comfy_quant"]), parts.get("weight_scale")
    if scale is None and weight.dtype.is_floating_point:  # the marker outlived a converter that applied the scale
        return
    simple = marker.get("format") in (None, *_FORMAT_OF.values()) and not marker.get("convrot")
    spread = None
    if simple and scale is not None and weight.dtype != torch.uint8 and scale.dtype.is_floating_point:
        spread = _spread(shapes.dense(scale).float(), weight.shape)
    if spread is None:
        raise ModelFileError(file.path, f"holds {layer!r} with scales in an unsupported arrangement. {_USE_ANOTHER}")
    if not (weight.dtype.is_floating_point and (spread == 1).all()):  # some files give unquantized layers a scale too
        weights[f"{layer}.weight"] = (shapes.dense(weight).float() * spread).bfloat16()


def widen_all(file: ModelFile, weights: dict[str, Tensor]) -> None:
    for layer in [name.removesuffix(".comfy_quant") for name in weights if name.endswith(".comfy_quant")]:
        widen(file, weights, layer)


def _spread(scale: Tensor, shape: torch.Size) -> Tensor | None:
    """One scale, one a row, or one a tile, in a shape that multiplies the weight."""
    if scale.numel() == 1 or scale.shape == shape[:1]:
        return scale.reshape(-1, *[1] * (len(shape) - 1))
    if scale.ndim != len(shape) or not scale.numel():
        return None
    for dim, (tiles, size) in enumerate(zip(scale.shape, shape, strict=True)):
        tile = 1 << (-(-size // tiles) - 1).bit_length()  # a power of two, and the last tile may be short
        if -(-size // tile) != tiles:
            return None
        scale = scale.repeat_interleave(tile, dim).narrow(dim, 0, size)
    return scale


def _from_fork(file: ModelFile, weight: StoredTensor, marker: Marker) -> Marker:
    """Q8_CR and Q4_CR, of molbal's ComfyUI-GGUF, are ComfyUI's own integer formats in I8 tensors."""
    group = marker.get("convrot_groupsize", 256)
    if weight.type == "I8" and len(weight.shape) == 2 and type(group) is int and group > 0:
        if marker.get("format") == "int8_tensorwise":
            rotated = marker.get("convrot") and marker.get("weight_rotated") and weight.shape[1] % group == 0
            return {"format": "int8_tensorwise"} | ({"convrot": True, "convrot_groupsize": group} if rotated else {})
        if (marker.get("format"), marker.get("backing")) == ("int4_cr", "w4a4"):
            return {"format": "convrot_w4a4", "convrot_groupsize": group}
    raise ModelFileError(
        file.path,
        f"holds {weight.name!r} in a fork's retired or unknown format, {marker.get('format')!r}. {_USE_ANOTHER}",
    )


def weights_in(count: int, format_name: str) -> int:
    """How many weights that many stored numbers hold, in one of ComfyUI's formats."""
    return count * 8 // _CODE_BITS.get(format_name, 8)


def marker_in(tensor: Tensor) -> Marker:
    marker: Marker = json.loads(tensor.numpy().tobytes())
    return marker


def _json(file: ModelFile, key: str, text: str | bytes) -> Marker:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise damaged(file.path, f"{key!r} is not a JSON object")
    return value
