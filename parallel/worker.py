"""A worker's life: take the set-up, join the group, run commands, and end when the line does.

torch and ComfyUI are imported late: `worker_process.start` must come first.
"""

import contextlib
import functools
import gc
import os
import queue
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import consequences, worker_process
from comfy_nibble.parallel import handshake
from comfy_nibble.parallel.messages import NO_CALL, Line, Message

if TYPE_CHECKING:
    from comfy_nibble.parallel.replicas import Replicas

_PYTHON = [sys.executable, "-s"] if sys.flags.no_user_site else [sys.executable]
# Not multiprocessing, whose children would import ComfyUI's main.py again.
WORKER = [*_PYTHON, str(Path(__file__).absolute().parents[1]), "worker"]
_LONGEST_REPORT = 4000

Inbox = queue.SimpleQueue[Message]


def line_to_parent() -> Line:
    """Takes stdin and stdout for itself: whatever else prints goes to ComfyUI's console."""
    line = Line(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return line


def serve(line: Line, models: Path | None = None) -> NoReturn:
    """`models` is where a rank on another machine keeps its copies of the files."""
    inbox = Inbox()
    threading.Thread(target=_listen, args=(line, inbox), daemon=True).start()
    try:
        replicas = _join(line, inbox, models)
        _obey(line, inbox, replicas)
    except BaseException as error:
        _report(line, NO_CALL, error)
    os._exit(1)


def _listen(line: Line, inbox: Inbox) -> NoReturn:
    """Ends the process even in the middle of a collective, and even if ComfyUI was killed."""
    store_file = None
    for message in line:
        if isinstance(message, dict) and not message["store_port"]:
            store_file = Path(message["store"])
        inbox.put(message)
    if store_file:  # ComfyUI did not get to remove its private folder
        with contextlib.suppress(OSError):
            store_file.unlink()
            store_file.parent.rmdir()
    os._exit(0)


def _report(line: Line, call: int, error: BaseException) -> None:
    if isinstance(error, NibbleError):
        text = str(error)
    else:
        traceback.print_exception(error)
        text = f"{type(error).__name__}: {error}"
    line.send({"call": call, "error": text[:_LONGEST_REPORT]})


def _join(line: Line, inbox: Inbox, models: Path | None) -> "Replicas":
    setup: handshake.Setup = inbox.get()
    worker_process.start(setup["flags"], setup["device"], setup["dynamic_vram"], setup["neighbours"])
    consequences.require(consequences.Use.PARALLEL)
    import torch

    from comfy_nibble.parallel import group, replicas

    gc.freeze()  # or each full collection walks all that was imported, while the other ranks wait
    even_share = max(torch.get_num_threads() // setup["neighbours"], 1)
    torch.set_num_threads(setup["threads"] or even_share)
    store = group.store_at(setup["store"], setup["store_port"])
    group.interface_of(setup["address"])  # whatever can fail comes first: once rank 0 joins, it waits
    line.send({"versions": handshake.versions()})
    inbox.get()  # JOIN: every rank is ready
    group.join(store, setup["rank"], setup["ranks"], torch.device(setup["device"]), setup["nccl"], setup["address"])
    return replicas.Replicas(models)


def _obey(line: Line, inbox: Inbox, replicas: "Replicas") -> NoReturn:
    import torch

    while True:
        call, name, *arguments = inbox.get()  # waiting in a collective instead would time out between prompts
        with torch.inference_mode():
            if call == NO_CALL:
                replicas.NOTICES[name](replicas, *arguments)
            else:
                _answer(line, replicas, call, name, arguments)


def _answer(line: Line, replicas: "Replicas", call: int, name: str, arguments: list[Message]) -> None:
    """An ordinary failure is reported and voted on, and the worker goes on."""
    from comfy_nibble.parallel import group

    try:
        with contextlib.suppress(Exception), group.together(functools.partial(_report, line, call)):
            replicas.CALLS[name](replicas, *arguments)
    except group.Stranded as error:
        time.sleep(1)  # if another rank's death is the cause, that is what rank 0 should hear of first
        raise error.__cause__ or error from None
