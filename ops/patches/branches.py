"""Patches that run beside a layer's matmul, so that its weight stays packed.

A patch is ComfyUI's tuple `(strength, value, strength_model, offset, function)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter
from torch import Tensor

from comfy_nibble.kernels import low_rank
from comfy_nibble.kernels.formats import FLOATS
from comfy_nibble.ops import weights
from comfy_nibble.ops.modules.packed_layer import Stored

Patch = Sequence[Any]
Span = tuple[int, int] | None  # start and length, or everything
Window = tuple[Span, Span]  # a weight's rows and columns
_TINY = 1e-20
LOHA_SHARE = 0.5  # of the weight's size: a LoHa whose factors multiply out to more is cheaper merged


def part(tensor: Tensor, span: Span) -> Tensor:
    return tensor if span is None else tensor.narrow(-1, *span)


class LowRank(NamedTuple):
    """weight[rows, columns] += up @ down, for all the LoRAs on that window at once."""

    rows: Span
    columns: Span
    up: Tensor
    down: Tensor

    def add(self, y: Tensor, x: Tensor) -> None:
        low_rank.add(part(y, self.rows), part(x, self.columns), self.down.to(x), self.up.to(x))

    def add_rows(self, y: Tensor, ids: Tensor) -> None:
        y += self.up[ids.to(self.up.device)].to(y) @ self.down.to(y)


class Hadamard(NamedTuple):
    """weight[rows, columns] += (ups[0] @ downs[0]) * (ups[1] @ downs[1]), whose rank is the product of the two."""

    rows: Span
    columns: Span
    ups: tuple[Tensor, ...]
    downs: tuple[Tensor, ...]

    def multiplied_out(self, x: Tensor) -> LowRank:
        """On each call: kept, the factors would take many times the LoHa's memory."""
        ups, downs = ([factor.to(x) for factor in factors] for factors in (self.ups, self.downs))
        up, down = ups[0][:, :, None] * ups[1][:, None], downs[0][:, None] * downs[1]
        return LowRank(self.rows, self.columns, up.flatten(1), down.flatten(0, 1))

    def add(self, y: Tensor, x: Tensor) -> None:
        self.multiplied_out(x).add(y, x)


class Kronecker(NamedTuple):
    """weight[rows, columns] += kron(outer, inner[-1] @ ... @ inner[0]), which is never formed."""

    rows: Span
    columns: Span
    outer: Tensor
    inner: tuple[Tensor, ...]

    def add(self, y: Tensor, x: Tensor) -> None:
        groups = part(x, self.columns).unflatten(-1, (self.outer.shape[1], -1))
        for factor in self.inner[:-1]:
            groups = F.linear(groups, factor.to(x))
        part(y, self.rows).add_(F.linear(self.outer.to(x) @ groups, self.inner[-1].to(x)).flatten(-2))


class Gain(NamedTuple):
    """DoRA's part that is not low-rank: weight[rows] *= gain. `shift` takes the gain off the bias again."""

    rows: Span
    gain: Tensor
    shift: Tensor

    def add(self, y: Tensor, x: Tensor) -> None:
        part(y, self.rows).mul_(self.gain.to(y.device)).add_(self.shift.to(y))


Branch = LowRank | Hadamard | Kronecker | Gain


def added(y: Tensor, x: Tensor, branches: Sequence[Branch]) -> Tensor:
    for branch in branches:
        branch.add(y, x)
    return y


def multiply(x: Tensor, weight: Any, bias: Tensor | None, fast: bool, branches: Sequence[Branch]) -> Tensor:
    """x [..., K] @ weight.T + bias, with the branches. A first one on the whole weight may join its matmul."""
    if not branches:
        return weights.multiply(x, weight, bias, fast)
    first, rows = branches[0], None if torch.compiler.is_compiling() else weights.matrix(weight)
    if rows and (x.is_cpu or rows.format.name not in FLOATS):
        if isinstance(first, LowRank | Hadamard) and not (first.rows or first.columns):
            *_, up, down = first.multiplied_out(x) if isinstance(first, Hadamard) else first
            return added(low_rank.linear(x, rows, bias, fast, down.to(x), up.to(x)), x, branches[1:])
    return added(weights.multiply(x, weight, bias, fast), x, branches)


