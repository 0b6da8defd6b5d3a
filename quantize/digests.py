"""A source's sha256, worked out beside the other work. Imports no torch, so a command can start it first."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING

from comfy_nibble.ops.mapped.watching import WatchedFile

if TYPE_CHECKING:
    from comfy_nibble.loaders.files.model_file import ModelFile

_PIECE = 1 << 24  # large, since the thread must win the interpreter's lock back after each
_running: weakref.WeakValueDictionary[tuple[int, ...], Future[str]] = weakref.WeakValueDictionary()


def begin(path: Path) -> Future[str]:
    """Of the file that has this name now. To name weights that are already mapped, use `begin_mapped`."""
    file = path.open("rb", buffering=0)
    watched = WatchedFile(path, file)
    weakref.finalize(watched, file.close)
    return begin_mapped(watched)


def of_model(file: "ModelFile", waiting: Callable[[], object]) -> str:
    """The sha256 of the very bytes that the model's tensors are read from."""
    sha256 = finish([begin_mapped(part) for part in file.parts], waiting)
    for part in file.parts:
        part.require_unchanged()
    return sha256


def is_at_its_path(part: WatchedFile) -> bool:
    """Not if the mapped file was removed, or another was renamed over it."""
    try:
        return os.path.samestat(part.status(), os.stat(part.path))
    except FileNotFoundError:
        return False


def begin_mapped(file: WatchedFile) -> Future[str]:
    """Of the file that was opened, whichever file has its name by now.

    The work is shared by all who ask for the same file, and stops when the last of them drops the result.
    """
    status = file.status()
    key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if (digest := _running.get(key)) is None:
        digest = _running[key] = Future()
        threading.Thread(target=_hash, args=(file, weakref.ref(digest)), daemon=True).start()
    return digest


def _hash(file: WatchedFile, wanted: Callable[[], Future[str] | None]) -> None:
    """It reads, and maps nothing: a mapped page that is cut off the file meanwhile would kill the process."""
    try:
        total = hashlib.sha256()
        at = 0
        while wanted() and (piece := file.sample(at, _PIECE)):
            total.update(piece)
            at += len(piece)
        if digest := wanted():
            digest.set_result(total.hexdigest())
    except (OSError, ValueError) as error:
        if digest := wanted():
            digest.set_exception(error)


def finish(parts: Sequence[Future[str]], waiting: Callable[[], object]) -> str:
    """One file's sha256, or that of the parts' digests, one a line. `waiting` may raise, to give up."""
    while wait(parts, timeout=0.1).not_done:
        waiting()
    if len(parts) == 1:
        return parts[0].result()
    lines = "".join(f"{part.result()}\n" for part in parts)
    return hashlib.sha256(lines.encode()).hexdigest()
