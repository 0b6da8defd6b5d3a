"""`copy_` and `.data =` for quantized tensors: afterwards the destination holds the source's values, or it raised."""

from typing import TYPE_CHECKING, Any, cast

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfy_nibble.ops import parts

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PLAIN_DATA: Any = Tensor.data  # the descriptor


@torch.no_grad()
def copy_(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """What `to.copy_(source)` does for our tensors. As a function, it also takes kitchen's own, and DTensors."""
    if hasattr(to, "placements") and hasattr(source, "placements"):
        _copy_distributed(cast("DTensor", to), cast("DTensor", source))
        return to
    if not isinstance(to, QuantizedTensor):
        return to.copy_(_values(source), non_blocking=non_blocking)
    if reason := parts.why_read_only(to):
        raise _refusal(reason)
    if source.shape != to.shape:
        raise _refusal(f"has shape {tuple(to.shape)}, from one of shape {tuple(source.shape)}")
    if not isinstance(source, QuantizedTensor) or parts.format_of(source) != parts.format_of(to):
        source = _encoded(to, _values(source).to(to.device, torch.float32))
    for plane, new in zip(parts.planes(to).values(), parts.planes(source).values(), strict=True):
        plane.copy_(new, non_blocking=non_blocking)
    return cast(Tensor, to)


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"copy_ cannot write to a quantized tensor that {reason}. Work on its .dequantize() instead.")


def _values(source: Tensor) -> Tensor:
    return source.dequantize() if isinstance(source, QuantizedTensor) else parts.reduced(source)


def _encoded(like: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    """`values` in the format of `like`, with fresh scales."""
    if parts.is_transposed(like):
        return _encoded(like.t(), values.t()).t()
    if not values.isfinite().all():
        raise _refusal("cannot hold the source's infinite or NaN values")
    scale = "recalculate" if values.any() else values.new_ones(())  # a scale of 0 would give NaN
    encoded = like.requantize_from_float(values.contiguous(), scale=scale)
    if parts.format_of(encoded) != parts.format_of(like):
        raise _refusal("has a format with no encoder")
    return encoded


def _copy_distributed(to: "DTensor", source: "DTensor") -> None:
    """Equal placements copy their local terms, so a sum stays a sum and nothing is sent."""
    from torch.distributed.tensor import Replicate

    if source.placements == to.placements:
        to.to_local().copy_(source.to_local())
        return
    if any(placement.is_partial("product") for placement in to.placements):
        raise RuntimeError(f"copy_ cannot turn {source.placements} into {to.placements}.")
    whole = [Replicate() if placement.is_partial() else placement for placement in to.placements]
    term = source.redistribute(placements=whole).to_local()
    summed_axes = [axis for axis, placement in enumerate(to.placements) if placement.is_partial("sum")]
    if any(to.device_mesh.get_local_rank(axis) for axis in summed_axes):
        term = torch.zeros_like(term)  # the first rank holds the whole sum
    to.to_local().copy_(term)


def _set_data(to: QuantizedTensor, source: Tensor) -> None:
    """`to.data = source`. Torch alone would take the source's shape and device, and keep the old codes."""
    if not _can_take_over(to, source):
        raise RuntimeError(
            "These values cannot be assigned to a quantized tensor's .data. "
            "Replace the tensor instead: layer.weight = torch.nn.Parameter(values, requires_grad=False)."
        )
    _PLAIN_DATA.__set__(to, source)
    parts.take_over(to, source)


def _can_take_over(to: QuantizedTensor, source: Tensor) -> bool:
    if type(source) is not type(to) or parts.format_of(source) != parts.format_of(to):
        return False
    if parts.is_detached_view(to):
        return False
    return not parts.is_sealed(to) or _has_same_bytes(to, source)


def _has_same_bytes(first: QuantizedTensor, second: QuantizedTensor) -> bool:
    """As after a move to another device, or a cast."""
    for ours, theirs in zip(parts.planes(first).values(), parts.planes(second).values(), strict=True):
        their_bytes = theirs.flatten().view(torch.uint8).to(ours.device)
        if not ours.flatten().view(torch.uint8).equal(their_bytes):
            return False
    return True


data = property(_PLAIN_DATA.__get__, _set_data)
