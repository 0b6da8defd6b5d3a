"""Which patches fit a weight. ComfyUI only logs one that does not, each time that it meets it, and goes on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from comfy_nibble.ops.host import adapters
from comfy_nibble.ops.host.adapters import Patch, Stack

_NOTHING = adapters.difference(torch.zeros(()))


def fitted(key: str, shape: Sequence[int], stack: Stack) -> tuple[list[Patch], int]:
    """Patches that give ComfyUI's result without its complaints, and the number that did not fit."""
    kept: list[Patch] = []
    misfits = 0
    for patch in adapters.with_usable_values(stack):
        if patch.is_merge:
            other_patches, other_misfits = fitted(key, patch.other_weight.shape, patch.other_patches)
            patch = patch.with_other_patches(other_patches)
            misfits += other_misfits
        if adapters.fits(key, adapters.shape_after(key, shape, kept), patch):
            kept.append(patch)
            continue
        misfits += 1
        if patch.strength_model != 1:  # ComfyUI scales the weight all the same
            kept.append(Patch(0.0, _NOTHING, patch.strength_model, patch.offset))
    return kept, misfits


class _Verdict(NamedTuple):
    given: Patch  # keeps the ids in its key from being reused
    kept: list[Patch]


class Verdicts:
    """One patcher's, so that each patch is tried, and complained of, once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], _Verdict] = {}

    def fitted(self, key: str, shape: Sequence[int], patch: Patch) -> list[Patch]:
        # Without the strength, since a hook's follows its schedule.
        identity = key, id(patch.value), patch.strength_model, patch.offset, id(patch.function)
        if identity not in self._known:
            kept, _ = fitted(key, shape, [patch])
            self._known[identity] = _Verdict(patch, kept)
        kept = self._known[identity].kept
        return [each if each.value is _NOTHING else each._replace(strength=patch.strength) for each in kept]

    def forget_all_but(self, stacks: Iterable[Stack]) -> None:
        """A hook's patches last for one run."""
        lasting = {id(patch.value) for stack in stacks for patch in adapters.named(stack)}
        self._known = {key: verdict for key, verdict in self._known.items() if id(verdict.given.value) in lasting}
