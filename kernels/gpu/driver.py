"""The few calls of the CUDA driver that torch does not offer."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache

import torch

from comfy_nibble.kernels.gpu.code import Launch

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        error = torch.cuda.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def version() -> int:
    """The newest CUDA that the driver supports, such as 13000, or 0 if it cannot be asked."""
    number = c_int()
    with suppress(OSError, AttributeError):
        library().cuDriverGetVersion(byref(number))
    return number.value


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)  # the public call builds an object, for several microseconds


def load(image: bytes, index: int, threads: int, count: int) -> Launch:
    """The launcher of the function `kernel` in `image`, which takes `count` arguments, on device `index`."""
    cuda = library()
    device = c_int()
    context = c_void_p()
    module = c_void_p()
    function = c_void_p()
    _check(cuda.cuDeviceGet(byref(device), index))
    _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))  # the one that torch uses

    # A new thread has no context until torch happens to call CUDA in it, so each call brings its own.
    push = cuda.cuCtxPushCurrent_v2
    pop = cuda.cuCtxPopCurrent_v2
    popped = byref(c_void_p())
    _check(push(context))
    try:
        _check(cuda.cuModuleLoadData(byref(module), image))
        _check(cuda.cuModuleGetFunction(byref(function), module, b"kernel"))
    finally:
        pop(popped)

    # The driver copies each argument from its slot during the call. A 32-bit one is the slot's low half.
    slots = (c_uint64 * count)()
    in_use = threading.Lock()
    addresses = (c_void_p * count)(*(ctypes.addressof(slots) + 8 * i for i in range(count)))

    def launch(programs: int, *arguments: int) -> None:
        stream = c_void_p(current_stream(index))
        with in_use:
            slots[:] = [*arguments]
            _check(push(context))
            status = cuda.cuLaunchKernel(function, programs, 1, 1, threads, 1, 1, 0, stream, addresses, None)
            pop(popped)
        _check(status)

    return launch


def _exchange_capture_mode(mode: c_int) -> None:
    if torch.version.hip:
        from torch.cuda._utils import _get_gpu_runtime_library  # it knows where ROCm's wheels keep the library

        _get_gpu_runtime_library().hipThreadExchangeStreamCaptureMode(byref(mode))
    else:
        _check(library().cuThreadExchangeStreamCaptureMode(byref(mode)))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Lets this thread allocate, copy and wait while it records a CUDA graph, and keeps that work out of the graph."""
    if not is_capturing(device):
        yield
        return
    mode = c_int(_RELAXED)
    _exchange_capture_mode(mode)
    try:
        # torch hands out streams from a ring, so one of the two may be the stream that records.
        streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        with torch.cuda.stream(next(stream for stream in streams if stream != torch.cuda.current_stream(device))):
            yield
    finally:
        _exchange_capture_mode(mode)
