"""DynamicVRAM keeps copies of weights in pinned RAM. When RAM is short, one layer takes over another's copy.

Before `sync_all_offload_streams` came, it overwrote such a copy at once, although its upload might still be queued. The
first layer then ran on the second one's weight. For our models, we wait as newer versions do.
"""

from typing import Any, Protocol, cast

import comfy.model_management
import torch

from comfy_nibble.ops.host.contract import added_in, mirrors
from comfy_nibble.ops.host.types import ModelPatcher

# It reportedly came with 0.43.0. Waiting twice would do no harm, so no release is required to have it.
_waits_by_itself = added_in("999", "comfy.model_management.sync_all_offload_streams") is not None


@mirrors("comfy.model_patcher")
class _PinningModel(Protocol):
    # By device and pool. A pool is a tuple, and its last item has the copies that can be taken over, by their size.
    dynamic_pins: dict[torch.device, dict[str, object]]


class _Candidates(list[object]):
    """Copies of one size. ComfyUI pops the one that it is about to overwrite."""

    def pop(self, *args: Any) -> object:
        comfy.model_management.synchronize()
        return super().pop(*args)


class _CandidatesBySize(dict[int, _Candidates]):
    def setdefault(self, size: int, _: object = None, /) -> _Candidates:
        return super().setdefault(size, _Candidates())


def wait_before_reuse(patcher: ModelPatcher) -> None:
    """For a dynamic patcher, after each load: ComfyUI makes some pools anew."""
    if _waits_by_itself:
        return
    pools = cast(_PinningModel, patcher.model).dynamic_pins[patcher.load_device]
    for name, pool in pools.items():
        if isinstance(pool, tuple) and type(pool[-1]) is dict:
            by_size = _CandidatesBySize({size: _Candidates(copies) for size, copies in pool[-1].items()})
            pools[name] = (*pool[:-1], by_size)
