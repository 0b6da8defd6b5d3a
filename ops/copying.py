"""`copy_` and `.data =` for quantized tensors: afterwards the destination holds the source's values, or it raised."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.ops.layout import SEALED, reduced

_FLAGS = ("sealed", "detached_view")
_NOT_FORMAT = ("orig_dtype", *_FLAGS)
_PLAIN_DATA: Any = Tensor.data


def planes(tensor: Any) -> dict[str, Tensor]:
    """The plain tensors that a quantized one is made of: its codes, and any scales that lie beside them."""
    return {"qdata": tensor._qdata} | {name: getattr(tensor._params, name) for name in tensor._params._tensor_fields()}


def assembled(like: Any, parts: Mapping[str, Tensor]) -> Any:
    """The inverse of `planes`."""
    scales = {name: part for name, part in parts.items() if name != "qdata"}
    return like._copy_with(parts["qdata"], dataclasses.replace(like._params, **scales))


def format_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for two quantized tensors if, and only if, the bytes of one mean the same in the other."""
    parts = planes(tensor)
    names = [f.name for f in dataclasses.fields(tensor._params) if f.name not in (*parts, *_NOT_FORMAT, "orig_shape")]
    options = [getattr(tensor._params, name) for name in names]
    return tensor._layout_cls, *options, tuple(tensor.shape), *((p.dtype, tuple(p.shape)) for p in parts.values())


def _is(tensor: Any, flag: str) -> bool:
    return bool(getattr(tensor._params, flag, False) or getattr(tensor, flag, False))


def why_read_only(tensor: Any) -> str | None:
    if any(hasattr(part.untyped_storage(), "_nibble_part") for part in planes(tensor).values()):
        return "lies in its file, which is mapped read-only"
    if _is(tensor, "detached_view"):
        return "is a view that cannot pass a write on"
    if _is(tensor, "sealed") and type(tensor) is not kitchen.QuantizedTensor:  # that is one of ComfyUI's buffers
        return SEALED
    return None


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"copy_ cannot write to a quantized tensor that {reason}. Work on its .dequantize() instead.")


def _set_data(to: Any, source: Any) -> None:
    """`to.data = source`. Torch alone would take the source's shape and device, and keep the old codes."""
    is_alike = type(source) is type(to) and format_of(source) == format_of(to)
    if not is_alike or _is(to, "detached_view") or (_is(to, "sealed") and not _has_same_bytes(to, source)):
        raise RuntimeError(
            "These values cannot be assigned to a quantized tensor's .data. "
            "Replace the tensor instead: layer.weight = torch.nn.Parameter(values, requires_grad=False)."
        )
    _PLAIN_DATA.__set__(to, source)
    flags = {name: getattr(to._params, name) for name in _FLAGS if hasattr(to._params, name)}
    to._qdata, to._params = source._qdata, dataclasses.replace(source._params, **flags)
    vars(to).pop("placed", None)  # see `Stored.place`


def _has_same_bytes(first: Any, second: Any) -> bool:
    """As after a move to another device, or a cast."""
    pairs = zip(planes(first).values(), planes(second).values(), strict=True)
    return all(a.flatten().view(torch.uint8).equal(b.flatten().view(torch.uint8).to(a.device)) for a, b in pairs)


data = property(_PLAIN_DATA.__get__, _set_data)


def _encoded(like: Any, values: Tensor) -> Any:
    """`values` in the format of `like`, with fresh scales."""
    if getattr(like._params, "transposed", False):
        return _encoded(like.t(), values.t()).t()
    if not values.isfinite().all():
        raise _refusal("cannot hold the source's infinite or NaN values")
    scale = "recalculate" if values.any() else values.new_ones(())  # a scale of 0 would give NaN
    encoded = like.requantize_from_float(values.contiguous(), scale=scale)
    if format_of(encoded) != format_of(like):
        raise _refusal("has a format with no encoder")
    return encoded


def _copy_distributed(to: Any, source: Any) -> None:
    """Between DTensors. Equal placements copy their local terms, so a sum stays a sum and nothing is sent."""
    from torch.distributed.tensor import Replicate

    term = source.to_local()
    if source.placements != to.placements:
        if any(placement.is_partial("product") for placement in to.placements):
            raise RuntimeError(f"copy_ cannot turn {source.placements} into {to.placements}.")
        term = source.redistribute(placements=[Replicate() if p.is_partial() else p for p in to.placements]).to_local()
        if any(p.is_partial("sum") and to.device_mesh.get_local_rank(i) for i, p in enumerate(to.placements)):
            term = torch.zeros_like(term)  # the first rank holds the whole sum
    to.to_local().copy_(term)


@torch.no_grad()
def copy_(to: Any, source: Any, non_blocking: bool = False) -> Any:
    """What `to.copy_(source)` does for our tensors. As a function, it also takes kitchen's own, and DTensors."""
    packed = isinstance(source, kitchen.QuantizedTensor)
    if hasattr(to, "placements") and hasattr(source, "placements"):
        _copy_distributed(to, source)
        return to
    if not isinstance(to, kitchen.QuantizedTensor):
        return to.copy_(source.dequantize() if packed else reduced(source), non_blocking=non_blocking)
    if reason := why_read_only(to):
        raise _refusal(reason)
    if source.shape != to.shape:
        raise _refusal(f"has shape {tuple(to.shape)}, from one of shape {tuple(source.shape)}")
    if not packed or format_of(source) != format_of(to):
        values = source.dequantize() if packed else reduced(source)
        source = _encoded(to, values.to(to.device, torch.float32))
    for part, new in zip(planes(to).values(), planes(source).values(), strict=True):
        part.copy_(new, non_blocking=non_blocking)
    return to
