"""The node's `devices` input."""

import os
import re
import sys

import torch
import torch.distributed as dist

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel import group, messages

REMOTE = "remote"
LISTEN = "NIBBLE_LISTEN"
Devices = tuple[str, ...]  # by rank


def listening_address() -> tuple[str, int]:
    """Only the environment can open a port. A workflow cannot."""
    if not os.environ.get(LISTEN):
        raise NibbleError(
            f"Ranks on other machines are turned off. To allow them, on a network that you trust, start ComfyUI with "
            f"{LISTEN} set to this machine's address and a port, such as 192.168.1.10:29700."
        )
    host, port = messages.address(os.environ[LISTEN], LISTEN)
    group.interface_of(host)
    return host, port


def parse(text: str, first: torch.device) -> Devices:
    """`first`, the device that ComfyUI loads the model on, becomes rank 0."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if first.type == "cuda" else []
    own, names = str(first), re.findall(r"[^,\s]+", text.lower())
    if names == ["all"]:
        return own, *(gpu for gpu in gpus if gpu != own)
    for name in names or [text]:
        if name not in (own, *gpus, REMOTE):
            raise NibbleError(
                f"devices names {name!r}, and this model can run on {', '.join(gpus or [own])}. Write `all`, or a list "
                f"such as {','.join((gpus or [own] * 2)[:2])}."
            )
    if own not in names:
        raise NibbleError(f"devices must include {own}, where ComfyUI loads this model.")
    names.remove(own)
    if names and first.type not in ("cpu", "cuda"):
        raise NibbleError(f"torch cannot run {first.type} devices in parallel. Set devices to `all`.")
    if names:
        group.require_gloo()
    if len(names) - names.count(REMOTE) >= (most := max(len(gpus), os.cpu_count() or 1, 4)):
        raise NibbleError(f"devices lists {len(names) + 1} ranks, and this machine can run {most}. List fewer.")
    if REMOTE in names:
        listening_address()
    return own, *names


def uses_nccl(devices: Devices) -> bool:
    """Windows has no NCCL, and NCCL refuses two ranks on one GPU."""
    local = [name for name in devices if name != REMOTE]
    return devices[0] != "cpu" and sys.platform != "win32" and dist.is_nccl_available() and len({*local}) == len(local)


def can_shard(devices: Devices) -> bool:
    return devices[0] == "cpu" or uses_nccl(devices)
