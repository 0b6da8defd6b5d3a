"""What a quantized tensor is made of: its codes, the name of its layout, and its parameters.

Kitchen keeps these under private names, which only this module reads or writes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from comfy_kitchen import tensor as kitchen
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedTensor
from torch import Tensor

from comfy_nibble.kernels.formats import FORMATS, Packed

GGML_LAYOUT = "NibbleGGML"
FILE_TAG = "_nibble_part"  # on a storage that lies in a mapped file: that file
PINNABLE_NAME = "QuantizedTensor"  # ComfyUI pins a quantized tensor only if this is its class's `__name__`
SEALED = "is a model's stored weight, whose patches run beside it"

# A GGML tensor has these flags among its parameters, and a tensor of any other layout has them as attributes.
_FLAGS = ("sealed", "detached_view")


def codes(tensor: QuantizedTensor) -> Tensor:
    qdata: Tensor = tensor._qdata
    return qdata


def layout_name(tensor: Tensor) -> str | None:
    """None for a plain tensor."""
    return tensor._layout_cls if isinstance(tensor, QuantizedTensor) else None


def planes(tensor: QuantizedTensor) -> dict[str, Tensor]:
    """The plain tensors that a quantized one is made of: its codes, and any scales that lie beside them."""
    scales = {name: getattr(tensor._params, name) for name in tensor._params._tensor_fields()}
    return {"qdata": tensor._qdata, **scales}


def assembled(like: QuantizedTensor, new_planes: Mapping[str, Tensor]) -> QuantizedTensor:
    """The inverse of `planes`."""
    scales = {name: plane for name, plane in new_planes.items() if name != "qdata"}
    return with_parts(like, new_planes["qdata"], dataclasses.replace(like._params, **scales))


def with_parts(like: QuantizedTensor, qdata: Tensor, params: BaseLayoutParams) -> QuantizedTensor:
    """A new tensor of the same class and layout."""
    return like._copy_with(qdata, params)


def taken_apart(tensor: QuantizedTensor) -> tuple[str, Tensor, dict[str, Any]]:
    """The layout's name, the codes, and the parameters by name."""
    fields = {field.name: getattr(tensor._params, field.name) for field in dataclasses.fields(tensor._params)}
    return tensor._layout_cls, tensor._qdata, fields


def put_together(layout: str, qdata: Tensor, fields: Mapping[str, Any]) -> QuantizedTensor:
    """The inverse of `taken_apart`, in kitchen's own class: see `sealing.guarded`."""
    return QuantizedTensor(qdata, layout, kitchen.get_layout_class(layout).Params(**fields))


def from_attributes(kind: type[QuantizedTensor], attributes: Mapping[str, Any]) -> QuantizedTensor:
    """The tensor whose `vars()` these are."""
    tensor = kind(attributes["_qdata"], attributes["_layout_cls"], attributes["_params"])
    vars(tensor).update(attributes)
    return tensor


def set_params(tensor: QuantizedTensor, params: BaseLayoutParams) -> None:
    tensor._params = params


def take_over(tensor: QuantizedTensor, source: QuantizedTensor) -> None:
    """The tensor gets the codes and scales of `source`, and keeps its own flags."""
    flags = {name: getattr(tensor._params, name) for name in _FLAGS if hasattr(tensor._params, name)}
    tensor._qdata = source._qdata
    tensor._params = dataclasses.replace(source._params, **flags)


def format_of(tensor: QuantizedTensor) -> tuple[object, ...]:
    """Equal for two quantized tensors if, and only if, the bytes of one mean the same in the other.

    Its repr is in the keys of sharded checkpoints.
    """
    own_planes = planes(tensor)
    layout, _, fields = taken_apart(tensor)
    not_options = {*own_planes, *_FLAGS, "orig_dtype", "orig_shape"}
    options = [value for name, value in fields.items() if name not in not_options]
    geometry = [(plane.dtype, tuple(plane.shape)) for plane in own_planes.values()]
    return layout, *options, tuple(tensor.shape), *geometry


def is_transposed(tensor: QuantizedTensor) -> bool:
    """Not every layout can be."""
    return bool(getattr(tensor._params, "transposed", False))


# ---- What may be written to


def _has_flag(tensor: QuantizedTensor, flag: str) -> bool:
    return bool(getattr(tensor._params, flag, False) or getattr(tensor, flag, False))


def is_sealed(tensor: QuantizedTensor) -> bool:
    return _has_flag(tensor, "sealed")


def is_detached_view(tensor: QuantizedTensor) -> bool:
    """Whether it stands for a view that could not share its base's bytes, so that a write would be lost."""
    return _has_flag(tensor, "detached_view")


def why_read_only(tensor: QuantizedTensor) -> str | None:
    if any(hasattr(plane.untyped_storage(), FILE_TAG) for plane in planes(tensor).values()):
        return "lies in its file, which is mapped read-only"
    if is_detached_view(tensor):
        return "is a view that cannot pass a write on"
    is_streaming_buffer = type(tensor) is QuantizedTensor  # ComfyUI makes those with a weight's parameters
    if is_sealed(tensor) and not is_streaming_buffer:
        return SEALED
    return None


# ---- GGML blocks


def is_ggml(tensor: object) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == GGML_LAYOUT


def packed(tensor: QuantizedTensor) -> Packed:
    """A GGML tensor's stored matrix. Its rows are the tensor's own only if `has_whole_rows`."""
    return Packed(FORMATS[tensor._params.qtype], tensor._qdata)


def has_whole_rows(tensor: QuantizedTensor) -> bool:
    """Whether row i of the storage is exactly `tensor[i]`, so that rows can be sliced, gathered and multiplied."""
    params = tensor._params
    return not params.transposed and len(params.orig_shape) > 1 and len(tensor._qdata) == params.orig_shape[0]


# ---- DTensors


def reduced(tensor: Tensor) -> Tensor:
    """A DTensor's whole value. Quantizing is not linear, so the terms of a `Partial` one must be added first."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
