"""A source's sha256, worked out beside the other work. Imports no torch, so a command can start it first."""

import ctypes
import hashlib
import mmap
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

_PIECE = 1 << 27  # large, since the thread must win the interpreter's lock back after each
_FAT_TICK = 10**7  # ns. Its times are whole ticks, and it keeps no time of change that a copy could not set
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_running: weakref.WeakValueDictionary[tuple[int, ...], Future[str]] = weakref.WeakValueDictionary()


def state(path: Path) -> tuple[int, ...]:
    """Differs once the file is written or replaced. A copy can set the time of modification, but not of change."""
    status = os.stat(path)
    changed = _changed(path, status)
    sampled = () if changed % _FAT_TICK or not os.path.isfile(path) else (_sampled(path, status.st_size),)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed, *sampled


def _sampled(path: Path, size: int) -> int:
    """A checksum of pieces from all over the file: another model of the same size differs in them."""
    checksum = 0
    with open(path, "rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


def _changed(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32" and os.path.isfile(path):  # where `st_ctime` is the time of creation
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, attributes
        with open(path, "rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        return int(basic_info[3]) or status.st_ctime_ns  # FAT keeps none
    return status.st_ctime_ns


def begin(path: Path) -> Future[str]:
    """The work is shared by all who ask for the same file, and stops when the last of them drops the result."""
    key = state(path)
    if (digest := _running.get(key)) is None:
        digest = _running[key] = Future()
        threading.Thread(target=_hash, args=(path, weakref.ref(digest)), daemon=True).start()
    return digest


def _hash(path: Path, wanted: Callable[[], Future[str] | None]) -> None:
    try:
        total = hashlib.sha256()
        with open(path, "rb") as file:
            at = 0
            while wanted() and (size := min(_PIECE, os.fstat(file.fileno()).st_size - at)) > 0:
                with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=at) as piece:
                    total.update(piece)
                at += size
        if digest := wanted():
            digest.set_result(total.hexdigest())
    except (OSError, ValueError) as error:
        if digest := wanted():
            digest.set_exception(error)


def finish(parts: Sequence[Future[str]], waiting: Callable[[], object]) -> str:
    """One file's sha256, or that of the parts' digests, one a line. `waiting` may raise, to give up."""
    while wait(parts, timeout=0.1).not_done:
        waiting()
    lines = "".join(f"{part.result()}\n" for part in parts)
    return lines.strip() if len(parts) == 1 else hashlib.sha256(lines.encode()).hexdigest()
