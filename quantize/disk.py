"""Files that appear whole or not at all, and that nobody removes while they are in use. Imports no torch."""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.units import as_size

PARTIAL = ".nibble-partial"  # an ending that no loader lists
_SPARE = 1 << 20


def hold(file: BinaryIO) -> None:
    """`remove_unless_held` leaves the file until it is closed or its process ends. On Windows, being open is enough."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed
            fcntl.flock(file, fcntl.LOCK_SH)


def remove_unless_held(path: Path) -> bool:
    try:
        if sys.platform == "win32":
            path.unlink()
        else:
            import fcntl

            with open(path, "r+b") as file:  # NFS locks only what is open for writing
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
    except OSError:
        return False
    return True


def sweep(folder: Path) -> None:
    """Removes what killed runs left."""
    for path in folder.glob(f".*{PARTIAL}"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size or path.stat().st_mtime < time.time() - 60:  # a new one may not be held yet
                remove_unless_held(path)


def require_absent(target: Path) -> None:
    if os.path.lexists(target):
        raise NibbleError(f"{target} already exists. Choose another name, or replace it with --overwrite.")


@contextlib.contextmanager
def publishing(target: Path, size: int, overwrite: bool) -> Iterator[BinaryIO]:
    """A new file beside `target`, which gets that name if the block ends without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    sweep(target.parent)
    if (free := shutil.disk_usage(target.parent).free) < size + _SPARE:
        raise NibbleError(
            f"{target.name} needs {as_size(size + _SPARE)}, and the disk of {target.parent} has {as_size(free)} free. "
            "Make room, or choose another disk or a smaller preset."
        )
    partial = target.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(partial, "xb") as file:  # not mkstemp: its files are private, whatever the umask
            hold(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            _name(partial, target, overwrite)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they may map the file, which Windows would then not remove
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NibbleError(f"{target} was not written: {error.strerror}. Make room, or use another disk.") from error
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _name(partial: Path, target: Path, overwrite: bool) -> None:
    if not overwrite:
        with contextlib.suppress(OSError):  # the name is taken, or the disk has no hard links
            return os.link(partial, target)
        require_absent(target)
    return os.replace(partial, target)
