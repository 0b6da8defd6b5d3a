"""A worker's life: take the set-up, join the group, run commands, and end when the line does."""

import contextlib
import gc
import os
import queue
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel import settings
from comfy_nibble.parallel.messages import Line

# Not multiprocessing, whose children would import ComfyUI's main.py again.
WORKER = [sys.executable, *["-s"] * sys.flags.no_user_site, str(Path(__file__).absolute().parents[1]), "worker"]


def line_to_parent() -> Line:
    """Takes stdin and stdout for itself: whatever else prints goes to ComfyUI's console."""
    line = Line(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return line


def _listen(line: Line, inbox: queue.SimpleQueue[Any]) -> NoReturn:
    """Ends the process even in the middle of a collective, and even if ComfyUI was killed."""
    store = []
    for message in line:
        if isinstance(message, dict):
            store = message["store"]
        inbox.put(message)
    if len(store) == 1:  # ComfyUI did not get to remove its private folder
        with contextlib.suppress(OSError):
            os.remove(store[0])
            os.rmdir(os.path.dirname(store[0]))
    os._exit(0)


def _report(line: Line, call: int, error: BaseException) -> None:
    if not isinstance(error, NibbleError):
        traceback.print_exception(error)
    text = str(error) if isinstance(error, NibbleError) else f"{type(error).__name__}: {error}"
    line.send({"call": call, "error": text[:4000]})


def _join(line: Line, inbox: queue.SimpleQueue[Any], models: Path | None) -> Any:
    setup = inbox.get()
    device, neighbours, address = setup["device"], setup["neighbours"], setup["address"]
    settings.start_host(setup["flags"], device, setup["dynamic"], neighbours)
    import torch

    from comfy_nibble.parallel import group, replicas

    gc.freeze()  # or each full collection walks all that was imported, while the other ranks wait
    torch.set_num_threads(setup["threads"] or max(torch.get_num_threads() // neighbours, 1))
    store = group.store_at(*setup["store"])
    group.interface_of(address)  # whatever can fail comes first: once rank 0 joins, it waits
    line.send({"versions": settings.versions()})
    inbox.get()  # every rank is ready
    group.join(store, setup["rank"], setup["ranks"], torch.device(device), setup["nccl"], address)
    return replicas.Replicas(models)


def _answer(line: Line, replicas: Any, call: int, name: str, *arguments: Any) -> None:
    from comfy_nibble.parallel import group

    try:
        with contextlib.suppress(Exception), group.together(lambda error: _report(line, call, error)):
            replicas.CALLS[name](replicas, *arguments)
    except group.Stranded as error:
        time.sleep(1)  # if another rank's death is the cause, that is what rank 0 should hear of first
        raise error.__cause__ or error from None


def _obey(line: Line, inbox: queue.SimpleQueue[Any], replicas: Any) -> NoReturn:
    import torch

    while True:
        call, name, *arguments = inbox.get()  # waiting in a collective instead would time out between prompts
        with torch.inference_mode():
            if call:
                _answer(line, replicas, call, name, *arguments)
            else:
                replicas.NOTICES[name](replicas, *arguments)


def serve(line: Line, models: Path | None = None) -> NoReturn:
    """`models` is where a rank on another machine keeps its copies of the files."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(line, inbox), daemon=True).start()
    try:
        _obey(line, inbox, _join(line, inbox, models))
    except BaseException as error:
        _report(line, 0, error)
    os._exit(1)
