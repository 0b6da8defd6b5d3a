"""A native format is offered only once the installed ComfyUI has read back what we write in it."""

import functools
import logging
from pathlib import Path

import torch

from comfy_nibble.ops.host import native_formats
from comfy_nibble.quantize import native, presets

_SHAPE = 32, 256  # the least that every format holds
_MOST_ERROR = 0.25  # 4-bit formats lose about 0.1
_MOST_DISAGREEMENT = 1e-3


def names() -> list[str]:
    """As ComfyUI calls them."""
    return [name for name, layout in native_formats.registered_formats().items() if round_trips(name, layout)]


@functools.cache
def round_trips(name: str, layout: str) -> bool:
    try:
        _try(presets.our_name_for(name), {name: layout})
    except Exception as error:  # a later ComfyUI's format may fail in any way
        logging.info(f"Nibble: {name} is not offered as a preset, since a trial of it failed: {error}")
        return False
    return True


@torch.inference_mode()
def _try(kind: str, host_formats: native.HostFormats) -> None:
    values = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0))
    layer, held = native.encode(kind, values, float(values.abs().max()), host_formats)
    if not (held - values).norm() < _MOST_ERROR * values.norm():
        raise ValueError("it loses the weights")
    readings = {
        "ComfyUI": native_formats.weight_loaded_from(layer, _SHAPE),
        "this pack": native.decode("weight", layer, native.shape_of(kind, layer), host_formats, Path("The trial")),
    }
    for reader, found in readings.items():
        if found.shape != held.shape or not (found - held).norm() < _MOST_DISAGREEMENT * held.norm():
            raise ValueError(f"{reader} reads other weights than were written")