def magnitudes(patch: Patch) -> Tensor | None:
    """DoRA's norms."""
    return patch[1].weights[4] if type(patch[1]) is LoRAAdapter else None


def has_no_rank(adapter: Any) -> bool:
    """Pruning leaves such adapters, whose factors add nothing."""
    return not all(factor.numel() for factor in weights.tensors_in(adapter))


def _window(patch: Patch) -> Window:
    offset = patch[3]
    if offset is None:
        return None, None
    return ((offset[1], offset[2]), None) if offset[0] == 0 else (None, (offset[1], offset[2]))


def _added_shape(adapter: Any) -> tuple[int, int] | None:
    """The shape of the matrix that the adapter adds, if branches can stand for the adapter."""
    if type(adapter) is LoRAAdapter:
        up, down, _, middle, norms, *extras = adapter.weights  # a new shape
        by_rows = norms is None or norms.shape == (len(up), 1)
        if by_rows and all(extra is None for extra in (middle, *extras)) and up.shape[1:].numel() == len(down):
            return len(up), down.shape[1:].numel()
    elif type(adapter) is LoHaAdapter:
        up, down, _, other_up, other_down, *extras = adapter.weights  # Tucker cores, DoRA's norms
        if all(extra is None for extra in extras) and all(t.ndim in (0, 2) for t in weights.tensors_in(adapter)):
            rows, columns = len(up), down.shape[1]
            fit = (up.shape[1], other_up.shape, other_down.shape[1]) == (len(down), (rows, len(other_down)), columns)
            if fit and len(down) * len(other_down) * (rows + columns) <= LOHA_SHARE * rows * columns:
                return rows, columns
    elif type(adapter) is LoKrAdapter:
        w1, w2, _, w1_up, w1_down, w2_up, w2_down, *extras = adapter.weights  # a Tucker core, DoRA's norms
        if all(extra is None for extra in extras) and all(t.ndim in (0, 2) for t in weights.tensors_in(adapter)):
            outer = (len(w1_up), w1_down.shape[1]) if w1 is None else w1.shape
            inner = (len(w2_up), w2_down.shape[1]) if w2 is None else w2.shape
            return outer[0] * inner[0], outer[1] * inner[1]
    return None


def can_fold(layer: Stored) -> bool:
    rows = weights.matrix(layer.weight)
    return rows is not None and low_rank.can_fold(rows.format)


def runs_beside(layer: Stored, patches: Sequence[Patch]) -> bool:
    """All or none: the order of the patches matters as soon as one of them is merged."""

    def adds(patch: Patch) -> bool:
        _, adapter, strength_model, offset, function = patch
        if isinstance(layer, torch.nn.Embedding) and (offset is not None or type(adapter) is not LoRAAdapter):
            return False
        if magnitudes(patch) is not None and (isinstance(layer, torch.nn.Embedding) or _window(patch)[1]):
            return False
        if type(adapter) is LoHaAdapter and not can_fold(layer):  # at many tokens its rank would cost more than merging
            return False
        spans = zip(_window(patch), layer.weight.shape, strict=True)
        shape = tuple(size if span is None else min(span[1], size - span[0]) for span, size in spans)
        return bool(strength_model == 1 and function is None and _added_shape(adapter) == shape)

    return layer.takes_branches and all(map(adds, patches))


def _evened(*factors: Tensor) -> list[Tensor]:
    """The same product, from float32 factors whose peaks are alike. Powers of two do it, so no digit changes."""
    return _shifted(factors, [factor.abs().amax() for factor in factors])


def _evened_by_rank(up: Tensor, down: Tensor) -> list[Tensor]:
    """The same for each column of up [N, rank] and its row of down [rank, K]."""
    up_t, down = _shifted((up.T, down), [factor.abs().amax(1, keepdim=True) for factor in (up.T, down)])
    return [up_t.T.contiguous(), down]


