"""Work that reads a mapped file ends with an error if the file is written to meanwhile. Imports no torch.

    with in_use():
        for layer in layers:
            file.keep()  # nothing is being read here, so a waiting writer may go ahead
            read(layer)

Each file that the work names is checked then, and again when the work ends. In between it is leased, where the system
allows that: reading a page that was cut off the file would kill the process. Outside such work we hold no lease.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from comfy_nibble.errors import ModelFileError
from comfy_nibble.ops.mapped import leases

_PATIENCE = 2.0  # seconds for a writer that was let in to show whether it changes anything
_SAMPLES = 16
_SAMPLE_BYTES = 256


class _FileState(NamedTuple):
    size: int
    modified: int  # a copy can set it back
    changed: int  # it cannot, but a new name or permission changes this too


class WatchedFile:
    """An open file. It is the one that was opened, even if another is renamed over it."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self._file = file
        self._position = threading.Lock()
        self._known = self._state()
        self._samples: list[bytes] | None = None
        self._was_changed = False
        self._was_leased = False

    def sample(self, start: int, size: int) -> bytes:
        """Past the mapping, where touching one byte can bring 2 MB into the process."""
        with self._position:
            self._file.seek(start)
            return self._file.read(size)

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def has_changed(self) -> bool:
        now = self._state()
        if now != self._known and not self._was_changed:
            looks_the_same = (now.size, now.modified) == (self._known.size, self._known.modified)
            self._was_changed = not looks_the_same or self._samples not in (None, self._spread_samples())
            self._known = now
        return self._was_changed

    def require_unchanged(self) -> None:
        """Within `in_use`, it also does what `keep` does."""
        self.keep()
        self._check()
        if self._samples is None:  # not when it is opened: most files are opened only for their header
            self._samples = self._spread_samples()

    def keep(self) -> None:
        """Makes the file a part of this thread's work, if there is any. Quick enough to call for each layer."""
        held = _thread.held
        if held is None:
            return
        if any(lease and lease.is_wanted() for lease in held.values()):
            _release(held)  # all of them, since two may be on one file
            _take(held)
        if self not in held:
            held[self] = self._lease()
            self._check()

    def _check(self) -> None:
        if self.has_changed():
            raise ModelFileError(
                self.path, "changed on disk after it was loaded. Wait until it is fully written, then run again."
            )

    def _state(self) -> _FileState:
        status = self.status()
        return _FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _spread_samples(self) -> list[bytes]:
        stride = self._known.size // _SAMPLES
        return [self.sample(index * stride + stride // 2, _SAMPLE_BYTES) for index in range(_SAMPLES)]

    def _lease(self) -> leases.Lease | None:
        """If it is refused now and was not before, a writer has just opened the file, and may be about to cut it."""
        deadline = time.monotonic() + _PATIENCE
        lease = leases.take(self._file.fileno())
        while lease is None and self._was_leased and time.monotonic() < deadline and not self.has_changed():
            time.sleep(0.005)
            lease = leases.take(self._file.fileno())
        self._was_leased = lease is not None
        return lease

    def _end_lease(self, lease: leases.Lease) -> None:
        now = self._state()
        if lease.release() and now.size == self._known.size:
            self._known = now  # nobody could write, so a new date is that of a `touch`


_Held = dict[WatchedFile, leases.Lease | None]


class _Thread(threading.local):
    held: _Held | None = None  # None while the thread is not within `in_use`


_thread = _Thread()


def _release(held: _Held) -> None:
    for file, lease in held.items():
        held[file] = None
        if lease:
            file._end_lease(lease)


def _take(held: _Held) -> None:
    for file in held:
        held[file] = file._lease()
        file._check()


def is_in_use() -> bool:
    return _thread.held is not None


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Also a decorator. Within another, it is a part of that one's work."""
    if is_in_use():
        yield
        return
    held: _Held = {}
    _thread.held = held
    try:
        yield
    except Exception as error:
        if not isinstance(error, ModelFileError):
            _end(held)  # a changed file is the likelier cause
        raise
    else:
        _end(held)
    finally:
        _thread.held = None
        _release(held)


def _end(held: _Held) -> None:
    _release(held)
    for file in held:
        file._check()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For calling other people's code in the middle of the work: it may take long, or write to the file itself."""
    held = _thread.held
    _release(held or {})
    _thread.held = None
    try:
        yield
    finally:
        _thread.held = held
    _take(held or {})
