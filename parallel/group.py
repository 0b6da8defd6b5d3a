"""The process group, and the vote that lets its ranks leave a step together.

Every collective follows a vote. A rank that fails attends the next vote and says so, which strands nobody.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from comfy_nibble.errors import NibbleError

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=10)  # for a rank that is alive, and may be reading a slow disk
_FAILED = 1 << 30

device = torch.device("cpu")  # this rank's


class Abandoned(Exception):
    """Another rank failed."""


class Stranded(BaseException):
    """This rank failed where the others do not look for a vote. The group is lost; `__cause__` is the failure."""


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.family == socket.AF_INET and entry.address == address for entry in entries):
            return str(name)
    raise NibbleError(f"{address} is not the IPv4 address of one of this machine's network interfaces.")


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def join(
    store: Any,
    rank: int,
    ranks: int,
    own: torch.device,
    nccl: bool,
    address: str,
    run: Callable[[Callable[[], None]], None] = lambda meet: meet(),
) -> None:
    """The back ends listen on `address` alone. CPU tensors, and so the votes, always go by gloo."""
    global device
    device, interface, excepthook = own, interface_of(address), sys.excepthook
    # NCCL's own watchdog would end ComfyUI when a worker dies. The pool aborts the group instead.
    unwatched = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    dist.distributed_c10d._world.group_count = 0  # it names the keys in the store, and a failed join leaves it at 1

    def meet() -> None:
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
        sys.excepthook = excepthook
        dist.all_reduce(torch.zeros(1, device=medium(own)))  # NCCL reads its settings at the first collective

    with _environment(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}", **unwatched):
        run(meet)


def store_at(place: str, port: int = 0, **options: Any) -> Any:
    """Where the ranks meet: a file, which opens no port, or an address."""
    stores: Any = dist
    options["use_libuv"] = sys.platform != "win32"  # torch's Windows builds lack it
    return stores.TCPStore(place, port, timeout=timedelta(seconds=30), **options) if port else stores.FileStore(place)


def connections() -> dict[Any, int]:
    """This process's TCP connections, by their two ends, with their descriptors. Windows does not tell those."""
    return {(c.laddr, c.raddr): c.fd for c in psutil.Process().net_connections("tcp4") if c.raddr and c.fd >= 0}


def cut(ends: Collection[Any]) -> None:
    """gloo has no abort, and waits out its timeout for a machine that has vanished, unless its sockets close."""
    for descriptor in (descriptor for pair, descriptor in connections().items() if pair in ends):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as link:
            link.shutdown(socket.SHUT_RDWR)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def medium(home: torch.device) -> torch.device:
    """Where a tensor from `home` must lie to be sent: without NCCL, that is the host's memory."""
    return home if "nccl" in dist.get_backend() else torch.device("cpu")


def as_bytes(tensor: Tensor) -> Tensor:
    """[bytes] uint8, which every back end takes. Shares the memory of a contiguous tensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def vote(number: int = 0) -> int:
    """The largest number that a rank gave. Raises `Abandoned` if a rank has failed."""
    ballot = torch.tensor([number], device="cpu")
    dist.all_reduce(ballot, dist.ReduceOp.MAX)
    if ballot == _FAILED != number:
        raise Abandoned
    return int(ballot)


@contextlib.contextmanager
def committed() -> Iterator[None]:
    """Around what follows a vote. The others go through with it, so a rank that fails here is out of step for good."""
    try:
        yield
    except Exception as error:
        raise Stranded from error


@contextlib.contextmanager
def together(on_failure: Callable[[BaseException], None]) -> Iterator[None]:
    """Ends in the same vote on every rank, unless this one is `Stranded`."""
    try:
        yield
        if device.type == "cuda":  # or a rank could die after the vote, with its part still unsent
            torch.cuda.synchronize(device)
    except Abandoned:
        raise
    except Stranded as error:
        on_failure(error.__cause__ or error)
        raise
    except BaseException as error:  # ComfyUI's interrupt is one, and any layer may raise it
        on_failure(error)
        vote(_FAILED)
        raise
    vote()
