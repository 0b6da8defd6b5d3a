"""Device memory that a model needs beyond its weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy.weight_adapter import LoHaAdapter

from comfy_nibble.kernels import gpu, low_rank
from comfy_nibble.kernels.formats import FLOATS
from comfy_nibble.ops import weights
from comfy_nibble.ops.modules.layers import Linear
from comfy_nibble.ops.modules.packed_layer import Stored
from comfy_nibble.ops.patches import branches, preparing
from comfy_nibble.ops.patches.preparing import Patch

TOKENS = 4096  # a typical call; what grows beyond it is in ComfyUI's own estimate for activations
MERGE_COPIES = 3  # in float32: the weight, a patch's product, and that product scaled


class Needs(NamedTuple):
    factors: int = 0  # of patches, for as long as the model is loaded
    scratch: int = 0  # during one layer's call


def _scratch(layer: Any, dtype: torch.dtype) -> int:
    if isinstance(layer, torch.nn.Embedding):
        return 0
    linear, rows = isinstance(layer, Linear), weights.matrix(layer.weight)
    if linear and layer.runs_natively(layer.weight) and not layer._full_precision_mm:
        return 0
    if rows is not None and rows.format.name in FLOATS:
        return 0 if FLOATS[rows.format.name] == dtype else int(layer.weight.numel()) * dtype.itemsize
    if rows is not None and linear:
        return gpu.scratch_bytes(TOKENS, rows.shape, dtype, layer.fast)
    return int(layer.weight.numel()) // getattr(layer, "num_experts", 1) * dtype.itemsize


def of(layer: Stored, stack: Sequence[Patch], bias_stack: Sequence[Patch], dtype: torch.dtype) -> Needs:
    merged = stack and not branches.runs_beside(layer, stack)
    scratch = layer.weight.numel() * (dtype.itemsize + MERGE_COPIES * 4) if merged else _scratch(layer, dtype)
    if stack and not merged and isinstance(layer, Linear) and branches.can_fold(layer):
        scratch = max(scratch, low_rank.folding_bytes(layer.weight.shape, dtype))
    if not merged and any(type(patch[1]) is LoHaAdapter for patch in stack):
        scratch += int(branches.LOHA_SHARE * layer.weight.numel()) * dtype.itemsize
    return Needs(preparing.lasting_bytes(layer, stack, bias_stack, dtype), scratch)


def together(layers: Sequence[Needs]) -> Needs:
    return Needs(sum(layer.factors for layer in layers), max((layer.scratch for layer in layers), default=0))
