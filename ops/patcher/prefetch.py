"""Under DynamicVRAM, send each block's weights in one go, so that they travel while the block before computes.

ComfyUI does this for the few families whose code asks for it. Hooks on the blocks give its queue to all the others.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from comfy_nibble.ops.host import dynamic_vram
from comfy_nibble.ops.host.cast_layers import is_castable
from comfy_nibble.ops.host.patcher_state import sampling_patcher
from comfy_nibble.ops.host.types import Executor
from comfy_nibble.ops.modules import model_state

LARGEST_BLOCK = 512 << 20  # each stream keeps a buffer of a block's size, so a larger one goes in parts
CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def _paged_sizes(module: Module) -> dict[Module, int]:
    """Of the layers that are large enough for DynamicVRAM to stream them."""
    sizes = {}
    for layer in filter(is_castable, module.modules()):
        weight = layer._parameters.get("weight")
        if weight is not None and weight.nbytes > dynamic_vram.SMALLEST_PAGED:
            sizes[layer] = weight.nbytes
    return sizes


def blocks(module: Module, is_in_a_list: bool = False) -> Iterator[Module]:
    """The outermost members of the model's lists that have several streamed layers."""
    for child in module.children():
        sizes = _paged_sizes(child)
        if len(sizes) < 2:
            continue
        if isinstance(child, CONTAINERS):
            yield from blocks(child, is_in_a_list=True)
        elif is_in_a_list and sum(sizes.values()) <= LARGEST_BLOCK:
            yield child
        else:
            yield from blocks(child, is_in_a_list)


def residency_order(blocks: Iterable[Module]) -> dict[Module, int]:
    """The order in which layers should stay resident, lowest first.

    A transfer hides behind one block only, and a model's blocks take about equally long. So whatever the budget, each
    block should have about the same number of bytes left to stream: the block with the most gives up a layer next.
    """
    order = {}
    for block in blocks:
        sizes = _paged_sizes(block)
        left_to_stream = sum(sizes.values())
        for layer in sorted(sizes, key=sizes.__getitem__):
            order[layer] = sizes[layer] // 2 - left_to_stream
            left_to_stream -= sizes[layer]
    return order


def by_block(executor: Executor, *args: object, **kwargs: object) -> Any:
    """A wrapper of `apply_model`."""
    patcher = sampling_patcher(executor.class_obj)
    if patcher is None or not patcher.is_dynamic() or torch.is_grad_enabled():
        return executor(*args, **kwargs)
    prefetcher = dynamic_vram.Prefetcher(patcher.load_device)
    with contextlib.ExitStack() as stack:
        stack.callback(prefetcher.end)
        for block in model_state.of(patcher.model).prefetched_blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda called, _: prefetcher.open(called)))
            stack.enter_context(block.register_forward_hook(lambda called, *_: prefetcher.close(called)))
        return executor(*args, **kwargs)
