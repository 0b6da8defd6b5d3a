"""DynamicVRAM gives each large layer an address range, and pages its weight in for each call that finds it evicted."""

from collections.abc import Iterable
from typing import Any, cast

import comfy.model_management
import comfy.model_prefetch
import torch
from torch.nn import Module

from comfy_nibble.ops.host.contract import mirrors

SMALLEST_PAGED = 16 << 10  # a layer of no more bytes is loaded for good


@mirrors("comfy.model_patcher")
class _Paged(Module):
    """What it keeps on a layer. Other layers lack these, so they are looked for with a default."""

    _v: object  # the address range
    _v_signature: object | None  # of what the range holds; None while that is nothing
    _pins: dict[str, dict[str, object]]  # its copies in pinned memory


@mirrors("comfy.model_prefetch")
class _Prefetched(Module):
    _prefetch: dict[str, object]  # while the layer's weight is on its way, or in use


def _address(module: Module) -> object | None:
    return vars(module).get("_v")


def is_paged(module: Module) -> bool:
    return _address(module) is not None


def has_copied(module: Module) -> bool:
    """Whether it has copied the module's weight and bias, to the device or to pinned memory."""
    if not is_paged(module):
        return False
    is_in_pinned_memory = any("pin" in entry for entry in vars(module).get("_pins", {}).values())
    return is_in_pinned_memory or cast(_Paged, module)._v_signature is not None


class Residency:
    """What is in the address ranges of some layers now. DynamicVRAM forgets that when a model's patches change."""

    def __init__(self, layers: Iterable[Module]) -> None:
        paged = [cast(_Paged, layer) for layer in layers if is_paged(layer)]
        self._known = {cast(Module, layer): (layer._v, layer._v_signature) for layer in paged}

    def restore(self, unchanged: Iterable[Module]) -> None:
        """For the layers whose weights are the same as they were."""
        for layer in self._known.keys() & unchanged:
            address, signature = self._known[layer]
            if _address(layer) is address:
                cast(_Paged, layer)._v_signature = signature


class Prefetcher:
    """Sends a block's weights in one go, on a stream of their own. At most one block is open at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._block: Module | None = None
        self._queue: list[Any] | None = None
        self._stream: object = None
        self._spare_buffers: dict[object, object] = {}

    def open(self, block: Module) -> None:
        if self._block is not None:
            return
        if any(vars(layer).get("_prefetch") for layer in block.modules()):
            return  # the model's own code has a queue
        self._queue = comfy.model_prefetch.make_prefetch_queue(
            queue=[block], device=self._device, transformer_options={"prefetch_dynamic_vbars": True}
        )
        if self._queue is None:
            return
        comfy.model_prefetch.prefetch_queue_pop(self._queue, device=self._device, module=block)
        self._block = block
        self._stream = self._queue[0][0]  # the head of the queue is now (stream, what it carries)
        self._swap_buffers()

    def close(self, block: Module) -> None:
        if block is self._block:
            self._block = None
            self._swap_buffers()
            comfy.model_prefetch.prefetch_queue_pop(self._queue, device=self._device, module=None)

    def end(self) -> None:
        if self._block is not None:
            self.close(self._block)
        if self._spare_buffers:  # the device may still be reading them
            comfy.model_management.synchronize()

    def _swap_buffers(self) -> None:
        """An open block may call a layer from elsewhere (an adapter, say), which ComfyUI would stream over the block's
        own weights. So the stream's buffer is on loan to the block, and such a layer gets a second one."""
        buffers = comfy.model_management.STREAM_AIMDO_CAST_BUFFERS
        taken = buffers.pop(self._stream, None)
        given = self._spare_buffers.pop(self._stream, None)
        if taken is not None:
            self._spare_buffers[self._stream] = taken
        if given is not None:
            buffers[self._stream] = given
