"""A built model's weights as a file must hold them. ComfyUI renames, splits and drops tensors when it loads."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_nibble.loaders.files import dialects
from comfy_nibble.ops.host import detection
from comfy_nibble.ops.host.types import ModelConfig
from comfy_nibble.quantize import sources
from comfy_nibble.quantize.sources import Source, Weight

_ROWS = 1 << 32  # row r of the file's tensor number n is marked n * _ROWS + r


class _SplitRows(NamedTuple):
    """Some rows of one of the model's weights, and their places in the file's tensor."""

    weight: Weight
    rows: Tensor
    places: Tensor


def as_in_a_file(source: Source, config: ModelConfig) -> list[Weight]:
    """Under the model's own names if ComfyUI takes those for the same model, and else as in the model's file."""
    own = _published(source, config)
    if source.file is None:
        return own
    metadata = dialects.metadata(source.file)

    def detected(weights: Sequence[Weight]) -> detection.UnetConfig | None:
        return detection.unet_config(sources.shapes_of(weights), metadata)

    in_file = sources.of_file(source.file, source.host_formats).weights
    originals = [weight.named(weight.inner) for weight in in_file if weight.inner]
    wanted = detected(originals)
    if wanted is None or detected(own) == wanted:  # None: diffusers' names, which a loader translates
        return own
    restored = _restored(source.weights, originals, config)
    held = {weight.name for weight in restored}
    dropped = [weight for weight in originals if weight.name not in held]
    if detected(restored) == detected(restored + dropped):
        return restored
    return restored + dropped  # detection reads one of them


def _published(source: Source, config: ModelConfig) -> list[Weight]:
    """With the names that other programs expect of the family, if ComfyUI turns those back for this model."""
    if source.family.published is None:
        return source.weights
    pattern, replacement = source.family.published
    renamed = [weight.named(re.sub(pattern, replacement, weight.name)) for weight in source.weights]
    loaded = detection.as_loaded(config, detection.stand_ins(sources.shapes_of(renamed)))
    turns_back = loaded.keys() == {weight.name for weight in source.weights}
    return renamed if turns_back else source.weights


def _restored(built: Sequence[Weight], originals: Sequence[Weight], config: ModelConfig) -> list[Weight]:
    """The model's weights in the file's arrangement.

    ComfyUI's own rearranging is run on stand-ins whose rows say where they come from.
    """
    keys = detection.keys_in_model(config, sources.shapes_of(originals))
    name_in_file = {key: name for name, key in keys.items()}
    marked = {weight.name: _marked(number, weight.shape) for number, weight in enumerate(originals)}
    loaded = detection.as_loaded(config, marked)

    restored = []
    split: dict[int, list[_SplitRows]] = defaultdict(list)
    for weight in built:
        if weight.name in name_in_file:
            restored.append(weight.named(name_in_file[weight.name]))
        elif weight.name not in loaded:  # an add-on's
            restored.append(weight)
        else:
            marks = loaded[weight.name].flatten()
            numbers = marks // _ROWS
            for number in numbers.unique().tolist():
                rows = (numbers == number).nonzero().flatten()
                split[number].append(_SplitRows(weight, rows, marks[rows] % _ROWS))
    return restored + [_joined(originals[number], pieces) for number, pieces in split.items()]


def _marked(number: int, shape: tuple[int, ...]) -> Tensor:
    rows = shape[0] if shape else 1
    marks = number * _ROWS + torch.arange(rows)
    return marks.view(rows, *[1] * (len(shape) - 1))


def _joined(original: Weight, pieces: Sequence[_SplitRows]) -> Weight:
    """One of the file's tensors that ComfyUI splits."""

    def gathered(with_patches: bool) -> Tensor:
        whole = torch.zeros(original.shape)
        for weight, rows, places in pieces:
            values = weight.unpatched()
            if with_patches and weight.patch:
                values = weight.patch(values.clone())
            whole[places] = values[rows].view(len(rows), *original.shape[1:])
        return whole

    def patched(_: Tensor) -> Tensor:
        return gathered(with_patches=True)

    parts = [piece.weight for piece in pieces]
    return Weight(
        name=original.name,
        shape=original.shape,
        type=parts[0].type,
        size=sum(part.size for part in parts),
        read=lambda: gathered(with_patches=False),
        inner=original.name,
        patch=patched if any(part.patch for part in parts) else None,
    )
