"""Whether a file is still the same, as far as the file system can tell without reading it. Imports no torch.

How much may differ depends on what a mistake costs:

- `stamps` and `sampled_stamp` decide whether to reuse earlier work, so any difference counts;
- `Identity` decides whether to refuse a model, so a new link or permission does not count;
- `size_and_date` vouches for a file that we wrote, which may be moved to another disk with its record.
"""

import ctypes
import os
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import file_names

_FAT_TICK = 10**7  # ns. FAT and exFAT count in these, and keep no time of change
_SAMPLES = 256
_SAMPLE_BYTES = 4096


class Stamp(NamedTuple):
    """The cache's records hold these fields, in this order."""

    device: int
    inode: int
    size: int
    modified: int  # ns. A copy can set it
    changed: int  # ns. A copy cannot, unless the disk keeps no time of change


def stamp(path: Path) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, _changed(path, status))


def stamps(path: Path) -> tuple[Stamp, ...]:
    """Of a model's file, its other parts and its config. It can be hashed, and written as JSON."""
    return tuple(stamp(member) for member in file_names.members(path))


def sampled_stamp(path: Path) -> list[int]:
    """One file's stamp. Where its times are coarse and may hide a write, also a checksum of samples of it."""
    known = stamp(path)
    has_fine_times = known.changed % _FAT_TICK != 0
    if has_fine_times or not os.path.isfile(path):
        return list(known)
    return [*known, _checksum_of_samples(path, known.size)]


def size_and_date(path: Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class Identity:
    """A model's files as they were at one moment."""

    path: Path  # the very object that was given: the cache keeps an entry for as long as its path object lives
    stamps: tuple[Stamp, ...]

    @staticmethod
    def of(path: Path) -> "Identity":
        return Identity(path, stamps(path))

    def is_current(self) -> bool:
        """Not if a file was written, replaced, added or removed."""
        return _contents(stamps(self.path)) == _contents(self.stamps)

    def require_current(self) -> None:
        if not self.is_current():
            raise ModelFileError(self.path, "was replaced or removed after it was loaded. Load it again.")


def _contents(known: tuple[Stamp, ...]) -> list[tuple[int, int, int]]:
    return [(each.inode, each.size, each.modified) for each in known]


def _changed(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32" and os.path.isfile(path):  # where `st_ctime` is the time of creation
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, attributes
        with open(path, "rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        return int(basic_info[3]) * 100 or status.st_ctime_ns  # it counts 100 ns, and is 0 on FAT
    return status.st_ctime_ns


def _checksum_of_samples(path: Path, size: int) -> int:
    """The samples lie all over the file: another model of the same size differs in them."""
    checksum = 0
    with open(path, "rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum
