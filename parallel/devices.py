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
    own = str(first)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if first.type == "cuda" else []
    names = re.findall(r"[^,\s]+", text.lower())
    if names == ["all"]:
        return own, *(gpu for gpu in gpus if gpu != own)

    for name in names or [text]:
        if name not in (own, *gpus, REMOTE):
            example = gpus[:2] or [own, own]
            raise NibbleError(
                f"devices names {name!r}, and this model can run on {', '.join(gpus or [own])}. Write `all`, or a list "
                f"such as {','.join(example)}. {advice_on_hidden_gpus(first)}".rstrip()
            )
    if own not in names:
        raise NibbleError(f"devices must include {own}, where ComfyUI loads this model.")
    names.remove(own)
    devices = own, *names
    if len(devices) == 1:
        return devices

    if first.type not in ("cpu", "cuda"):
        raise NibbleError(f"torch cannot run {first.type} devices in parallel. Set devices to `all`.")
    group.require_gloo()
    most = max(len(gpus), os.cpu_count() or 1, 4)
    if local_count(devices) > most:
        raise NibbleError(f"devices lists {len(devices)} ranks, and this machine can run {most}. List fewer.")
    if REMOTE in devices:
        listening_address()
    return devices


def advice_on_hidden_gpus(first: torch.device) -> str:
    """Empty unless ComfyUI may have been kept from seeing some. On Windows, newer versions hide all but one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if first.type != "cuda" or visible is None:
        return ""
    return (
        f"ComfyUI sees only the GPUs {visible!r}. If this machine has more, start ComfyUI with their numbers, as in "
        "--cuda-device 0,1. On Windows, without that flag, it takes one."
    )


def why_alone(first: torch.device) -> str:
    """For the user whose Parallel node has one device."""
    advice = advice_on_hidden_gpus(first) or "It needs two or more in devices."
    return f"The Parallel node does nothing, since its only device is {first}. {advice}"


def local_count(devices: Devices) -> int:
    """The ranks on ComfyUI's machine."""
    return len(devices) - devices.count(REMOTE)


def uses_nccl(devices: Devices) -> bool:
    """Windows has no NCCL, and NCCL refuses two ranks on one GPU."""
    if devices[0] == "cpu" or sys.platform == "win32" or not dist.is_nccl_available():
        return False
    return len(set(devices) - {REMOTE}) == local_count(devices)


def can_shard(devices: Devices) -> bool:
    return devices[0] == "cpu" or uses_nccl(devices)
