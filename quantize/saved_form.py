"""A built model's weights as a file must hold them. ComfyUI renames, splits and drops tensors when it loads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_detection
import torch
from torch import Tensor

from comfy_nibble.loaders.files import dialects
from comfy_nibble.quantize import sources
from comfy_nibble.quantize.sources import Source, Weight

_ROWS = 1 << 32  # row r of the file's tensor number n is marked n * _ROWS + r
Piece = tuple[Weight, Tensor, Tensor]  # a model's weight, some of its rows, and their places in the file's tensor


def as_in_a_file(source: Source, config: Any) -> list[Weight]:
    """Under the model's own names if ComfyUI takes those for the same model, and else as in the model's file."""
    own = _published(source, config)
    if source.file is None:
        return own
    metadata = dialects.metadata(source.file)
    originals = [weight for weight in sources.of_file(source.file).weights if weight.inner]
    wanted = _detected(originals, metadata)
    if wanted is None or _detected(own, metadata) == wanted:  # None: diffusers' names, which a loader translates
        return own
    restored, unused = _restored(source.weights, originals, config)
    if _detected(restored, metadata) == _detected(restored + unused, metadata):
        return restored
    return restored + unused  # detection reads one of them


def _named(weight: Weight, name: str) -> Weight:
    return replace(weight, name=name, inner=name)


def _stand_ins(weights: Sequence[Weight]) -> dict[str, Tensor]:
    return {weight.inner or "": torch.empty(weight.shape, device="meta") for weight in weights}


def _detected(weights: Sequence[Weight], metadata: Mapping[str, str]) -> Any:
    try:
        return comfy.model_detection.detect_unet_config(_stand_ins(weights), "", metadata)
    except LookupError:  # detection reads whichever keys it expects
        return None


def _published(source: Source, config: Any) -> list[Weight]:
    """With the names that other programs expect of the family, if ComfyUI turns those back for this model."""
    if source.family.published is None:
        return source.weights
    renamed = [_named(weight, re.sub(*source.family.published, weight.name)) for weight in source.weights]
    loaded = config.process_unet_state_dict(_stand_ins(renamed))
    return renamed if loaded.keys() == {weight.name for weight in source.weights} else source.weights


def _restored(built: Sequence[Weight], originals: Sequence[Weight], config: Any) -> tuple[list[Weight], list[Weight]]:
    """The model's weights in the file's arrangement, and the file's tensors that the model does not hold.

    ComfyUI's own rearranging is run on stand-ins whose rows say where they come from.
    """
    marked = {weight.inner: _marked(number, weight.shape) for number, weight in enumerate(originals)}
    name_of = {id(marks): name or "" for name, marks in marked.items()}
    loaded = config.process_unet_state_dict(dict(marked))
    restored: list[Weight] = []
    pieces: dict[int, list[Piece]] = {}
    for weight in built:
        marks = loaded.get(weight.name)
        if marks is None or id(marks) in name_of:  # an add-on's, or only renamed
            restored.append(_named(weight, name_of.get(id(marks), weight.name)))
            continue
        numbers, places = marks.flatten() // _ROWS, marks.flatten() % _ROWS
        for number in numbers.unique().tolist():
            rows = (numbers == number).nonzero().flatten()
            pieces.setdefault(number, []).append((weight, rows, places[rows]))
    restored += [_joined(originals[number], parts) for number, parts in pieces.items()]
    held = {weight.name for weight in restored}
    return restored, [_named(weight, weight.inner or "") for weight in originals if weight.inner not in held]


def _marked(number: int, shape: tuple[int, ...]) -> Tensor:
    rows = shape[0] if shape else 1
    return (number * _ROWS + torch.arange(rows)).view(rows, *[1] * (len(shape) - 1))


def _joined(original: Weight, pieces: Sequence[Piece]) -> Weight:
    """One of the file's tensors that ComfyUI splits."""

    def gathered(patched: bool, *_: Tensor) -> Tensor:
        whole = torch.zeros(original.shape)
        for weight, rows, places in pieces:
            values = weight.unpatched()
            if patched and weight.patch:
                values = weight.patch(values.clone())
            whole[places] = values[rows].view(len(rows), *original.shape[1:])
        return whole

    parts = [weight for weight, *_ in pieces]
    name, size = original.inner or "", sum(part.size for part in parts)
    patch = partial(gathered, True) if any(part.patch for part in parts) else None
    return Weight(name, original.shape, parts[0].type, size, partial(gathered, False), inner=name, patch=patch)
