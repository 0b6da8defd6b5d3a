"""Under DynamicVRAM, send each block's weights in one go, so that they travel while the block before computes.

ComfyUI does this for the few families whose code asks for it. Hooks on the blocks give its queue to all the others.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management
import comfy.model_prefetch
import torch
from torch.nn import Module

LARGEST_BLOCK = 512 << 20  # each stream keeps a buffer of a block's size, so a larger one goes in parts
CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def _sizes(module: Module) -> dict[Module, int]:
    """Of the layers that are large enough for DynamicVRAM to stream them."""
    held = {m: m._parameters.get("weight") for m in module.modules() if hasattr(m, "comfy_cast_weights")}
    return {layer: weight.nbytes for layer, weight in held.items() if weight is not None and weight.nbytes > 16 << 10}


def blocks(module: Module, repeated: bool = False) -> Iterator[Module]:
    """The outermost members of the model's lists that have several streamed layers."""
    for child in module.children():
        sizes = _sizes(child)
        if len(sizes) < 2:
            continue
        if isinstance(child, CONTAINERS) or not repeated or sum(sizes.values()) > LARGEST_BLOCK:
            yield from blocks(child, repeated or isinstance(child, CONTAINERS))
        else:
            yield child


def ranks(blocks: Iterable[Module]) -> dict[Module, int]:
    """The order in which layers should stay resident, lowest first.

    A transfer hides behind one block only, and a model's blocks take about equally long. So whatever the budget, each
    block should have about the same number of bytes left to stream: the block with the most gives up a layer next.
    """
    order = {}
    for block in blocks:
        sizes = _sizes(block)
        left = sum(sizes.values())
        for layer in sorted(sizes, key=sizes.__getitem__):
            order[layer] = sizes[layer] // 2 - left
            left -= sizes[layer]
    return order


class Step:
    """One call of the model, during which at most one block is open."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.block: Module | None = None
        self.spare_buffers: dict[Any, Any] = {}

    def open(self, block: Module, inputs: Any) -> None:
        if self.block is not None or any(getattr(layer, "_prefetch", None) for layer in block.modules()):
            return  # the model's own code has a queue
        self.queue = comfy.model_prefetch.make_prefetch_queue([block], self.device, {"prefetch_dynamic_vbars": True})
        if self.queue is None:
            return
        comfy.model_prefetch.prefetch_queue_pop(self.queue, self.device, block)
        self.block, self.stream = block, self.queue[0][0]
        self._swap_buffers()

    def close(self, block: Module | None, *_: Any) -> None:
        if block is not None and block is self.block:
            self.block = None
            self._swap_buffers()
            comfy.model_prefetch.prefetch_queue_pop(self.queue, self.device, None)

    def _swap_buffers(self) -> None:
        """An open block may call a layer from elsewhere (an adapter, say), which ComfyUI would stream over the block's
        own weights. So the stream's buffer is on loan to the block, and such a layer gets a second one."""
        buffers = comfy.model_management.STREAM_AIMDO_CAST_BUFFERS
        taken, given = buffers.pop(self.stream, None), self.spare_buffers.pop(self.stream, None)
        if taken is not None:
            self.spare_buffers[self.stream] = taken
        if given is not None:
            buffers[self.stream] = given

    def end(self) -> None:
        self.close(self.block)
        if self.spare_buffers:  # the device may still be reading them
            comfy.model_management.synchronize()


def by_block(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of `apply_model`."""
    patcher = executor.class_obj.current_patcher
    if patcher is None or not patcher.is_dynamic() or torch.is_grad_enabled():
        return executor(*args, **kwargs)
    step = Step(patcher.load_device)
    with contextlib.ExitStack() as stack:
        stack.callback(step.end)
        for block in patcher.blocks():
            stack.enter_context(block.register_forward_pre_hook(step.open))
            stack.enter_context(block.register_forward_hook(step.close))
        return executor(*args, **kwargs)
