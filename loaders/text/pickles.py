"""Text encoders in PyTorch's own files, which other packs' loaders take, and which cannot be mapped."""

import hashlib
import shutil
import zipfile
from pathlib import Path

import comfy.utils
import safetensors.torch
from torch import Tensor

from comfy_nibble.errors import ModelFileError, is_out_of_memory
from comfy_nibble.loaders import file_names, identity
from comfy_nibble.loaders.building import diagnosis
from comfy_nibble.loaders.files import kinds
from comfy_nibble.loaders.files.model_file import DOWNLOAD_AGAIN, MappedFile, incomplete
from comfy_nibble.units import as_size


def readable(path: Path, scratch: Path) -> Path:
    """`path`, or for a PyTorch file a safetensors copy under `scratch`, which is made once."""
    if path.suffix.lower() in file_names.CONTAINERS:
        return path
    version = hashlib.sha256(repr((path, identity.stamps(path))).encode()).hexdigest()[:16]
    copy = scratch / f"nibble-{version}" / f"{path.name}.safetensors"
    if not copy.exists():
        with diagnosis.explaining(path, kinds.TEXT_ENCODER):
            _write(path, _tensors(path), copy)
    return copy


def require_whole(path: Path) -> None:
    """What shows without reading the tensors. PyTorch's files are zip archives, whose index is at their end."""
    if MappedFile(path).sample(0, 2) == b"PK" and not zipfile.is_zipfile(path):
        raise incomplete(path, "its end is missing")


def _tensors(path: Path) -> dict[str, Tensor]:
    require_whole(path)
    try:
        found = comfy.utils.load_torch_file(str(path), safe_load=True)  # runs no code from the file
        names = [name for name in found if isinstance(found[name], Tensor)]
    except Exception as error:  # a cut file fails in any way, by where it was cut
        if is_out_of_memory(error):
            raise
        if "Unsupported global" in str(error) and zipfile.is_zipfile(path):
            problem = "holds Python objects, which could run code if they were loaded. Use a safetensors file of it."
            raise ModelFileError(path, problem) from error
        raise ModelFileError(path, f"is incomplete, or holds something other than tensors. {DOWNLOAD_AGAIN}") from error
    return {name: found.pop(name).contiguous().clone() for name in names}  # tied weights share memory


def _write(path: Path, tensors: dict[str, Tensor], copy: Path) -> None:
    partial = copy.with_suffix(".partial")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, partial)
        partial.replace(copy)
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(copy.parent, ignore_errors=True)
        size = as_size(sum(tensor.nbytes for tensor in tensors.values()))
        raise ModelFileError(
            path,
            f"must be copied as safetensors into ComfyUI's temp folder, and that failed: {error}. Free {size} of disk "
            f"space in {copy.parent.parent}, or start ComfyUI with another --temp-directory.",
        ) from error
