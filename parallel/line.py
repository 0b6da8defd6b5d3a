"""Commands and replies between ComfyUI and a worker: JSON, a line each, on a pipe or a socket. Imports no torch."""

import contextlib
import json
import socket
from collections.abc import Iterator
from typing import IO, Any

from comfy_nibble.errors import NibbleError

LONGEST = 1 << 20
# A machine that vanishes closes nothing. These end the line after 8 s; the last does so with a command on its way.
_SILENCE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 8000}


class Line:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], connection: socket.socket | None = None) -> None:
        self.reader, self.writer, self.connection = reader, writer, connection

    @classmethod
    def over(cls, connection: socket.socket) -> "Line":
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _SILENCE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return cls(connection.makefile("rb"), connection.makefile("wb"), connection)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # whoever reads this line learns that it has ended
            self.writer.write(json.dumps(message).encode() + b"\n")
            self.writer.flush()

    def __iter__(self) -> Iterator[Any]:
        """Ends when the other side goes, or sends anything else."""
        with contextlib.suppress(OSError, ValueError), self.reader:
            while True:
                yield json.loads(self.reader.readline(LONGEST))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.writer.close()
        if self.connection:
            with contextlib.suppress(OSError), self.connection:
                self.connection.shutdown(socket.SHUT_RDWR)


def address(text: str, setting: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise NibbleError(f"{setting} is {text!r}. Give an address and a port, such as 192.168.1.10:29700.")
    return host, int(port)
