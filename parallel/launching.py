"""Rank 0 starts this machine's workers, waits for those of other machines, and forms the process group with them."""

import contextlib
import functools
import logging
import socket
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import worker_process
from comfy_nibble.parallel import devices as device_lists
from comfy_nibble.parallel import group, handshake, messages
from comfy_nibble.parallel.devices import REMOTE, Devices
from comfy_nibble.parallel.supervisor import Worker, WorkerSupervisor
from comfy_nibble.parallel.worker import WORKER

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

SILENCE = 8  # seconds without a sign of life, after which another machine is lost
JOINING = 120  # seconds for other machines to connect
_ACCEPTS_A_SECOND = 5  # between two of them, an interrupt is noticed


def launch(devices: Devices, threads: int, supervisor: WorkerSupervisor, resources: contextlib.ExitStack) -> None:
    """`supervisor` is given each worker, and `resources` all that must be closed after them, even if this raises."""
    if dist.is_initialized():
        raise NibbleError("Another pack is using torch.distributed in this ComfyUI. Restart it without that pack.")
    listens = REMOTE in devices
    address, port = device_lists.listening_address() if listens else (group.LOOPBACK, 0)
    nccl = device_lists.uses_nccl(devices)
    logging.info("Nibble: starting ranks on %s", ", ".join(devices[1:]))

    with socket.create_server((address, port)) if listens else contextlib.nullcontext() as server:
        # After the server, or the store might be given the server's port.
        store, store_place, store_port = _network_store(address) if listens else _file_store(resources)
        for rank, device in enumerate(devices[1:], 1):
            worker = _accept(rank, server, supervisor) if server and device == REMOTE else _spawn(rank, device)
            supervisor.add(worker)
            setup = handshake.Setup(
                rank=rank,
                ranks=len(devices),
                device=devices[0] if device == REMOTE else device,
                neighbours=device_lists.local_count(devices),
                threads=threads,
                nccl=nccl,
                address=address,
                store=store_place,
                store_port=store_port,
                flags=worker_process.shared_flags(),
                dynamic_vram=worker_process.uses_dynamic_vram(),
            )
            worker.line.send(setup)
    _await_workers(supervisor)

    supervisor.start_watching()
    supervisor.post(messages.JOIN)
    resources.callback(group.leave)
    attend = functools.partial(_attend, supervisor, resources)
    group.join(store, 0, len(devices), torch.device(devices[0]), nccl, address, attend)
    group.require_others = supervisor.require_whole if listens else None


def _network_store(address: str) -> tuple["Store", str, int]:
    bound = socket.create_server((address, 0))  # left to itself, a TCPStore listens on every interface
    host, port = bound.getsockname()
    return group.store_at(host, port, listening_on=bound), host, port


def _file_store(resources: contextlib.ExitStack) -> tuple["Store", str, int]:
    # Windows removes no file that a dying worker still has open.
    folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="nibble-", ignore_cleanup_errors=True))
    path = str(Path(folder, "store"))
    return group.store_at(path), path, 0


def _spawn(rank: int, device: str) -> Worker:
    line, process = messages.spawn([*WORKER, "--pipe", f"--comfyui={worker_process.comfyui_folder()}"])
    return Worker(f"Rank {rank} ({device})", line, process)


def _accept(rank: int, server: socket.socket, supervisor: WorkerSupervisor) -> Worker:
    host, port = server.getsockname()
    logging.info("Nibble: waiting on %s:%d for rank %d", host, port, rank)
    server.settimeout(1 / _ACCEPTS_A_SECOND)
    for _ in range(JOINING * _ACCEPTS_A_SECOND):
        with contextlib.suppress(TimeoutError):
            connection, (peer, _) = server.accept()
            return Worker(f"Rank {rank} (on {peer})", messages.Line.over(connection, SILENCE))
        supervisor.check()
    raise NibbleError(f"Rank {rank} did not connect. Start `nibble worker --connect {host}:{port}` on its machine.")


def _await_workers(supervisor: WorkerSupervisor) -> None:
    """Before joining, or a worker that fails on import would leave a thread waiting."""
    while not all(worker.versions for worker in supervisor.workers):
        supervisor.broken.wait(0.02)
        supervisor.check()
    ours = handshake.versions()
    for worker in supervisor.workers:
        if worker.versions != ours:
            raise NibbleError(
                f"{worker.name} has {worker.versions}, and ComfyUI has {ours}. Install the same versions on every "
                "machine, and restart ComfyUI."
            )


def _attend(supervisor: WorkerSupervisor, resources: contextlib.ExitStack, meet: Callable[[], None]) -> None:
    """Runs `meet`, but gives up on an interrupt or a worker's end."""
    over = threading.Event()

    def attempt() -> None:
        try:
            meet()
        except Exception:
            if not supervisor.broken.wait(1):  # else a worker's end is the cause
                raise
        finally:
            over.set()

    resources.callback(over.wait, 1)  # it may be about to succeed, and then its group must be left
    group.in_thread(attempt, supervisor.check)
    supervisor.require_whole()
