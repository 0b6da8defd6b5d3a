"""Text encoders in PyTorch's own files, which other packs' loaders take, and which cannot be mapped."""

import hashlib
from pathlib import Path

import comfy.utils
import safetensors.torch
from torch import Tensor

from comfy_nibble.loaders import kinds, tracking
from comfy_nibble.loaders.files import CONTAINERS, cache_key


def readable(path: Path, scratch: Path) -> Path:
    """`path`, or for a PyTorch file a safetensors copy under `scratch`, which is made once."""
    if path.suffix.lower() in CONTAINERS:
        return path
    version = hashlib.sha256(repr((path, cache_key(path))).encode()).hexdigest()[:16]
    copy = scratch / f"nibble-{version}" / f"{path.name}.safetensors"
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tracking.building(path, kinds.TEXT_ENCODER):
            found = comfy.utils.load_torch_file(str(path), safe_load=True)  # runs no code from the file
            names = [name for name in found if isinstance(found[name], Tensor)]
            tensors = {name: found.pop(name).contiguous().clone() for name in names}  # tied weights share memory
            safetensors.torch.save_file(tensors, partial := copy.with_suffix(".partial"))
        partial.replace(copy)
    return copy
