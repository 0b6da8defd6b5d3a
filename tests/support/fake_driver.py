"""The real comfy-aimdo, on a CUDA driver that runs on the CPU: fake_driver.c.

aimdo's page is 32 MiB, which would hold any test's model. So it is shown all device memory `MAGNIFIED` times as large,
and its own code then pages, evicts and signs in steps of 16 KiB.
"""

import ctypes
import enum
import functools
import importlib
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import comfy_aimdo.control
import comfy_aimdo.host_buffer
import comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar
import comfy_aimdo.vram_buffer
import psutil
import pytest

MAGNIFIED = 2048
PAGE = (32 << 20) // MAGNIFIED
CAPACITY = 1 << 30
LARGEST_BUFFER = 1 << 28  # ComfyUI reserves 16 GiB for each, and the driver never reuses an address
IS_LOCKED = 2  # among a page's flags


class Kind(enum.IntEnum):
    SYNCHRONIZE = 0
    RESERVE = 1
    MAP = 2
    UNMAP = 3
    COPY = 4
    RECORD = 5
    AWAIT = 6
    UNREGISTER = 7


class Driver:
    """The variables of fake_driver.c, and aimdo's classes with sizes and addresses that are not magnified."""

    def __init__(self, library):
        self._library = library
        self.capacity, self.limit, self.used, self.calls, self.failing_call, self.keeps_journal = (
            ctypes.c_uint64.in_dll(library, name)
            for name in ("capacity", "limit", "used", "calls", "failing_call", "keeps_journal")
        )
        self._journal_length = ctypes.c_uint64.in_dll(library, "journal_length")
        self.ranges = weakref.WeakSet()  # each model's
        self.buffers = weakref.WeakSet()  # each stream's
        self.ModelVBAR = _address_range_class(self)
        self.VRAMBuffer = _buffer_class(self)
        self.set_budget(CAPACITY)

    def take_journal(self):
        """(kind, address, size, source, stream) of each call since the last time."""
        if not self._journal_length.value:
            return []
        entries = (ctypes.c_uint64 * 5 * self._journal_length.value).in_dll(self._library, "journal")
        copied = type(entries).from_buffer_copy(entries)
        self._journal_length.value = 0
        return [tuple(entry) for entry in copied]

    def set_budget(self, size, includes_buffers=False):
        """aimdo evicts weights to stay within it. If a tiny model's buffers count, they leave little room."""
        self._budget = size
        self._includes_buffers = includes_buffers

    def tell_budget(self, growth=0):
        """Before aimdo allocates. `growth` is that of a buffer."""
        beside = 0 if self._includes_buffers else growth + sum(buffer.size() for buffer in self.buffers)
        comfy_aimdo.control.lib.set_simple_vram_headroom(max(CAPACITY - self._budget - beside, 0) * MAGNIFIED)

    def set_limit(self, size):
        """Allocations fail beyond it."""
        self.limit.value = min(size, CAPACITY) * MAGNIFIED

    @property
    def used_bytes(self):
        return self.used.value // MAGNIFIED

    def locked_pages(self):
        return sum(bool(flags & IS_LOCKED) for each in self.ranges for flags in each.magnified.get_residency())


def _address_range_class(driver):
    real = comfy_aimdo.model_vbar.ModelVBAR

    class ModelVBAR:
        alloc = real.alloc  # which only counts

        def __init__(self, size, device, **options):
            self.magnified = real(size * MAGNIFIED, device, **options)
            self.base_addr = self.magnified.base_addr // MAGNIFIED
            self.max_size = size
            self.offset = 0
            driver.ranges.add(self)

        def fault(self, address, size):
            driver.tell_budget()
            return self.magnified.fault(address * MAGNIFIED, size * MAGNIFIED)

        def unpin(self, address, size):
            self.magnified.unpin(address * MAGNIFIED, size * MAGNIFIED)

        def free_memory(self, size):
            return self.magnified.free_memory(min(size, CAPACITY) * MAGNIFIED) // MAGNIFIED

        def loaded_size(self):
            return self.magnified.loaded_size() // MAGNIFIED

        def prioritize(self):
            self.magnified.prioritize()

        def get_watermark(self):
            """In pages of 32 MiB, which is what ComfyUI multiplies it by."""
            return self.magnified.get_watermark() / MAGNIFIED

    return ModelVBAR


def _buffer_class(driver):
    real = comfy_aimdo.vram_buffer.VRAMBuffer

    class VRAMBuffer:
        def __init__(self, size, device):
            self.magnified = real(min(size, LARGEST_BUFFER) * MAGNIFIED, device)
            driver.buffers.add(self)

        def get(self, size, offset=0):
            driver.tell_budget(max(offset + size + PAGE - self.size(), 0))
            _, address, _ = self.magnified.get(size * MAGNIFIED, offset * MAGNIFIED)
            return self, address // MAGNIFIED, size

        def size(self):
            return self.magnified.size() // MAGNIFIED

    return VRAMBuffer


def _build():
    """aimdo looks among the loaded libraries for this file name. Without a soname, nobody else finds it."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        options = ("-shared", "-fPIC", "-O0", "-Wl,-Bsymbolic", f"-DMAGNIFIED={MAGNIFIED}")
        subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", library, "-ldl"], check=True)
        return ctypes.CDLL(str(library))


@functools.cache
def started():
    """Once in a process, and for good."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the simulated CUDA driver needs Linux and a C compiler")
    if any(Path(mapping.path).name.startswith("libcuda.so") for mapping in psutil.Process().memory_maps()):
        pytest.skip("aimdo would find the real CUDA driver before the simulated one")
    library = _build()
    assert comfy_aimdo.control.init("cuda")
    comfy_aimdo.control.set_log_critical()
    for name in ("host_buffer", "model_mmap", "model_vbar", "vram_buffer"):
        importlib.reload(sys.modules[f"comfy_aimdo.{name}"])  # they bind the library when they are imported
    driver = Driver(library)
    driver.capacity.value = CAPACITY * MAGNIFIED
    assert comfy_aimdo.control.init_devices([0])
    return driver
