"""torch.distributed's collectives on quantized tensors. They carry the codes and their scales, or raise.

The handlers have the signatures of the `c10d` operations, which return their outputs and a handle to wait on.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from comfy_kitchen.tensor import QuantizedTensor
from torch import ScriptObject, Tensor
from torch._ops import OpOverload

from comfy_nibble.ops import parts

_Result = tuple[object, ScriptObject]


def run(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> _Result:
    """These operations do not declare what they write to, so on a decoded copy they would silently do nothing."""
    if func.name() not in _HANDLERS:
        raise RuntimeError(f"{func} cannot work on a quantized tensor. Work on its .dequantize() instead.")
    args = [dist.ProcessGroup.unbox(arg) if isinstance(arg, ScriptObject) else arg for arg in args]
    return _HANDLERS[func.name()](*args, **kwargs)


def _bytes(tensor: QuantizedTensor) -> list[Tensor]:
    """gloo takes no FP8, and sends a strided tensor in storage order."""
    return [plane.view(-1).view(torch.uint8) for plane in parts.planes(tensor).values()]


def _can_exchange(sent: Tensor, written: Sequence[Tensor]) -> bool:
    for tensor in (sent, *written):
        if not isinstance(tensor, QuantizedTensor) or parts.format_of(tensor) != parts.format_of(sent):
            return False
        if not all(plane.is_contiguous() for plane in parts.planes(tensor).values()):
            return False
    return not any(map(parts.why_read_only, written))


def _agree(group: "dist.ProcessGroup", sent: Tensor, written: Sequence[Tensor]) -> None:
    """Two formats can be of one size, so the ranks compare theirs first. All of them raise, or none."""
    is_sound = _can_exchange(sent, written)
    digest = hashlib.sha256(repr(parts.format_of(sent)).encode()).digest() if is_sound else bytes(32)
    mine = torch.tensor(list(digest), dtype=torch.uint8, device=sent.device)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    if not is_sound or any(not torch.equal(theirs, mine) for theirs in everyone):
        raise RuntimeError(
            "A collective on quantized tensors needs the same format and shape on every rank, and contiguous, "
            "writable tensors to receive into."
        )


def _waited(works: Sequence["dist.Work | None"]) -> ScriptObject:
    """The last handle, once all are done."""
    started = [work for work in works if work is not None]
    for work in started:
        work.wait()
    return started[-1].boxed()


def _broadcast(tensors: Sequence[Tensor], group: "dist.ProcessGroup", root: int, *_: object, **__: object) -> _Result:
    (tensor,) = tensors
    _agree(group, tensor, [] if group.rank() == root else [tensor])
    sender = dist.get_global_rank(group, root)
    works = [dist.broadcast(plane, sender, group, async_op=True) for plane in _bytes(tensor)]
    return tensors, _waited(works)


def _all_gather(
    outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], group: "dist.ProcessGroup", *_: object, **__: object
) -> _Result:
    (written,) = outputs
    (sent,) = inputs
    _agree(group, sent, written)
    by_plane = zip(_bytes(sent), *map(_bytes, written), strict=True)
    works = [dist.all_gather(others, mine, group, async_op=True) for mine, *others in by_plane]
    return outputs, _waited(works)


def _all_gather_rows(output: Tensor, sent: Tensor, group: "dist.ProcessGroup", *_: object, **__: object) -> _Result:
    if not all(parts.is_ggml(tensor) and parts.has_whole_rows(tensor) for tensor in (output, sent)):
        raise RuntimeError(
            "Only rows of GGML blocks can be gathered into one tensor, since other formats have a scale for each "
            "tensor. Use all_gather with a list."
        )
    rows = len(sent)
    shares = [output[start : start + rows] for start in range(0, len(output), rows)]
    _shares, work = _all_gather([shares], [sent], group)
    return output, work


_HANDLERS: dict[str, Callable[..., _Result]] = {
    "c10d::broadcast_": _broadcast,
    "c10d::allgather_": _all_gather,
    "c10d::_allgather_base_": _all_gather_rows,
}
