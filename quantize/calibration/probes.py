"""How much each layer matters: disturb it, run the model again, and see how far the output moves. Needs no ComfyUI.

This takes more time than a backward pass, but no more memory than sampling, and it works with any model and kernel.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Protocol

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.quantize import families
from comfy_nibble.quantize.calibration import recorder, sums
from comfy_nibble.quantize.calibration.sums import LayerSums, Sums

MOST_GROUPS = 48


def groups(model: torch.nn.Module) -> list[list[str]]:
    """Layers that are disturbed together: those that do one job in neighbouring blocks."""
    names = list(recorder.linear_layers(model))
    roles = defaultdict(list)
    for name in [name for name in names if families.IN_A_BLOCK.search(name)] or names:
        roles[re.sub(r"\d+\.", ".", name, count=1)].append(name)
    if len(roles) > MOST_GROUPS // 2:  # a UNet, whose blocks hold blocks
        members = [name for alike in roles.values() for name in alike]
        roles = defaultdict(list)
        for name in members:
            roles[re.sub(r"\d+\.(?!weight)", ".", name)].append(name)
    shares = dict.fromkeys(roles, 1)
    for _ in range(min(MOST_GROUPS, sum(map(len, roles.values()))) - len(roles)):
        shares[max(roles, key=lambda role: len(roles[role]) / shares[role])] += 1
    return [part for role, alike in roles.items() for part in _split(alike, shares[role])]


def _split(names: list[str], parts: int) -> list[list[str]]:
    """Early blocks differ most from one another, so their groups are the smallest. The last is like no other."""
    last = [names[-1:]] if parts > 2 else []
    count = len(names) - len(last)
    parts -= len(last)
    ends = [part + round((count - parts) * (part / parts) ** 2) for part in range(parts + 1)]
    return [names[start:end] for start, end in zip(ends, ends[1:], strict=False)] + last


class AnyRecorder(Protocol):
    """A `Recorder`, or what stands for those of several processes."""

    def select(self, probed: Collection[str]) -> None: ...

    def sums(self) -> dict[str, Sums]: ...


class Prober:
    def __init__(self, model: torch.nn.Module, recording: AnyRecorder) -> None:
        self.recording = recording
        self.groups = groups(model)
        self._effects: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))

    def probe(self, run: Callable[[], Tensor], expected: Tensor) -> None:
        """`run` gave `expected` undisturbed."""
        energy = float(expected.float().square().sum()) or 1.0
        for group in self.groups:
            self.recording.select(group)
            moved = float((run().float() - expected).square().sum()) / energy
            capped = moved if moved < 1 else 1  # NaN counts as 1
            for name in group:
                self._effects[name] += torch.tensor([capped / len(group), 1])
        self.recording.select(())

    def layers(self) -> dict[str, LayerSums]:
        found = {}
        for name, totals in self.recording.sums().items():
            if not all(total.isfinite().all() for total in totals.values()):
                raise NibbleError(
                    f"The inputs of {name!r} held NaN or infinity, so the model does not run correctly. "
                    "Check that it draws a picture with these settings, then calibrate again."
                )
            if "counts" in totals:
                effect = {"effect": self._effects[name]} if name in self._effects else {}
                found[name] = LayerSums(totals | effect)
        return sums.shared(found)
