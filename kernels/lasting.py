"""Device memory that outlives the call that makes it, such as a format's tables."""

from contextlib import AbstractContextManager, nullcontext

import torch


def allocation(device: torch.device) -> AbstractContextManager[object]:
    """Newer hosts record a step's allocations and use their addresses again. They tell kitchen how to opt out.

    Put only the allocation inside: the host's context does not nest, and kitchen's operations enter it too.
    """
    if device.type == "cpu":
        return nullcontext()
    try:
        from comfy_kitchen.allocation import allocation_context
    except ImportError:  # the hosts that go with such a kitchen record nothing
        return nullcontext()
    context: AbstractContextManager[object] = allocation_context()
    return context
