"""torch.distributed's collectives on quantized tensors. They carry the codes and their scales, or raise."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.ops.copying import format_of, planes, why_read_only
from comfy_nibble.ops.layout import has_whole_rows, is_ggml


def _bytes(tensor: Any) -> list[Tensor]:
    """gloo takes no FP8, and sends a strided tensor in storage order."""
    return [part.view(-1).view(torch.uint8) for part in planes(tensor).values()]


def _agree(group: Any, sent: Any, written: Sequence[Any]) -> None:
    """Two formats can be of one size, so the ranks compare theirs first. All of them raise, or none."""
    tensors = [sent, *written]
    sound = all(isinstance(t, kitchen.QuantizedTensor) and format_of(t) == format_of(sent) for t in tensors)
    sound = sound and all(part.is_contiguous() for t in tensors for part in planes(t).values())
    sound = sound and not any(map(why_read_only, written))
    digest = hashlib.sha256(repr(format_of(sent)).encode()).digest() if sound else bytes(32)
    mine = torch.tensor(list(digest), dtype=torch.uint8, device=sent.device)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    if not sound or any(not torch.equal(theirs, mine) for theirs in everyone):
        raise RuntimeError(
            "A collective on quantized tensors needs the same format and shape on every rank, and contiguous, "
            "writable tensors to receive into."
        )


def _waited(works: Sequence[Any]) -> Any:
    for work in works:
        work.wait()
    return works[-1].boxed()


def _broadcast(tensors: Sequence[Any], group: Any, root: int, *_: Any, **__: Any) -> Any:
    (tensor,), source = tensors, dist.get_global_rank(group, root)
    _agree(group, tensor, [] if group.rank() == root else [tensor])
    return tensors, _waited([dist.broadcast(part, source, group, async_op=True) for part in _bytes(tensor)])


def _all_gather(outputs: Sequence[Sequence[Any]], inputs: Sequence[Any], group: Any, *_: Any, **__: Any) -> Any:
    (written,), (sent,) = outputs, inputs
    _agree(group, sent, written)
    parts = zip(*map(_bytes, (sent, *written)), strict=True)
    return outputs, _waited([dist.all_gather(others, mine, group, async_op=True) for mine, *others in parts])


def _all_gather_rows(output: Any, sent: Any, group: Any, *_: Any, **__: Any) -> Any:
    if not all(is_ggml(tensor) and has_whole_rows(tensor) for tensor in (output, sent)):
        raise RuntimeError(
            "Only rows of GGML blocks can be gathered into one tensor, since other formats have a scale for each "
            "tensor. Use all_gather with a list."
        )
    rows = len(sent)
    return output, _all_gather([[output[i : i + rows] for i in range(0, len(output), rows)]], [sent], group)[1]


_HANDLERS: dict[str, Any] = {
    "c10d::broadcast_": _broadcast,
    "c10d::allgather_": _all_gather,
    "c10d::_allgather_base_": _all_gather_rows,
}


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These operations do not declare what they write to, so on a decoded copy they would silently do nothing."""
    if func.name() not in _HANDLERS:
        raise RuntimeError(f"{func} cannot work on a quantized tensor. Work on its .dequantize() instead.")
    args = [dist.ProcessGroup.unbox(arg) if isinstance(arg, torch.ScriptObject) else arg for arg in args]
    return _HANDLERS[func.name()](*args, **kwargs)
