"""What an error means for the device. torch, Triton, kitchen and the driver each raise their own types."""

import re

import torch

from comfy_nibble.errors import is_out_of_memory

# CUDA's and HIP's errors after which every call fails, and Intel's.
_FATAL = re.compile(
    r"illegal (memory access|address|instruction)|misaligned address|launch (failure|timed out)|device-side assert"
    r"|hardware stack error|invalid program counter|uncorrectable ECC|device.lost",
    re.I,
)


def wait_for(device: torch.device) -> None:
    """Raises what earlier work left behind. It waits for one stream: another may be recording a CUDA graph."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def is_fatal(error: Exception, device: torch.device) -> bool:
    if _FATAL.search(str(error)):
        return True
    try:
        wait_for(device)  # cuBLAS, for one, reports a dead context in words of its own
    except RuntimeError as again:
        return not is_out_of_memory(again)
    return False


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
