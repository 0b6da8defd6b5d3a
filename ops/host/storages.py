"""Tags on a tensor's storage that tell ComfyUI where in which file its bytes lie."""

import ctypes
import threading
from pathlib import Path
from typing import Protocol, cast

import comfy.memory_management
import comfy_aimdo.model_mmap
from torch import Tensor

from comfy_nibble.ops.host.contract import mirrors


@mirrors("comfy.utils")
class _TaggedStorage(Protocol):
    _comfy_tensor_file_slice: object
    _comfy_tensor_mmap_refs: tuple[object, memoryview]


@mirrors("comfy_aimdo.model_mmap.ModelMMAP")
class _Mapping(Protocol):
    def get(self) -> int: ...

    def get_file_handle(self) -> object: ...


def streams_from_files() -> bool:
    """Whether DynamicVRAM is on. It reads a weight from its file, if the weight lies in a `DynamicMapping`."""
    return bool(comfy.memory_management.aimdo_enabled)


class DynamicMapping:
    """DynamicVRAM's own mapping of a whole file."""

    def __init__(self, path: Path, size: int) -> None:
        self._owner: _Mapping = comfy_aimdo.model_mmap.ModelMMAP(str(path))
        self._lock = threading.Lock()
        self.memory = memoryview((ctypes.c_uint8 * size).from_address(self._owner.get()))

    def tag(self, view: Tensor, offset: int, size: int) -> None:
        """`view` is of these bytes of `memory`. It keeps the mapping open from now on."""
        storage = cast(_TaggedStorage, view.untyped_storage())
        storage._comfy_tensor_mmap_refs = self._owner, self.memory
        storage._comfy_tensor_file_slice = comfy.memory_management.TensorFileSlice(
            file_ref=self._owner.get_file_handle(), lock=self._lock, offset=offset, size=size
        )


def tag_source(view: Tensor, real_path: str) -> None:
    """Newer versions look at the path to tell whether the file is on a fast disk. Others ignore it."""
    vars(view.untyped_storage())["_comfy_source_path"] = real_path
