"""Under DynamicVRAM, send each block's weights in one go, so that they travel while the block before computes.

ComfyUI does this for the few families whose code asks for it. Hooks on the blocks give its queue to all the others.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management
import torch
from torch.nn import Module

from comfy_nibble import safety
from comfy_nibble.ops.host import dynamic_vram, recovery
from comfy_nibble.ops.host.cast_layers import is_castable
from comfy_nibble.ops.host.patcher_state import sampling_patcher
from comfy_nibble.ops.host.types import Executor, ModelPatcher
from comfy_nibble.ops.modules import model_state

# Each stream keeps a buffer of a block's size, which DynamicVRAM cannot evict. So a larger block goes in parts.
LARGEST_BLOCK = 512 << 20
LARGEST_SHARE = 1 / 16  # of the device's memory
CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def _paged_sizes(module: Module) -> dict[Module, int]:
    """Of the layers that are large enough for DynamicVRAM to stream them."""
    sizes = {}
    for layer in filter(is_castable, module.modules()):
        weight = layer._parameters.get("weight")
        if weight is not None and weight.nbytes > dynamic_vram.SMALLEST_PAGED:
            sizes[layer] = weight.nbytes
    return sizes


def largest_block(device_bytes: int) -> int:
    return min(LARGEST_BLOCK, int(LARGEST_SHARE * device_bytes))


def blocks(module: Module, largest: int, is_in_a_list: bool = False) -> Iterator[Module]:
    """The outermost members of the model's lists that have several streamed layers."""
    for child in module.children():
        sizes = _paged_sizes(child)
        if len(sizes) < 2:
            continue
        if isinstance(child, CONTAINERS):
            yield from blocks(child, largest, is_in_a_list=True)
        elif is_in_a_list and sum(sizes.values()) <= largest:
            yield child
        else:
            yield from blocks(child, largest, is_in_a_list)


def buffer_bytes(blocks: Iterable[Module]) -> int:
    """What the streams' buffers grow to when nothing is resident."""
    sizes = [sum(map(comfy.model_management.module_size, _paged_sizes(block))) for block in blocks]
    return dynamic_vram.stream_count() * max(sizes, default=0)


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


def is_on(patcher: ModelPatcher) -> bool:
    if not patcher.is_dynamic() or safety.is_off(safety.Feature.PREFETCH):
        return False
    return not model_state.of(patcher.model).has_failed_to_prefetch


def by_block(executor: Executor, *args: object, **kwargs: object) -> Any:
    """A wrapper of `apply_model`."""
    patcher = sampling_patcher(executor.class_obj)
    if patcher is None or not is_on(patcher) or torch.is_grad_enabled():
        return executor(*args, **kwargs)
    prefetcher = dynamic_vram.Prefetcher(patcher.load_device)
    model = patcher.model
    with contextlib.ExitStack() as stack:
        stack.callback(prefetcher.end)
        for block in model_state.of(model).prefetched_blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda called, _: _open(prefetcher, called, model)))
            stack.enter_context(block.register_forward_hook(lambda called, *_: prefetcher.close(called)))
        return executor(*args, **kwargs)


def _open(prefetcher: dynamic_vram.Prefetcher, block: Module, model: Module) -> None:
    """Where a block finds no room, its layers may. Only trying tells: other programs take memory too."""
    state = model_state.of(model)
    if state.has_failed_to_prefetch:
        return
    try:
        prefetcher.open(block)
    except RuntimeError as error:  # aimdo has no class of its own for a lack of memory
        logging.warning("Nibble: a block could not be sent whole (%s), so this model goes layer by layer.", str(error))
        state.has_failed_to_prefetch = True
    if state.has_failed_to_prefetch:  # not in the handler, where the traceback would keep the buffer alive
        recovery.start_afresh(model)
        prefetcher.free_buffers()
