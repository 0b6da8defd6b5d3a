"""Linux's read lease: whoever opens the file for writing waits until we let go, for 45 s at most by default."""

import os
import signal
import sys

if sys.platform == "linux":
    import fcntl


class Lease:
    """On a descriptor of its own, so that threads do not release each other's."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def is_wanted(self) -> bool:
        """Whether a writer waits for it, or has waited for so long that the system took it away."""
        if sys.platform == "linux":
            return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
        return False

    def release(self) -> bool:
        """Whether it kept all writers out until now."""
        try:
            if sys.platform == "linux":
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return True
        except OSError:
            return False
        finally:
            os.close(self._descriptor)


def take(descriptor: int) -> Lease | None:
    """None on other systems, on a network disk, for another user's file, and while the file is open for writing."""
    if sys.platform != "linux":
        return None
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # A writer's arrival sends SIGIO, which kills, and the process's handlers are ComfyUI's business. So we poll,
        # and name nobody to be signalled. Until that takes effect, the signal is one that is ignored by default.
        fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(own, fcntl.F_SETOWN, 0)
    except OSError:
        os.close(own)
        return None
    return Lease(own)