def _shifted(factors: Sequence[Tensor], peaks: Sequence[Tensor]) -> list[Tensor]:
    """Training leaves the factors at any scales, and float16 would overflow in one and round another to 0."""
    stacked = torch.stack(list(peaks))
    exponents = stacked.clamp(min=_TINY).log2()
    shifts = (exponents.mean(0) - exponents).round()
    shifts[0] -= shifts.sum(0)
    gains = shifts.exp2() * (stacked.amin(0) != 0)  # beside a factor of zeros, the others must not overflow
    return [factor * gain for factor, gain in zip(factors, gains, strict=True)]


def _kronecker(patch: Patch, device: torch.device, dtype: torch.dtype) -> Kronecker:
    w1, w2, alpha, w1_up, w1_down, w2_up, w2_down = patch[1].weights[:7]
    rank = len(w2_down) if w2 is None else len(w1_down) if w1 is None else None
    outer = w1_up.float() @ w1_down.float() if w1 is None else w1.float()
    outer = outer * (patch[0] * (1 if alpha is None or rank is None else alpha / rank))
    inner = _evened_by_rank(w2_up.float(), w2_down.float())[::-1] if w2 is None else [w2.float()]
    outer, *inner = (factor.to(device, dtype) for factor in _evened(outer, *inner))
    return Kronecker(*_window(patch), outer, tuple(inner))


def _hadamard(patch: Patch, device: torch.device, dtype: torch.dtype) -> Hadamard:
    up, down, alpha, other_up, other_down = patch[1].weights[:5]
    scale = patch[0] * (1 if alpha is None else alpha / len(down))
    # The products of their rows then have norms of at most 1, so float16 holds whatever they make of an input.
    norms, peaks = down.float().norm(dim=1).clamp(min=_TINY), other_down.float().abs().amax(1).clamp(min=_TINY)
    ups = _evened(up.float() * norms * scale, other_up.float() * peaks)
    downs = down.float() / norms[:, None], other_down.float() / peaks[:, None]
    factors = tuple(factor.to(device, dtype) for factor in (*ups, *downs))
    return Hadamard(*_window(patch), factors[:2], factors[2:])


def _low_rank(window: Window, patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> LowRank:
    ups, downs = [], []
    for strength, adapter, *_ in patches:
        up, down, alpha = adapter.weights[:3]
        scale = strength * (1 if alpha is None else alpha / len(down))
        up, down = _evened_by_rank(up.flatten(1).to(device).float() * scale, down.flatten(1).to(device).float())
        ups.append(up.to(dtype))
        downs.append(down.to(dtype))
    return LowRank(*window, torch.cat(ups, 1), torch.cat(downs))


def _sums(patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> tuple[Branch, ...]:
    patches = [patch for patch in patches if not has_no_rank(patch[1])]
    windows: dict[Window, list[Patch]] = {}
    for patch in patches:
        if type(patch[1]) is LoRAAdapter:
            windows.setdefault(_window(patch), []).append(patch)
    return (
        *(_low_rank(window, stacked, device, dtype) for window, stacked in windows.items()),
        *(_hadamard(patch, device, dtype) for patch in patches if type(patch[1]) is LoHaAdapter),
        *(_kronecker(patch, device, dtype) for patch in patches if type(patch[1]) is LoKrAdapter),
    )


def build(
    patches: Sequence[Patch],
    weight_after: Callable[[Sequence[Patch]], Tensor],
    bias: Callable[[], Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Branch, ...]:
    """`weight_after(patches)` is the float32 weight with those patches, and `bias()` the patched float32 bias."""
    branches: list[Branch] = []
    adding: list[Patch] = []
    for done, patch in enumerate(patches):
        if (wanted := magnitudes(patch)) is not None:  # it also scales all that came before it
            strength, rows = patch[0], _window(patch)[0]
            norms = part(weight_after(patches[:done]).norm(dim=1), rows) + torch.finfo(torch.float32).eps
            ratio = wanted.to(norms).flatten() / norms
            gain = 1 + strength * (ratio - 1)
            # In float32, since 16 bits would round a gain near 1 coarsely.
            branches += [*_sums(adding, device, dtype), Gain(rows, gain, (1 - gain) * part(bias(), rows))]
            adding, patch = [], (strength * ratio[:, None], *patch[1:])
        adding.append(patch)
    return *branches, *_sums(adding, device, dtype)
