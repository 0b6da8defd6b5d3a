"""Remembers, across restarts, the kernels that took a process or its device down.

A watched run leaves a note on disk, and holds a lock on it, until it ends. The system releases the lock of a process
that dies, so a note that nobody holds is a crash, whatever other processes are doing.
"""

import atexit
import hashlib
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from comfy_nibble import safety

_UNUSABLE = (OSError, NotImplementedError)  # a lock that is held, a read-only or full disk, or one without locks
_READER_SECONDS = 0.05  # another process may hold a note's lock just to look at it


class DeviceLostError(RuntimeError):
    """Nothing more can run on the device in this process."""


class CrashedBeforeError(RuntimeError):
    pass


class _OpenNotes:
    """Ctrl+C ends the main thread, and Python then drops ComfyUI's worker wherever it is. That is no crash."""

    def __init__(self) -> None:
        self._paths: set[Path] = set()
        self._is_exiting = False
        self._lock = threading.Lock()
        atexit.register(self._remove_all)

    def write(self, path: Path, text: str) -> None:
        with self._lock:
            if not self._is_exiting:
                self._paths.add(path)
                path.write_text(text, encoding="utf-8")

    def remove(self, path: Path) -> None:
        with self._lock, suppress(OSError):
            self._paths.discard(path)
            path.unlink()

    def _remove_all(self) -> None:
        with self._lock:
            self._is_exiting = True
        for path in list(self._paths):
            self.remove(path)


_open_notes = _OpenNotes()


def _record_of(identity: str) -> Path:
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return safety.state_folder() / "crashes" / f"{key}.txt"


@contextmanager
def _holding(note: Path) -> Iterator[None]:
    lock = note.with_suffix(".lock")
    with FileLock(lock).acquire(timeout=_READER_SECONDS, poll_interval=0.01):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there filelock removes it
                lock.unlink()


def has_crashed(identity: str) -> bool:
    record = _record_of(identity)
    with suppress(OSError):
        for note in list(record.parent.glob(f"{record.stem}.*.running")):
            with suppress(*_UNUSABLE), _holding(note):
                note.replace(record)  # fails if the run has ended meanwhile
        return record.exists()
    return False


def require_no_crash(identity: str) -> None:
    if has_crashed(identity):
        record = _record_of(identity)
        raise CrashedBeforeError(f"an earlier process went down while it ran. To try it again, delete {record}")


@contextmanager
def watching(title: str, identity: str) -> Iterator[None]:
    """Leaves a record if the body kills the process or raises `DeviceLostError`."""
    record = _record_of(identity)
    note = record.with_suffix(f".{uuid.uuid4().hex[:12]}.running")
    with ExitStack() as cleanup:
        with suppress(*_UNUSABLE):  # then the kernel runs unwatched
            note.parent.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(_holding(note))
            cleanup.callback(_open_notes.remove, note)
            _open_notes.write(note, title + "\n")
        try:
            yield
        except DeviceLostError:
            with suppress(OSError):
                note.replace(record)
            raise
