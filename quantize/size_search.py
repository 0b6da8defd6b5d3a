"""Gives each tensor the type that makes the model's predicted error least, within a size."""

import contextlib
import math
import re
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.encode import ENCODABLE, UnencodableError, encode, hessian
from comfy_nibble.kernels.formats import Packed
from comfy_nibble.ops import reshaping
from comfy_nibble.quantize import families, plans, sources
from comfy_nibble.quantize.calibration.sums import Layer
from comfy_nibble.quantize.encoding import Progress
from comfy_nibble.quantize.plans import Step
from comfy_nibble.quantize.roles import Role
from comfy_nibble.quantize.sources import Weight

TYPES = "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"

_PLACES, _ROWS = 8, 8  # the rows on which each type is tried
_MOST_ROWS = 2 * _PLACES * _ROWS
_RESOLUTION = 2e-4  # of the sizes that the search tells apart
# Rounding is wary of a layer with few samples, as it costs little. As a forecast, that overstates the error.
_MOST_DAMPING = 0.15
# Where nothing was measured, a relative error costs in proportion to the root of the tensor's size, times these.
_PRIOR = {
    re.compile(r"\.((to_|add_|attn_|w[12]?)?[qk](_proj)?|query|key)\.weight$"): 0.35,
    re.compile(r"(?i)(_mod|modulation\w*|adaln\w*|norm\d?\w*\.linear)\."): 0.4,
    families.ROLES["down"]: 1.3,
}


def predicted_errors(
    choices: Mapping[Weight, Sequence[Step]], layers: Mapping[Weight, Layer], tick: Progress
) -> dict[Weight, list[float]]:
    """What each choice adds to the output's squared error. Infinite if the type cannot hold the weight."""
    guessed, measured = {}, {}
    for done, (weight, steps) in enumerate(choices.items()):
        tick(done, len(choices))
        rows, layer = _sample(weight).nan_to_num(0, 0, 0), layers.get(weight)  # the encoder reports the damage
        cost = layer.importance if layer else torch.ones(rows.shape[1])
        signal = float(rows.square().sum(0) @ cost.double())
        if layer and layer.hessian:
            cost = torch.cat([chunk.cost for chunk in hessian.factorized(layer.hessian, _MOST_DAMPING)])
        errors = np.array([_error(rows, step, cost) for step in steps])
        guessed[weight] = errors * _prior(weight) / (signal or 1)
        if layer and layer.sensitivity is not None:
            measured[weight] = errors * (layer.sensitivity or 1e-30) / (float(rows.square().sum()) or 1)
    ratios = [m[0] / guessed[weight][0] for weight, m in measured.items() if 0 < guessed[weight][0] < math.inf]
    scale = statistics.median(ratios) if ratios else 1.0
    # A layer that the prompts hardly used may matter to others, so the guess always counts for a little.
    return {
        w: (measured[w] + guess * scale / 50 if w in measured else guess * scale).tolist()
        for w, guess in guessed.items()
    }


def _sample(weight: Weight) -> Tensor:
    values, step = weight.read(), max(_ROWS, weight.shape[0] // _PLACES)
    if tuple(values.shape) != weight.shape:  # a patch resizes it
        values = weight.values()
    if weight.role is Role.POINTWISE:
        values = reshaping.reshaped(values, weight.shape[:2])
    starts = range(0, weight.shape[0], step)
    rows = torch.cat([part for start in starts for part in sources.slabs(values[start : start + _ROWS])])
    return rows[:: math.ceil(len(rows) / _MOST_ROWS)].double()  # each of a bank's experts has many rows


def _error(rows: Tensor, step: Step, cost: Tensor) -> float:
    if step.outcome != plans.QUANTIZED:
        return 0.0
    with contextlib.suppress(UnencodableError):
        fmt = ENCODABLE[step.type]
        padding = 0, -rows.shape[1] % fmt.block_weights  # a folded tensor's rows end inside a block
        blocks = encode(pad(rows.float(), padding), fmt, pad(cost, padding))
        squares = (routes.decode(Packed(fmt, blocks), torch.float32)[:, : rows.shape[1]] - rows).square()
        if squares.sum() <= rows.square().sum() / 4:  # or the values are too small for the type's scales
            return float(squares.sum(0) @ cost.double())
    return math.inf


def _prior(weight: Weight) -> float:
    return math.sqrt(weight.numel) * next((k for role, k in _PRIOR.items() if role.search(weight.name)), 1.0)


class Frontier:
    """For every size, the best choice of one option for each tensor: a knapsack, solved for all sizes at once.

    It is built with no target in mind, so a larger target cannot get a worse choice.
    """

    def __init__(self, options: Sequence[Sequence[tuple[int, float]]], fixed: int) -> None:
        """Each tensor's options are (size, error). `fixed` is the size of everything else."""
        sizes, errors = np.array([fixed]), np.zeros(1)
        later = sum(min(size for size, _ in choices) for choices in options)
        self._trail = []
        for choices in options:
            more, worse = (np.array(column) for column in zip(*choices, strict=True))
            later -= more.min()
            states = len(sizes)
            sizes, errors = (more[:, None] + sizes).ravel(), (worse[:, None] + errors).ravel()
            kept = np.argsort(sizes, kind="stable")  # which only has to merge one sorted run for each option
            kept = kept[errors[kept] < np.minimum.accumulate(np.append(np.inf, errors[kept]))[:-1]]
            classes = np.ceil(np.log((sizes[kept] + later) / (sizes[kept[0]] + later)) / _RESOLUTION)
            kept = kept[np.diff(classes, append=np.inf) > 0]
            sizes, errors = sizes[kept], errors[kept]
            self._trail.append((kept, states))
        self.sizes, self.errors = sizes, errors

    def within(self, size: int) -> list[int]:
        """Each tensor's option. `size` is at least `sizes[0]`."""
        state, picks = int(np.searchsorted(self.sizes, size, "right")) - 1, []
        for kept, states in reversed(self._trail):
            pick, state = divmod(int(kept[state]), states)
            picks.append(pick)
        return picks[::-1]
