"""Commands and replies between ComfyUI and a worker: JSON, a line each, on a pipe or a socket. Imports no torch.

To a worker go a `handshake.Setup`, then JOIN, then commands: [call, name, *arguments]. Back come {"versions"}, once,
and {"call", "error"} for each failure. A relay also takes RESTART, and ends with its worker's exit status.
"""

import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from comfy_nibble.errors import NibbleError

Message = Any  # what JSON can hold

JOIN = "join"
RESTART = "restart"
NO_CALL = 0  # in place of a call's number, for what nobody waits on
LONGEST = 1 << 20  # bytes in a message
BEAT = 0.5  # seconds between two signs of life on a socket


class Line:
    def __init__(self, reader: IO[bytes], writer: IO[bytes], connection: socket.socket | None = None) -> None:
        self.reader = reader
        self.writer = writer
        self.connection = connection
        self.is_cut = False  # it ended, and the other side had not closed it

    @classmethod
    def over(cls, connection: socket.socket, patience: float) -> "Line":
        """A machine that vanishes closes no line. So both sides beat, and `patience` seconds of silence end it."""
        connection.settimeout(patience)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line = cls(connection.makefile("rb"), connection.makefile("wb"), connection)
        threading.Thread(target=line._beat, daemon=True).start()
        return line

    def _beat(self) -> None:
        while not self.writer.closed:
            self.send(None)
            time.sleep(BEAT)

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError, ValueError):  # whoever reads this line learns that it has ended
            self.writer.write(json.dumps(message).encode() + b"\n")
            self.writer.flush()

    def __iter__(self) -> Iterator[Message]:
        """Ends when the other side goes, falls silent, or sends anything else."""
        try:
            with contextlib.suppress(ValueError, RecursionError), self.reader:
                while True:
                    message = json.loads(self.reader.readline(LONGEST))
                    if message is not None:  # else a beat
                        yield message
        except OSError:
            self.is_cut = True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.writer.close()
        if self.connection:
            with contextlib.suppress(OSError), self.connection:
                self.connection.shutdown(socket.SHUT_RDWR)


def spawn(command: Sequence[str]) -> tuple[Line, subprocess.Popen[bytes]]:
    """In a group of its own, so that Ctrl+C reaches its parent alone. A worker ends when its pipe does."""
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, creationflags=flags
    )
    assert process.stdin and process.stdout
    return Line(process.stdout, process.stdin), process


def address(text: str, setting: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise NibbleError(f"{setting} is {text!r}. Give an address and a port, such as 192.168.1.10:29700.")
    return host, int(port)
