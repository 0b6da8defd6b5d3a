"""Rank 0 watches over the workers: it passes commands on, hears of failures, and ends them all when one is lost."""

import contextlib
import queue
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

import comfy.model_management

from comfy_nibble.parallel import group
from comfy_nibble.parallel.messages import NO_CALL, RESTART, Line, Message

GRACE = 5  # seconds for the ranks to reach a vote after a failure or an interrupt


class RankError(RuntimeError):
    """A worker failed or died."""


@dataclass
class Worker:
    name: str
    line: Line
    process: subprocess.Popen[bytes] | None = None  # None on another machine
    versions: dict[str, str] | None = None  # once it is ready


class _Deadline(NamedTuple):
    call: int
    time: float


class WorkerSupervisor:
    """It has a thread that listens to each worker, and one that writes to them all and keeps the time."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.broken = threading.Event()  # the workers have been ended
        self.current_call = NO_CALL
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()  # a finalizer may post at any moment
        self._deadline: _Deadline | None = None
        self._errors: dict[int, str] = {}  # by call; under NO_CALL, what broke the pool
        self._breaking = threading.Lock()

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        threading.Thread(target=self._listen, args=(worker,), daemon=True).start()

    def start_watching(self) -> None:
        """Once every worker has been added."""
        threading.Thread(target=self._watch, daemon=True).start()

    def post(self, message: Message) -> None:
        """To every worker, without waiting."""
        self._outbox.put(message)

    @property
    def cause(self) -> str:
        """What broke the pool. Empty if it is whole, or if no worker is to blame."""
        return self._errors.get(NO_CALL, "")

    def require_whole(self) -> None:
        if self.broken.is_set():
            raise RankError(self.cause)

    def check(self) -> None:
        """For a long wait outside a call."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        self.require_whole()

    def hurry(self, call: int) -> None:
        """The workers are ended unless this call is over within GRACE."""
        if self._deadline is None or self._deadline.call != call:
            self._deadline = _Deadline(call, time.monotonic() + GRACE)

    def report_on(self, call: int) -> str:
        """Why a worker voted that this call had failed. Its report travels by the line, and may come after the vote."""
        patience = time.monotonic() + GRACE
        while call not in self._errors and time.monotonic() < patience:
            time.sleep(0.01)
        return self._errors.pop(call, "A worker failed. Its reason is in the console.")

    def close(self) -> None:
        self._end_workers()
        for worker in self.workers:
            if worker.process:
                worker.process.wait()

    def _listen(self, worker: Worker) -> None:
        message = None
        for message in worker.line:
            if not isinstance(message, dict):
                break
            if "error" in message:
                self._errors.setdefault(message["call"], f"{worker.name} failed: {message['error']}")
            else:
                worker.versions = message.get("versions")
        status = worker.process.wait() if worker.process else message  # a relay's last word is its worker's status
        if isinstance(status, int):
            cause = f"ended, with exit status {status}. It may have run out of memory. Run again."
        else:
            cause = "no longer answers. Check its machine and the network, and run again."
        self._end_workers(f"{worker.name} {cause}")

    def _watch(self) -> None:
        while not self.broken.is_set():
            with contextlib.suppress(queue.Empty):
                message = self._outbox.get(timeout=0.1)
                for worker in self.workers:
                    worker.line.send(message)
            call = self.current_call
            if call != NO_CALL and (call in self._errors or comfy.model_management.processing_interrupted()):
                self.hurry(call)
            deadline = self._deadline
            if deadline and deadline.call == self.current_call and time.monotonic() > deadline.time:
                self._end_workers(self._errors.get(call, ""))

    def _end_workers(self, cause: str = "") -> None:
        """That makes gloo raise on rank 0. NCCL would wait for ever, so it is aborted. The first cause stands."""
        self._errors.setdefault(NO_CALL, cause)
        with self._breaking:
            if self.broken.is_set():
                return
            self.broken.set()
            for worker in self.workers:
                if worker.process:
                    worker.process.kill()
                else:
                    worker.line.send(RESTART)
                worker.line.close()
            group.abort_nccl()
