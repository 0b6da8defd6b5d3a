"""ComfyUI's own quantized formats, made and read with kitchen's layouts. A layer is its tensors by their last names."""

import sys
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.files import scales
from comfy_nibble.ops import weights
from comfy_nibble.quantize.presets import NATIVE

Layer = dict[str, Tensor]

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LAYOUTS = dict.fromkeys(_FP8, kitchen.TensorCoreFP8Layout) | {
    "mxfp8": kitchen.TensorCoreMXFP8Layout,
    "nvfp4": kitchen.TensorCoreNVFP4Layout,
    "int8": kitchen.TensorWiseINT8Layout,
    "convrot_w4a4": kitchen.TensorCoreConvRotW4A4Layout,
}
_BITS = {"fp8_e4m3": 8, "fp8_e5m2": 8, "mxfp8": 8.25, "nvfp4": 4.5, "int8": 8, "convrot_w4a4": 4}
_BITS |= {"asym_w4a8_int8": 4.5, "w6a8_int8": 6.5}  # of ComfyUI after 0.30, with a byte of scale for each 16
_ROTATED = 256  # columns that a Hadamard rotation mixes
_LEAST_SCALE = 2.0**-126  # zero would divide, and a subnormal's reciprocal is infinite
_MARKED = ("convrot", "convrot_groupsize", "group_size")


def type_of(marker: scales.Marker) -> str:
    return next((ours for ours, theirs in NATIVE.items() if theirs == marker["format"]), marker["format"])


def bits(kind: str) -> float:
    """For each weight. A format that we do not know is taken to be no larger than the 8-bit ones."""
    return _BITS.get(kind, 8)


def fits(kind: str, shape: tuple[int, ...]) -> bool:
    """Without padding, which would hide the layer's shape from ComfyUI's detection."""
    rows, columns = shape
    if kind in (*_FP8, "int8"):
        return True
    return rows % 32 == 0 and columns % (32 if kind in ("mxfp8", "nvfp4") else _ROTATED) == 0


def is_by_rows(kind: str) -> bool:
    """Whether slabs of 128 rows can be encoded apart and joined."""
    return kind in _LAYOUTS


def shape_of(kind: str, layer: Layer) -> tuple[int, ...]:
    *rows, columns = layer["weight"].shape
    return *rows, scales.weights_in(columns, kind)


def encode(kind: str, values: Tensor, peak: float) -> tuple[Layer, Tensor]:
    """float32 [rows, columns], of a matrix whose largest magnitude is `peak` -> its layer, and what that holds."""
    options: dict[str, Any] = {}
    if kind in _FP8:
        options = {"dtype": _FP8[kind], "scale": _scale(peak / torch.finfo(_FP8[kind]).max)}
    elif kind == "nvfp4":
        options = {"scale": _scale(peak / (448 * 6))}
    elif kind == "int8":
        options = {"per_channel": True, "convrot": values.shape[1] % _ROTATED == 0}
    layout = _layout(kind)
    codes, params = layout.quantize(values, **options)
    layer = {f"weight{ending}": part for ending, part in layout.state_dict_tensors(codes, params).items()}
    if kind == "mxfp8":
        layer["weight_scale"] = layer["weight_scale"].view(torch.uint8)  # DynamicVRAM's reader has no E8M0
    marker = {"format": NATIVE.get(kind, kind)}
    if vars(params).get("convrot", True):
        marker |= {name: value for name, value in vars(params).items() if name in _MARKED}
    layer["comfy_quant"] = weights.marker_tensor(marker)
    return layer, layout.dequantize(codes, params)


def joined(slabs: list[Layer]) -> Layer:
    return {
        leaf: torch.cat([slab[leaf] for slab in slabs]) if first.ndim and leaf != "comfy_quant" else first
        for leaf, first in slabs[0].items()
    }


def decode(name: str, layer: Layer, shape: tuple[int, ...]) -> Tensor:
    """The float32 weight that does what the layer does."""
    marker = scales.marker_in(layer["comfy_quant"])
    kind, codes, scale = type_of(marker), layer["weight"], layer.get("weight_scale")
    if scale is not None and kind in _FP8:
        values = codes.view(_FP8[kind]).float().mul_(scale.float().reshape(-1, *[1] * (codes.ndim - 1)))
    else:
        try:
            values = _dequantized(kind, marker, layer, shape)
        except (KeyError, ValueError, TypeError, RuntimeError, AssertionError) as error:
            raise NibbleError(
                f"{name!r} is stored as {kind!r} in a way that cannot be decoded. Use the model's unquantized file."
            ) from error
    return values * layer["pre_quant_scale"].float() if "pre_quant_scale" in layer else values


def _dequantized(kind: str, marker: scales.Marker, layer: Layer, shape: tuple[int, ...]) -> Tensor:
    layout, codes = _layout(kind), layer["weight"]
    scale = layer["weight_s_rel" if "weight_s_rel" in layer else "weight_scale"]
    fields = {name: value for name, value in (marker.get("params", {}) | marker).items() if name in _MARKED}
    if kind == "mxfp8":
        codes, scale = codes.view(torch.float8_e4m3fn), scale.view(torch.float8_e8m0fnu)
    elif kind == "nvfp4":
        scale, fields = layer["weight_scale_2"], {"block_scale": scale.view(torch.float8_e4m3fn)}
    elif kind == "convrot_w4a4":
        fields.pop("convrot", None)
    elif "weight_s_rel" in layer:
        scale = scale.view(torch.float8_e4m3fn) if scale.dtype == torch.uint8 else scale
        fields.pop("convrot", None)
        fields |= {"s_channel": layer["weight_s_channel"], "codebook": layer.get("weight_codebook")}
    params = layout.Params(scale=scale, orig_dtype=torch.float32, orig_shape=shape, **fields)
    values: Tensor = layout.dequantize(codes, params)
    return values[: shape[0], : shape[1]]


def _scale(wanted: float) -> Tensor:
    return torch.tensor(max(wanted, _LEAST_SCALE) if wanted else 1.0, dtype=torch.float32)


def _layout(kind: str) -> Any:
    """KeyError for a format that only ComfyUI knows, unless it is running and does."""
    if kind in _LAYOUTS:
        return _LAYOUTS[kind]
    return kitchen.get_layout_class(sys.modules["comfy.quant_ops"].QUANT_ALGOS[kind]["comfy_tensor_layout"])
