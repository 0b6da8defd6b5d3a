"""Carrying out ComfyUI's decisions on where the packed layers go: see `Placement`."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import Module

from comfy_nibble.ops.host import dynamic_vram
from comfy_nibble.ops.host import patcher_state as host
from comfy_nibble.ops.modules import model_state
from comfy_nibble.ops.modules.packed_layer import PackedLayer, packed_layers
from comfy_nibble.ops.modules.placement import Placement


@contextlib.contextmanager
def planning(model: Module) -> Iterator[None]:
    """For running ComfyUI's loading code, which then decides on our layers without moving them."""
    state = model_state.of(model)
    was_planning = state.is_planning
    layers = [layer for layer in model.modules() if isinstance(layer, PackedLayer)]
    earlier = {layer: layer.placement for layer in layers if not layer.placement.is_sharded}
    state.is_planning = True
    for layer in earlier:
        vars(layer)["placement"] = Placement.PENDING  # past `Module.__setattr__`, which is slow
    try:
        yield
    finally:
        state.is_planning = was_planning
        for layer, placement in earlier.items():
            if layer.placement is Placement.PENDING:
                vars(layer)["placement"] = placement


def place(patcher: host.PatcherMixin, device: torch.device, offload_device: torch.device) -> None:
    """Moves each layer to where ComfyUI has put it in its books. Those that leave the device go first."""
    is_dynamic = patcher.is_dynamic()
    arriving = []
    for layer in packed_layers(patcher.model).values():
        if layer.placement.is_sharded:
            arriving.append(layer)  # its bias does
        elif is_dynamic and dynamic_vram.is_paged(layer):
            layer.place(offload_device, Placement.PAGED)
        elif not is_dynamic and host.has_offloaded(patcher, layer):
            layer.offload(offload_device)
        else:
            arriving.append(layer)
    for layer in arriving:
        layer.place(device, Placement.RESIDENT)


def unload(model: Module, device: torch.device | None) -> None:
    """With no device, the weights stay where they are. A paged layer keeps its address range."""
    for layer in packed_layers(model).values():
        placement = Placement.PAGED if dynamic_vram.is_paged(layer) else Placement.UNLOADED
        layer.place(device, placement)
