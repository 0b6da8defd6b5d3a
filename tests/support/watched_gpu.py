"""The simulated GPU under DynamicVRAM, with each use of its memory shown to the race detector, and with failures."""

import contextlib
from unittest import mock

import comfy_aimdo.host_buffer
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfy_nibble.kernels import low_rank, routes
from comfy_nibble.tests.support import fake_gpu
from comfy_nibble.tests.support.races import Span

OUT_OF_MEMORY = 2  # CUDA's code
_ORDINARY = {torch.Tensor, torch.nn.Parameter}


class Failures:
    """Numbers each allocation and each transfer, aimdo's and torch's alike, and makes one of them fail."""

    def __init__(self, driver):
        self._driver = driver
        self.of_tensors = []  # the numbers of torch's allocations
        self.plan(None)

    @property
    def count(self):
        return self._driver.calls.value

    def plan(self, number):
        """Counts from 1 again."""
        self._driver.calls.value = 0
        self._driver.failing_call.value = number or 0
        self.of_tensors.clear()

    def is_due(self):
        self._driver.calls.value += 1
        return self.count == self._driver.failing_call.value

    def transfer(self):
        if self.is_due():
            raise RuntimeError("a simulated failure")

    def tensor(self):
        self.of_tensors.append(self.count + 1)
        if self.is_due():
            raise torch.OutOfMemoryError("a simulated failure")


def _show_reads(gpu, arguments):
    for tensor in tree_leaves(arguments):
        if type(tensor) in _ORDINARY and not tensor.is_meta:
            gpu.order.kernel(Span.of(tensor))


class _Operations(TorchDispatchMode):
    def __init__(self, gpu, failures):
        super().__init__()
        self.gpu = gpu
        self.failures = failures

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not set(types) <= _ORDINARY:
            return NotImplemented
        if func is torch.ops.aten.copy_.default:
            self.failures.transfer()
            self.gpu.order.copy(Span.of(args[0]), Span.of(args[1]))
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        has_copied = isinstance(result, torch.Tensor) and func.is_view and not torch._C._is_alias_of(result, args[0])
        if has_copied or not func.is_view:  # `to` and `reshape` count as views
            if not func._schema.is_mutable:
                self.failures.tensor()
            _show_reads(self.gpu, (args, kwargs))
        return result


def _replacements(gpu, failures):
    class HostBuffer(comfy_aimdo.host_buffer.HostBuffer):
        def extend(self, *args, **kwargs):
            failures.transfer()
            return super().extend(*args, **kwargs)

        def read_file_slice(self, file, start, size, offset, **kwargs):
            failures.transfer()
            gpu.order.host_write(Span(self.get_raw_address() + offset, size))
            super().read_file_slice(file, start, size, offset=offset, **kwargs)

    def shown(kernel):  # ours read their arguments without torch
        def run(*args, **kwargs):
            _show_reads(gpu, (args, kwargs))
            return kernel(*args, **kwargs)

        return run

    cudart = torch.cuda.cudart()
    register = cudart.cudaHostRegister
    yield cudart, "cudaHostRegister", lambda *args: OUT_OF_MEMORY if failures.is_due() else register(*args)
    yield comfy_aimdo.host_buffer, "HostBuffer", HostBuffer
    yield routes, "linear", shown(routes.linear)
    yield routes, "decode", shown(routes.decode)
    yield low_rank, "linear", shown(low_rank.linear)


@contextlib.contextmanager
def device(budget):
    """Gives the device, whose `order.faults` has the races and stale reads, and its `Failures`."""
    with fake_gpu.device(dynamic=True, budget=budget) as gpu, contextlib.ExitStack() as stack:
        failures = Failures(gpu.driver)
        stack.callback(failures.plan, None)
        for owner, name, value in _replacements(gpu, failures):
            stack.enter_context(mock.patch.object(owner, name, value))
        gpu.order.driver = gpu.driver
        gpu.driver.keeps_journal.value = True
        stack.callback(gpu.order.catch_up)
        stack.callback(setattr, gpu.driver.keeps_journal, "value", False)
        with _Operations(gpu, failures):
            yield gpu, failures
