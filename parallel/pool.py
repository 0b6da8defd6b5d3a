"""This process's one pool of workers, and the calls in which they work together with rank 0."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn
from uuid import UUID

import comfy.model_management
import torch

from comfy_nibble.ops.host.types import BaseModel
from comfy_nibble.parallel import group, launching
from comfy_nibble.parallel.devices import Devices, local_count
from comfy_nibble.parallel.messages import NO_CALL, Message
from comfy_nibble.parallel.shards import Shards
from comfy_nibble.parallel.supervisor import RankError, WorkerSupervisor


@dataclass
class SharedModel:
    """Rank 0's record of a model that the workers hold too."""

    key: int  # by which the workers know it
    forget: Callable[[], object]  # has them drop it
    patches_version: UUID | None = None  # of the patches that they have
    shards: Shards | None = None  # rank 0's own
    warned: set[str] = field(default_factory=set)


class Pool:
    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.supervisor = WorkerSupervisor()
        self.models: weakref.WeakKeyDictionary[BaseModel, SharedModel] = weakref.WeakKeyDictionary()
        self.threads = max(torch.get_num_threads() // local_count(devices), 1)  # for each rank
        self.is_sampling = False
        self._call_numbers = itertools.count(NO_CALL + 1)
        self._resources = contextlib.ExitStack()

    def start(self) -> None:
        launching.launch(self.devices, self.threads, self.supervisor, self._resources)

    def close(self) -> None:
        self.supervisor.close()
        self.models.clear()
        self.is_sampling = False
        self._resources.close()

    def notify(self, name: str, *arguments: Message) -> None:
        """Each worker runs one of `Replicas.NOTICES`, in its own time."""
        self.supervisor.post([NO_CALL, name, *arguments])

    @contextlib.contextmanager
    def call(self, name: str, *arguments: Message) -> Iterator[None]:
        """Each worker runs one of `Replicas.CALLS`, while rank 0 does its own part inside."""
        supervisor = self.supervisor
        call = next(self._call_numbers)
        supervisor.current_call = call
        supervisor.post([call, name, *arguments])
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        own_failure: BaseException | None = None

        def failed(error: BaseException) -> None:
            nonlocal own_failure
            own_failure = error
            supervisor.hurry(call)

        try:
            with group.together(failed):
                yield
        except group.Abandoned:
            supervisor.current_call = NO_CALL
            raise RankError(supervisor.report_on(call)) from None
        except BaseException as error:
            if error is own_failure and not supervisor.broken.is_set():
                raise  # the others have heard of it in the vote, and left the step
            self._give_up(error, own_failure)
        finally:
            supervisor.current_call = NO_CALL
            torch.set_num_threads(threads)

    def _give_up(self, error: BaseException, own_failure: BaseException | None) -> NoReturn:
        """The ranks are out of step. Ends the workers, and raises what came first."""
        self.supervisor.broken.wait(1)  # gloo may notice a death before the line does
        self.close()
        comfy.model_management.throw_exception_if_processing_interrupted()
        cause = self.supervisor.cause
        follows_from_cause = bool(cause) and isinstance(own_failure, Exception)
        if own_failure is not None and not follows_from_cause:
            raise own_failure from None
        raise RankError(cause or f"The ranks lost each other: {error}") from error


_pool: Pool | None = None


def running() -> Pool | None:
    if _pool is None or _pool.supervisor.broken.is_set():
        return None
    return _pool


def stop() -> None:
    global _pool
    if _pool:
        _pool.close()
    _pool = None


def rest() -> None:
    """After sampling."""
    if _pool:
        _pool.is_sampling = False
        _pool.notify("rest")


def on(devices: Devices) -> Pool:
    """Starts the pool if need be. There is only one, since torch.distributed has one default group."""
    global _pool
    pool = running()
    if pool and pool.devices == devices:
        return pool
    # A worker that was lost between two steps ends the run. Between two prompts, it is only replaced.
    cause = _pool.supervisor.cause if _pool and _pool.is_sampling else ""
    stop()
    if cause:
        raise RankError(cause)
    _pool = Pool(devices)
    try:
        _pool.start()
    except BaseException:
        stop()
        raise
    return _pool
