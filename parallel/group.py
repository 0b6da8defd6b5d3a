"""The process group, and the vote that lets its ranks leave a step together.

Every collective follows a vote. A rank that fails attends the next vote and says so, which strands nobody.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from comfy_nibble.errors import NibbleError

if TYPE_CHECKING:  # see `require_gloo`
    from torch._C._distributed_c10d import Store
    from torch.distributed.device_mesh import DeviceMesh

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=10)  # for a rank that is alive, and may be reading a slow disk
_STORE_PATIENCE = timedelta(seconds=30)
_FAILED = 1 << 30  # a vote larger than any other

_T = TypeVar("_T")
_CPU = torch.device("cpu")

device = _CPU  # this rank's
require_others: Callable[[], None] | None = None  # on rank 0, with ranks on other machines: raises once one is lost


class Abandoned(Exception):
    """Another rank failed."""


class Stranded(BaseException):
    """This rank failed where the others do not look for a vote. The group is lost; `__cause__` is the failure."""


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.family == socket.AF_INET and entry.address == address for entry in entries):
            return str(name)
    raise NibbleError(f"{address} is not the IPv4 address of one of this machine's network interfaces.")


def require_gloo() -> None:
    """Some of torch's Windows builds have no torch.distributed, and others a gloo that can connect nothing."""
    try:
        dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)
    except (AttributeError, RuntimeError) as error:
        raise NibbleError(
            f"This build of torch {torch.__version__} cannot connect processes. Update torch, or remove Parallel."
        ) from error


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


def in_thread(wait: Callable[[], _T], check: Callable[[], None]) -> _T:
    """Nothing can stop gloo while it waits for a rank. So it waits in a thread, which we leave if `check` raises."""
    outcome = futures.Future[_T]()
    inference = torch.is_inference_mode_enabled()

    def attempt() -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    check()
    threading.Thread(target=attempt, daemon=True).start()
    while not futures.wait([outcome], 0.02).done:
        check()
    return outcome.result()


def run(collective: Callable[[], _T], place: torch.device = _CPU) -> _T:
    """Around each wait for other ranks. gloo notices a process that ends, and NCCL can be aborted."""
    if require_others and place.type == "cpu":
        return in_thread(collective, require_others)
    return collective()


def join(
    store: "Store",
    rank: int,
    ranks: int,
    own: torch.device,
    nccl: bool,
    address: str,
    attend: Callable[[Callable[[], None]], None] = run,
) -> None:
    """The back ends listen on `address` alone. CPU tensors, and so the votes, always go by gloo."""
    global device
    interface = interface_of(address)
    device = own
    excepthook = sys.excepthook  # torch replaces it with one that puts the rank before each line
    # NCCL's own watchdog would end ComfyUI when a worker dies. The pool aborts the group instead.
    unwatched = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
    dist.distributed_c10d._world.group_count = 0  # it names the keys in the store, and a failed join leaves it at 1

    def meet() -> None:
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
        sys.excepthook = excepthook
        dist.all_reduce(torch.zeros(1, device=medium(own)))  # NCCL reads its settings at the first collective

    with _environment(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}", **unwatched):
        attend(meet)


def store_at(place: str, port: int = 0, listening_on: socket.socket | None = None) -> "Store":
    """Where the ranks meet: a file, which opens no port, or an address. Rank 0 serves that on a socket of its own."""
    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    if not port:
        return FileStore(place, -1)  # for any number of processes
    return TCPStore(
        place,
        port,
        is_master=listening_on is not None,
        master_listen_fd=listening_on.detach() if listening_on else None,
        timeout=_STORE_PATIENCE,
        use_libuv=sys.platform != "win32",  # torch's Windows builds lack it
    )


def mesh(device_type: str) -> "DeviceMesh":
    """All the ranks, for DTensors."""
    from torch.distributed.device_mesh import DeviceMesh

    assert dist.group.WORLD
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def broadcast(tensor: Tensor, source: int) -> None:
    run(lambda: dist.broadcast(tensor, source), tensor.device)


def abort_nccl() -> None:
    """From any thread: frees one that waits for a rank that will never come."""
    if dist.is_initialized() and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()


def leave() -> None:
    global require_others
    if require_others:  # freeing a group waits for its collectives, and a gather may still wait for a lost machine
        keeper = threading.Timer(PATIENCE.total_seconds(), id, [dist.group.WORLD])  # only holds the reference
        keeper.daemon = True
        keeper.start()
    require_others = None
    if dist.is_initialized():
        dist.destroy_process_group()


def medium(place: torch.device) -> torch.device:
    """Where a tensor from `place` must lie to be sent: without NCCL, that is the host's memory."""
    return place if "nccl" in dist.get_backend() else _CPU


def as_bytes(tensor: Tensor) -> Tensor:
    """[bytes] uint8, which every back end takes. Shares the memory of a contiguous tensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def vote(number: int = 0) -> int:
    """The largest number that a rank gave. Raises `Abandoned` if a rank has failed."""
    ballot = torch.tensor([number], device="cpu")
    run(lambda: dist.all_reduce(ballot, dist.ReduceOp.MAX))
    if ballot == _FAILED and number != _FAILED:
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
