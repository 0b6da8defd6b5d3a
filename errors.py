"""Faults in what the user gave us. A message is shown as it is: it names the thing, the cause and the next step."""

import errno
import re
from pathlib import Path

# As torch, Triton, cuBLAS, C++, Rust, Windows and DynamicVRAM say it, mostly in a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"OutOfMemoryError|out.of.(\w+.)?memory|alloc_failed|can(no|')t allocate memory|not enough memory|bad.alloc"
    r"|paging file|VRAM (grow|reservation) failed|HostBuffer(\.extend|\.register| allocation) failed",
    re.IGNORECASE,
)


class NibbleError(ValueError):
    """Bad input. The command line prints the message without a traceback and exits with status 1."""


class ModelFileError(NibbleError):
    """`problem` continues a sentence that starts with the file's name: "is empty. Download it again." """

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path.name} {problem}")


def is_out_of_memory(error: Exception) -> bool:
    """On the host or on a device. It is no fault of a file, a kernel or ComfyUI."""
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_enomem or isinstance(error, MemoryError) or bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))
