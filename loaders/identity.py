"""What the file system knows of whether a file is still the same. Imports no torch."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int  # ns. A copy can set it
    changed: int  # ns. A copy cannot, unless the disk keeps no time of change


def stamp(path: Path) -> Stamp:
    status = os.stat(path)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, _changed(path, status))


def _changed(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32" and os.path.isfile(path):  # where `st_ctime` is the time of creation
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, attributes
        with open(path, "rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        return int(basic_info[3]) * 100 or status.st_ctime_ns  # it counts 100 ns, and is 0 on FAT
    return status.st_ctime_ns
