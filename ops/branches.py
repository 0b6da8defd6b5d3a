"""Patches that run beside a layer's matmul, so that its weight stays packed.

A patch is ComfyUI's tuple `(strength, value, strength_model, offset, function)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.ops import weights
from comfy_nibble.ops.stored import Stored

Patch = Sequence[Any]
Span = tuple[int, int] | None  # start and length, or everything
Window = tuple[Span, Span]  # a weight's rows and columns


def part(tensor: Tensor, span: Span) -> Tensor:
    return tensor if span is None else tensor.narrow(-1, *span)


class LowRank(NamedTuple):
    """weight[rows, columns] += up @ down, for all the LoRAs on that window at once."""

    rows: Span
    columns: Span
    up: Tensor
    down: Tensor

    def add(self, y: Tensor, x: Tensor) -> None:
        routes.add_low_rank(part(y, self.rows), part(x, self.columns), self.down.to(x), self.up.to(x))

    def add_rows(self, y: Tensor, ids: Tensor) -> None:
        y += self.up[ids.to(self.up.device)].to(y) @ self.down.to(y)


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


Branch = LowRank | Kronecker | Gain


def magnitudes(patch: Patch) -> Tensor | None:
    """DoRA's norms."""
    return patch[1].weights[4] if type(patch[1]) is LoRAAdapter else None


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
        if by_rows and all(extra is None for extra in (middle, *extras)) and up[0].numel() == len(down):
            return len(up), down[0].numel()
    elif type(adapter) is LoKrAdapter:
        w1, w2, _, w1_up, w1_down, w2_up, w2_down, *extras = adapter.weights  # a Tucker core, DoRA's norms
        if all(extra is None for extra in extras) and all(t.ndim in (0, 2) for t in weights.tensors_in(adapter)):
            outer = (len(w1_up), w1_down.shape[1]) if w1 is None else w1.shape
            inner = (len(w2_up), w2_down.shape[1]) if w2 is None else w2.shape
            return outer[0] * inner[0], outer[1] * inner[1]
    return None


def runs_beside(layer: Stored, patches: Sequence[Patch]) -> bool:
    """All or none: the order of the patches matters as soon as one of them is merged."""

    def adds(patch: Patch) -> bool:
        _, adapter, strength_model, offset, function = patch
        if isinstance(layer, torch.nn.Embedding) and (offset is not None or type(adapter) is not LoRAAdapter):
            return False
        if magnitudes(patch) is not None and (isinstance(layer, torch.nn.Embedding) or _window(patch)[1]):
            return False
        spans = zip(_window(patch), layer.weight.shape, strict=True)
        shape = tuple(size if span is None else min(span[1], size - span[0]) for span, size in spans)
        return bool(strength_model == 1 and function is None and _added_shape(adapter) == shape)

    return layer.takes_branches and all(map(adds, patches))


def _kronecker(patch: Patch, device: torch.device, dtype: torch.dtype) -> Kronecker:
    w1, w2, alpha, w1_up, w1_down, w2_up, w2_down = patch[1].weights[:7]
    rank = len(w2_down) if w2 is None else len(w1_down) if w1 is None else None
    outer = w1_up.float() @ w1_down.float() if w1 is None else w1.float()
    outer = outer * (patch[0] * (1 if alpha is None or rank is None else alpha / rank))
    inner = (w2_down, w2_up) if w2 is None else (w2,)
    return Kronecker(*_window(patch), outer.to(device, dtype), tuple(factor.to(device, dtype) for factor in inner))


def _low_rank(window: Window, patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> LowRank:
    ups, downs = [], []
    for strength, adapter, *_ in patches:
        up, down, alpha = adapter.weights[:3]
        scale = strength * (1 if alpha is None else alpha / len(down))
        ups.append((up.flatten(1).to(device).float() * scale).to(dtype))
        downs.append(down.flatten(1).to(device, dtype))
    return LowRank(*window, torch.cat(ups, 1), torch.cat(downs))


def _sums(patches: Sequence[Patch], device: torch.device, dtype: torch.dtype) -> tuple[Branch, ...]:
    windows: dict[Window, list[Patch]] = {}
    for patch in patches:
        if type(patch[1]) is LoRAAdapter:
            windows.setdefault(_window(patch), []).append(patch)
    return (
        *(_low_rank(window, stacked, device, dtype) for window, stacked in windows.items()),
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
