"""A rank on another machine: a worker like ComfyUI's own, and this process, which holds its line to ComfyUI.

The signs of life come from here. A worker could not give them: an import or a compiler can keep all of Python waiting.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import cast

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel.handshake import Setup
from comfy_nibble.parallel.messages import RESTART, Line, Message, spawn

START_AGAIN = 75  # the exit status on which torchrun starts the workers again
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


def _for_this_machine(message: Message, connection: socket.socket) -> Message:
    """Fills in what rank 0 cannot know of a set-up. torchrun says how many ranks are here, and which this is."""
    if not isinstance(message, dict):
        return message
    setup = cast(Setup, message)
    if setup["device"] != "cpu":
        setup["device"] = f"cuda:{int(os.environ.get('LOCAL_RANK', '0'))}"
    setup["neighbours"] = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    setup["threads"] = None
    setup["address"] = connection.getsockname()[0]
    # The store is on the machine that we connected to, whatever it says: never a file here, nor a third machine.
    setup["store"] = connection.getpeername()[0]
    setup["store_port"] = int(setup.get("store_port", 0))
    if not setup["store_port"]:
        raise NibbleError("The set-up from --connect names no port. Install the same ComfyUI-Nibble on every machine.")
    return setup


def serve(address: tuple[str, int], command: Sequence[str]) -> int:
    """Runs `command` for the ComfyUI at `address`. The exit status is 0 only if that ComfyUI has ended."""
    connection = _connect(address)
    comfyui = Line.over(connection, PATIENCE)
    worker, process = spawn(command)

    def reply() -> None:
        for message in worker:
            comfyui.send(message)
        comfyui.send(process.wait())

    threading.Thread(target=reply, daemon=True).start()
    try:
        for message in comfyui:
            if message == RESTART:
                return START_AGAIN
            worker.send(_for_this_machine(message, connection))
        return START_AGAIN if comfyui.is_cut else 0
    finally:
        process.kill()
        process.wait()
