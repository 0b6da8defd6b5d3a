"""How a worker's line opens: rank 0 sends the set-up, and the worker answers with its versions. Imports no torch."""

import hashlib
from pathlib import Path
from typing import TypedDict


class Setup(TypedDict):
    rank: int
    ranks: int
    device: str
    neighbours: int  # the ranks on the worker's machine, itself included
    threads: int | None  # None for an even share of its machine's
    nccl: bool
    address: str  # on which its back ends listen
    store: str  # where the ranks meet: a file, or the host of `store_port`
    store_port: int  # 0 for a file
    flags: dict[str, object]  # ComfyUI's
    dynamic_vram: bool


def versions() -> dict[str, str]:
    """What must be the same on every rank."""
    import comfyui_version
    import torch

    code = "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py")))
    ours = hashlib.sha256(code.encode()).hexdigest()[:8]
    return {"torch": torch.__version__, "ComfyUI": comfyui_version.__version__, "ComfyUI-Nibble": ours}
