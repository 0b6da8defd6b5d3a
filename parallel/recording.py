"""Calibration across ranks. Each records its own tokens, and the sums are `Partial` until they are asked for."""

import functools
import weakref
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import fused_calls
from comfy_nibble.parallel import group, sequence, wire
from comfy_nibble.parallel.pool import Pool, SharedModel
from comfy_nibble.quantize.calibration.recorder import Recorder
from comfy_nibble.quantize.calibration.sums import Sums

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# By diffusion model, while it is calibrated.
active: weakref.WeakKeyDictionary[torch.nn.Module, "Leader"] = weakref.WeakKeyDictionary()


class Follower(Recorder):
    """On a worker. What every rank sees alike, such as a modulation's input, is rank 0's to count."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.enter_context(fused_calls.unfused())

    def _add(self, name: str, **terms: Tensor) -> None:
        if "signature" not in terms and sequence.sees_own_tokens(name):
            super()._add(name, **terms)


def _total(partial: "DTensor") -> Tensor:
    total: Tensor = partial.full_tensor().clone()  # which waits for it
    return total


def reduced(own: dict[str, Sums]) -> dict[str, Sums]:
    """On every rank at once. Rank 0 has every key."""
    from torch.distributed.tensor import DTensor, Partial

    mesh = group.mesh("cpu")
    totals: dict[str, Sums] = {}
    shapes = {(name, leaf): term.shape for name, terms in own.items() for leaf, term in terms.items()}
    for (name, leaf), shape in wire.broadcast(shapes, 0).items():
        term = own[name][leaf] if (name, leaf) in shapes else torch.zeros(shape)
        partial = DTensor.from_local(term, mesh, [Partial()])
        group.vote()
        total = group.run(functools.partial(_total, partial))
        if dist.get_rank() == 0:
            totals.setdefault(name, {})[leaf] = total
    return totals


class Leader(Recorder):
    """On rank 0, in place of a Recorder."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._followers: tuple[Pool, SharedModel] | None = None
        active[model] = self
        self.callback(active.pop, model)

    def lead(self, ranks: Pool, shared: SharedModel) -> None:
        """Before each step that is split."""
        if self._followers is None:
            self._followers = ranks, shared
            self.callback(ranks.notify, "record", shared.key, None)
        ranks.notify("record", shared.key, sorted(self._probed))

    def sums(self) -> dict[str, Sums]:
        if self._followers is None:
            return super().sums()
        ranks, shared = self._followers
        if not any(shared is held for held in ranks.models.values()):
            raise NibbleError("The model was unloaded while it was calibrated, so some sums are lost. Run again.")
        with ranks.call("sums", shared.key):
            return reduced(super().sums())
