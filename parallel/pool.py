"""Rank 0's side of the workers: it starts them, calls on them, and ends them when one fails beyond a vote."""

import contextlib
import logging
import queue
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.memory_management
import comfy.model_management as host
import torch
import torch.distributed as dist

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel import devices as device_lists
from comfy_nibble.parallel import group, settings
from comfy_nibble.parallel.devices import REMOTE, Devices
from comfy_nibble.parallel.messages import Line, spawn
from comfy_nibble.parallel.worker import WORKER

SILENCE = 8  # seconds without a sign of life, after which another machine is lost
GRACE = 5  # seconds for the ranks to reach a vote after a failure or an interrupt
JOINING = 120  # seconds for other machines to connect


class RankError(RuntimeError):
    """A worker failed or died."""


@dataclass
class Worker:
    name: str
    line: Line
    process: subprocess.Popen[bytes] | None = None
    versions: Any = None  # once it is ready


class Pool:
    def __init__(self, devices: Devices) -> None:
        self.devices, self.workers = devices, list[Worker]()
        self.models: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what the workers hold
        self.threads = max(torch.get_num_threads() // (len(devices) - devices.count(REMOTE)), 1)
        self.broken, self.sampling = threading.Event(), False
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # a finalizer may post at any moment
        self._calls, self._current = 0, 0
        self._deadline: tuple[int, float] | None = None
        self._errors: dict[int, str] = {}  # by call; under 0, what broke the pool
        self._resources, self._breaking = contextlib.ExitStack(), threading.Lock()

    # ---- Starting

    def start(self) -> None:
        if dist.is_initialized():
            raise NibbleError("Another pack is using torch.distributed in this ComfyUI. Restart it without that pack.")
        ranks, listens = len(self.devices), REMOTE in self.devices
        address, port = device_lists.listening_address() if listens else (group.LOOPBACK, 0)
        setup: dict[str, Any] = {
            "ranks": ranks,
            "neighbours": ranks - self.devices.count(REMOTE),
            "threads": self.threads,
            "nccl": device_lists.uses_nccl(self.devices),
            "flags": settings.flags(),
            "dynamic": comfy.memory_management.aimdo_enabled,
            "address": address,
        }
        logging.info("Nibble: starting ranks on %s", ", ".join(self.devices[1:]))
        with socket.create_server((address, port)) if listens else contextlib.nullcontext() as server:
            setup["store"], store = self._open_store(address, listens)  # second, or it might be given the server's port
            for rank, device in enumerate(self.devices[1:], 1):
                worker = self._accept(rank, server) if device == REMOTE else self._spawn(rank, device)
                self.workers.append(worker)
                threading.Thread(target=self._listen, args=(worker,), daemon=True).start()
                worker.line.send(setup | {"rank": rank, "device": self.devices[0] if device == REMOTE else device})
        self._await_workers()
        threading.Thread(target=self._watch, daemon=True).start()
        self._outbox.put("join")
        self._resources.callback(group.leave)
        group.join(store, 0, ranks, torch.device(self.devices[0]), setup["nccl"], address, self._attend)
        group.require_others = self._require_whole if listens else None

    def _open_store(self, address: str, listens: bool) -> tuple[Sequence[Any], Any]:
        """Where the workers find the store, and the store."""
        if listens:  # left to itself, a TCPStore listens on every interface
            bound = socket.create_server((address, 0))
            place = bound.getsockname()
            return place, group.store_at(*place, is_master=True, master_listen_fd=bound.detach())
        # Windows removes no file that a dying worker still has open.
        folder = tempfile.TemporaryDirectory(prefix="nibble-", ignore_cleanup_errors=True)
        path = str(Path(self._resources.enter_context(folder), "store"))
        return [path], group.store_at(path)

    def _spawn(self, rank: int, device: str) -> Worker:
        command = [*WORKER, "--pipe", f"--comfyui={Path(comfy.cli_args.__file__).parents[1]}"]
        return Worker(f"Rank {rank} ({device})", *spawn(command))

    def _accept(self, rank: int, server: Any) -> Worker:
        address = "{}:{}".format(*server.getsockname())
        logging.info("Nibble: waiting on %s for rank %d", address, rank)
        server.settimeout(0.2)
        for _ in range(JOINING * 5):
            with contextlib.suppress(TimeoutError):
                connection, (peer, _) = server.accept()
                return Worker(f"Rank {rank} (on {peer})", Line.over(connection, SILENCE))
            self.check()
        raise NibbleError(f"Rank {rank} did not connect. Start `nibble worker --connect {address}` on its machine.")

    def _attend(self, meet: Callable[[], None]) -> None:
        over = threading.Event()

        def attempt() -> None:
            try:
                meet()
            except Exception:
                if not self.broken.wait(1):  # else a worker's end is the cause
                    raise
            finally:
                over.set()

        self._resources.callback(over.wait, 1)  # it may be about to succeed, and then its group must be left
        group.aside(attempt, self.check)
        self._require_whole()

    def _await_workers(self) -> None:
        """Before joining, or a worker that fails on import would leave a thread waiting."""
        while not all(worker.versions for worker in self.workers):
            self.broken.wait(0.02)
            self.check()
        for worker in self.workers:
            if worker.versions != settings.versions():
                raise NibbleError(
                    f"{worker.name} has {worker.versions}, and ComfyUI has {settings.versions()}. Install the same "
                    "versions on every machine, and restart ComfyUI."
                )

    # ---- Watching

    def _require_whole(self) -> None:
        if self.broken.is_set():
            raise RankError(self._errors[0])

    def check(self) -> None:
        """For a long wait outside a call."""
        host.throw_exception_if_processing_interrupted()
        self._require_whole()

    def _listen(self, worker: Worker) -> None:
        message = None
        for message in worker.line:
            if not isinstance(message, dict):
                break
            if "error" in message:
                self._errors.setdefault(message["call"], f"{worker.name} failed: {message['error']}")
            else:
                worker.versions = message.get("versions")
        status = worker.process.wait() if worker.process else message  # a relay's last word
        if isinstance(status, int):
            cause = f"ended, with exit status {status}. It may have run out of memory. Run again."
        else:
            cause = "no longer answers. Check its machine and the network, and run again."
        self._errors.setdefault(0, f"{worker.name} {cause}")
        self._break()

    def _watch(self) -> None:
        while not self.broken.is_set():
            with contextlib.suppress(queue.Empty):
                message = self._outbox.get(timeout=0.1)
                for worker in self.workers:
                    worker.line.send(message)
            if (call := self._current) and (call in self._errors or host.processing_interrupted()):
                self._hurry(call)
            if self._deadline and self._deadline[0] == self._current and time.monotonic() > self._deadline[1]:
                self._errors.setdefault(0, self._errors.get(call, ""))
                self._break()

    def cause(self) -> str | None:
        return self._errors.get(0)

    def _hurry(self, call: int) -> None:
        if not self._deadline or self._deadline[0] != call:
            self._deadline = call, time.monotonic() + GRACE

    def _break(self) -> None:
        """Ending the workers makes gloo raise on rank 0. NCCL would wait for ever, so it is aborted."""
        with self._breaking:
            if self.broken.is_set():
                return
            self._errors.setdefault(0, "")
            self.broken.set()
            for worker in self.workers:
                if worker.process:
                    worker.process.kill()
                else:
                    worker.line.send("restart")
                worker.line.close()
            if dist.is_initialized() and "nccl" in dist.get_backend():
                dist.distributed_c10d._abort_process_group()

    def close(self) -> None:
        self._break()
        for worker in self.workers:
            if worker.process:
                worker.process.wait()
        self.models.clear()
        self.sampling = False
        self._resources.close()

    # ---- Calling

    def notify(self, name: str, *arguments: Any) -> None:
        """Each worker runs one of `Replicas.NOTICES`, in its own time."""
        self._outbox.put([0, name, *arguments])

    @contextlib.contextmanager
    def call(self, name: str, *arguments: Any) -> Iterator[None]:
        """Each worker runs one of `Replicas.CALLS`, while rank 0 does its own part inside."""
        self._current = self._calls = call = self._calls + 1
        self._outbox.put([call, name, *arguments])
        failures: list[BaseException] = []
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)

        def failed(error: BaseException) -> None:
            failures.append(error)
            self._hurry(call)

        try:
            with group.together(failed):
                yield
        except group.Abandoned:
            self._current, patience = 0, time.monotonic() + GRACE
            while call not in self._errors and time.monotonic() < patience:  # the report travels by the line
                time.sleep(0.01)
            raise RankError(self._errors.pop(call, "A worker failed. Its reason is in the console.")) from None
        except BaseException as error:
            if failures and error is failures[0] and not self.broken.is_set():
                raise  # ours, and the others have left the step
            self.broken.wait(1)  # gloo may notice a death before the line does
            self.close()
            host.throw_exception_if_processing_interrupted()
            if failures and not (isinstance(failures[0], Exception) and self._errors[0]):
                raise failures[0] from None
            raise RankError(self._errors[0] or f"The ranks lost each other: {error}") from error
        finally:
            self._current = 0
            torch.set_num_threads(threads)


_pool: Pool | None = None


def running() -> Pool | None:
    return None if _pool is None or _pool.broken.is_set() else _pool


def stop() -> None:
    global _pool
    if _pool:
        _pool.close()
    _pool = None


def rest() -> None:
    """After sampling."""
    if _pool:
        _pool.sampling = False
        _pool.notify("rest")


def on(devices: Devices) -> Pool:
    """The one pool of this process, since torch.distributed has one default group."""
    global _pool
    if (pool := running()) and pool.devices == devices:
        return pool
    cause = _pool.cause() if _pool and _pool.sampling else None  # between two steps; between prompts, start anew
    stop()
    if cause:
        raise RankError(cause)
    _pool = pool = Pool(devices)
    try:
        pool.start()
    except BaseException:
        stop()
        raise
    return pool
