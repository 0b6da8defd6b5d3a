"""A kernel that takes the process or the device down, and the things that only look like that."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.kernels.gpu import crashes, faults, int8, samples
from comfy_nibble.kernels.gpu import device as devices
from comfy_nibble.kernels.gpu.programs import Decode
from comfy_nibble.tests.support import gpu_stand_ins

CPU = torch.device("cpu")
PACK = Path(__file__).parents[2]
KERNEL = (Decode, FORMATS["Q4_K"], False, torch.float32, 4)
ILLEGAL_ADDRESS = RuntimeError("CUDA error: an illegal memory access was encountered")

# As in ComfyUI, a daemon thread runs the kernel while the main thread waits, and handles Ctrl+C.
IN_A_FIRST_RUN = """
import os, runpy, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_path(sys.argv[1] + "/__init__.py")
crashes = runpy.run_path(sys.argv[1] + "/kernels/gpu/crashes.py")  # its package would import torch

def work():
    with crashes["watching"]("a kernel", "its source"):
        os.write(1, b"running\\n")
        time.sleep(60)

threading.Thread(target=work, daemon=True).start()
if sys.stdin.readline():
    signal.raise_signal(signal.SIGINT)
"""


@pytest.fixture
def process():
    command = [sys.executable, "-I", "-c", IN_A_FIRST_RUN, str(PACK)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "running\n"
        yield child
        child.kill()


def may_run(identity="its source"):
    try:
        crashes.require_no_crash(identity)
        with crashes.watching("a kernel", identity):
            return True
    except crashes.CrashedBeforeError:
        return False


def test_a_live_processs_run_is_no_crash_until_that_process_dies(process, state_folder):
    assert may_run()
    assert may_run()
    process.kill()
    process.wait()
    assert not may_run()
    assert not may_run()
    assert may_run("another source")
    (record,) = (state_folder / "crashes").iterdir()
    record.unlink()
    assert may_run()


def test_ctrl_c_is_no_crash(process):
    process.communicate("now\n")
    assert process.returncode in (-signal.SIGINT, 0xC000013A)
    assert may_run()


def test_an_interrupt_in_the_running_thread_leaves_nothing(state_folder):
    with pytest.raises(KeyboardInterrupt), crashes.watching("a kernel", "its source"):
        raise KeyboardInterrupt
    assert not list((state_folder / "crashes").iterdir())


def test_a_folder_that_cannot_be_made_stops_nothing(state_folder):
    (state_folder / "crashes").touch()
    assert may_run()


@pytest.fixture
def good(monkeypatch):
    return gpu_stand_ins.host_cuda(monkeypatch)


def raising(good, error):
    def launch(*arguments):
        raise error

    return good[0], lambda code, device: launch


def restarted(identity="a card", matmuls=(), **compilers):
    return devices.Gpu(CPU, compilers, matmuls, identity)


def test_an_illegal_address_stops_the_run_and_after_the_restart_the_next_route_runs(good, caplog, monkeypatch):
    bad = raising(good, ILLEGAL_ADDRESS)
    with pytest.raises(crashes.DeviceLostError, match="First crashed cpu in Decode.*Restart ComfyUI"):
        restarted(First=bad, Second=good).kernel(*KERNEL)
    assert "Restart ComfyUI" in caplog.text
    assert restarted(First=bad, Second=good).kernel(*KERNEL)
    assert "went down" in caplog.text

    def is_tried(card):
        try:
            card.kernel(*KERNEL)
        except crashes.DeviceLostError:
            return True
        return False

    assert not is_tried(restarted(First=bad))
    assert is_tried(restarted("another card", First=bad))
    monkeypatch.setattr(Decode, "threads", 128)  # another source
    assert is_tried(restarted(First=bad))
    monkeypatch.setattr(devices, "_versions", lambda: "a newer torch")
    assert is_tried(restarted(First=bad))


def test_one_death_while_compiling_is_forgiven_and_a_second_is_not(good, state_folder):
    def closed_window(code, device):
        (note,) = (state_folder / "crashes").glob("*.running")
        note.with_suffix(".left.running").touch()  # what a process leaves that dies here
        raise KeyboardInterrupt

    for is_still_tried in (True, False):
        with pytest.raises(KeyboardInterrupt):
            restarted(Only=(good[0], closed_window)).kernel(*KERNEL)
        assert (restarted(Only=good).kernel(*KERNEL) is not None) == is_still_tried


def test_a_fault_that_needs_a_real_size_is_remembered_and_known_sizes_are_not_waited_for(good, monkeypatch):
    waits = []
    launched = [0]

    def build(code, device):
        launch = good[1](code, device)
        return lambda programs, *arguments: launched.append(programs) or launch(programs, *arguments)

    def wait_for(device):  # as on a card, the launch itself reports nothing
        waits.append(device)
        if launched[-1] > 10:
            raise ILLEGAL_ADDRESS

    def decode(rows):
        run(samples.weight(KERNEL[1], rows, 256), torch.empty(rows, 256))

    monkeypatch.setattr(faults, "wait_for", wait_for)
    run = restarted(Only=(good[0], build)).kernel(*KERNEL)
    decode(8)
    waits.clear()
    decode(8)
    decode(16)
    assert not waits
    with pytest.raises(crashes.DeviceLostError):
        decode(64)
    launched.append(0)
    assert restarted(Only=good).kernel(*KERNEL) is None


def test_a_dead_context_is_found_whatever_the_error_says(good, monkeypatch):
    is_dead = []

    def launch(*arguments):
        is_dead.append(True)
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

    def wait_for(device):
        if is_dead:
            raise RuntimeError("unknown error")

    monkeypatch.setattr(faults, "wait_for", wait_for)
    card = restarted(First=(good[0], lambda code, device: launch), Second=good)
    with pytest.raises(crashes.DeviceLostError):
        card.kernel(*KERNEL)
    with pytest.raises(RuntimeError, match="unknown error"):  # and it is not held against the next kernel
        restarted(Second=good).kernel(*KERNEL)
    is_dead.clear()
    assert restarted(Second=good).kernel(*KERNEL)


def test_kitchens_matmul_is_remembered_too(monkeypatch):
    def int8_linear(*operands, **options):
        raise ILLEGAL_ADDRESS

    monkeypatch.setattr(int8, "_kitchen_linear", lambda: int8_linear)
    with pytest.raises(crashes.DeviceLostError):
        int8.matmul_for(restarted(matmuls=("kitchen",)), torch.float16, 1024, True)
    assert int8.matmul_for(restarted(matmuls=("kitchen",)), torch.float16, 1024, True) is None


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("NVRTC_ERROR_OUT_OF_MEMORY: "),
        RuntimeError("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        OSError(12, os.strerror(12)),
        MemoryError(),
    ],
    ids=repr,
)
def test_no_way_of_running_out_of_memory_demotes_a_kernel(good, error, state_folder):
    card = restarted(Only=raising(good, error))
    with pytest.raises(type(error)) as caught:
        card.kernel(*KERNEL)
    assert caught.value is error
    assert not (card.proved or card.failures or list((state_folder / "crashes").iterdir()))
