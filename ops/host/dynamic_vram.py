"""DynamicVRAM gives each large layer an address range, and pages its weight in for each call that finds it evicted."""

from collections.abc import Iterable
from typing import Any, cast

import comfy.model_management
import comfy.model_prefetch
import comfy_aimdo.model_vbar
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


@mirrors("comfy.ops", if_present="comfy.ops.CombinedLinear")
class _Combinable(Module):
    _combined_linear: object | None  # joins its resident weight to its neighbours', and multiplies without the layers


def _address(module: Module) -> object | None:
    return vars(module).get("_v")


def is_paged(module: Module) -> bool:
    return _address(module) is not None


def is_prefetched(module: Module) -> bool:
    """Whether its weight is held on the device for it, so that a cast moves nothing."""
    return "_prefetch" in vars(module)


def _is_combined(module: Module) -> bool:
    return vars(module).get("_combined_linear") is not None


def separate(layer: Module) -> None:
    """If ComfyUI has joined the layer to others, it must bring their weights again, and decide anew whether to."""
    if is_paged(layer) and _is_combined(layer):
        cast(_Paged, layer)._v_signature = None


def abandon_casts(model: Module) -> None:
    """Nothing of the model counts as being on the device, or on its way there. The device must be idle."""
    for layer in filter(is_paged, model.modules()):
        vars(layer).pop("_prefetch", None)
        cast(_Paged, layer)._v_signature = None
        comfy_aimdo.model_vbar.vbar_unpin(_address(layer))  # which does nothing to a page that is not locked


def stream_count() -> int:
    """Each stream has a buffer for what it brings and that cannot stay resident."""
    return int(comfy.model_management.NUM_STREAMS)


def has_copied(module: Module) -> bool:
    """Whether it has copied the module's weight and bias, to the device or to pinned memory."""
    if not is_paged(module):
        return False
    is_in_pinned_memory = any("pin" in entry for entry in vars(module).get("_pins", {}).values())
    return is_in_pinned_memory or cast(_Paged, module)._v_signature is not None


class Residency:
    """What is in the address ranges of some layers now. DynamicVRAM forgets that when a model's patches change.

    Joined layers are left out: ComfyUI would take their joint weight for valid too, and pass their patches by.
    """

    def __init__(self, layers: Iterable[Module]) -> None:
        paged = [cast(_Paged, layer) for layer in layers if is_paged(layer) and not _is_combined(layer)]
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
        """If this raises, the block's layers are in no usable state: see `recovery`."""
        if self._block is not None:
            return
        if any(map(is_prefetched, block.modules())):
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

    def free_buffers(self) -> None:
        """Those of this device's streams, which have grown to a block's size. No block may be open."""
        comfy.model_management.synchronize()
        self._spare_buffers.clear()
        for stream in comfy.model_management.STREAMS.get(self._device, ()):
            comfy.model_management.STREAM_AIMDO_CAST_BUFFERS.pop(stream, None)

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
