"""A rank on another machine: a worker like ComfyUI's own, and this process, which holds its line to ComfyUI.

The signs of life come from here. A worker could not give them: an import or a compiler can keep all of Python waiting.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel.messages import Line, spawn

RESTART = 75  # the exit status on which torchrun starts the workers again
PATIENCE = 60  # seconds. ComfyUI beats from the process that also runs every other node.


def _connect(address: tuple[str, int]) -> socket.socket:
    print(f"Waiting for ComfyUI at {address[0]}:{address[1]}", file=sys.stderr)
    while True:
        try:
            return socket.create_connection(address, timeout=5)
        except socket.gaierror as error:
            raise NibbleError(f"{address[0]} is not a known host. Check --connect.") from error
        except OSError:  # ComfyUI listens only while a prompt waits for its ranks
            time.sleep(0.5)


def _for_this_machine(setup: dict[str, Any], connection: socket.socket) -> dict[str, Any]:
    return setup | {
        "device": "cpu" if setup["device"] == "cpu" else f"cuda:{int(os.environ.get('LOCAL_RANK', '0'))}",
        "neighbours": int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        "threads": None,
        "address": connection.getsockname()[0],
        "store": [connection.getpeername()[0], int(setup["store"][1])],
    }


def serve(address: tuple[str, int], command: Sequence[str]) -> int:
    """Runs `command` for the ComfyUI at `address`. The exit status is 0 only if that ComfyUI has ended."""
    connection = _connect(address)
    comfyui, (worker, process) = Line.over(connection, PATIENCE), spawn(command)

    def reply() -> None:
        for message in worker:
            comfyui.send(message)
        comfyui.send(process.wait())

    threading.Thread(target=reply, daemon=True).start()
    try:
        for message in comfyui:
            if message == "restart":
                return RESTART
            worker.send(_for_this_machine(message, connection) if isinstance(message, dict) else message)
        return RESTART if comfyui.is_cut else 0
    finally:
        process.kill()
        process.wait()
