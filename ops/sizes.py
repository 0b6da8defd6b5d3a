"""Device memory that a model needs beyond its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from comfy_nibble.ops import ggml, patches, weights
from comfy_nibble.ops.patches import Patch
from comfy_nibble.ops.stored import Stored

MERGE_COPIES = 3  # in float32: the weight, a patch's product, and that product scaled


class Needs(NamedTuple):
    factors: int = 0  # of patches, for as long as the model is loaded
    scratch: int = 0  # during one layer's call


def _decodes(layer: Stored, dtype: torch.dtype) -> bool:
    if isinstance(layer, torch.nn.Embedding):
        return False
    if ggml.is_ggml(layer.weight):
        return weights.FLOATS.get(layer.weight._params.qtype) != dtype
    return bool(layer._full_precision_mm)


def of(layer: Stored, stack: Sequence[Patch], bias_stack: Sequence[Patch], dtype: torch.dtype) -> Needs:
    if stack and not patches.runs_beside(layer, stack):
        bytes_each = dtype.itemsize + MERGE_COPIES * 4
    else:
        bytes_each = dtype.itemsize * _decodes(layer, dtype)
    return Needs(patches.lasting_bytes(layer, stack, bias_stack, dtype), layer.weight.numel() * bytes_each)


def together(layers: Sequence[Needs]) -> Needs:
    return Needs(sum(layer.factors for layer in layers), max((layer.scratch for layer in layers), default=0))
