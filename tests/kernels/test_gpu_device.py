"""Which compiler and which route a card gets, and what happens when one fails."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from comfy_nibble.kernels import gpu, portable
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.kernels.gpu import device as devices
from comfy_nibble.kernels.gpu import driver, int8, samples
from comfy_nibble.kernels.gpu.programs import Decode, Dot, Rescale, Rotate
from comfy_nibble.tests.support import gpu_stand_ins

CPU, Q4_K = torch.device("cpu"), FORMATS["Q4_K"]
KERNELS = [
    (Decode, Q4_K, False, torch.float32, 4),
    (Dot, Q4_K, False, torch.bfloat16, 2, True),
    (Rotate, Q4_K, False, 64, 1),
    (Rescale, torch.bfloat16, True),
]


@pytest.fixture
def good(monkeypatch):
    return gpu_stand_ins.host_cuda(monkeypatch)


@pytest.fixture
def install(monkeypatch):
    def with_compilers(**compilers):
        monkeypatch.setitem(devices.GPUS, CPU, devices.Gpu(CPU, compilers, ("kitchen", "torch")))
        monkeypatch.setattr(int8, "_kitchen_linear", lambda: None)
        monkeypatch.setattr(int8, "MIN_OUTPUTS", 32)
        return devices.GPUS[CPU]

    return with_compilers


def failing(good, error):
    def build(code, device):
        raise error

    return good[0], build


def miscompiling(good):
    def build(code, device):
        code.lines = [line.replace(">> 16", ">> 15") for line in code.lines]
        return good[1](code, device)

    return good[0], build


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel[0].__name__)
def test_a_kernel_with_wrong_values_gives_way_to_the_next_compilers(install, good, kernel, caplog):
    assert install(Wrong=miscompiling(good)).kernel(*kernel) is None
    assert install(Wrong=miscompiling(good), Right=good).kernel(*kernel)
    assert [record.getMessage().split()[1] for record in caplog.records] == ["Wrong", "Wrong"]


def test_with_no_working_compiler_every_route_is_portable_after_one_log_line(install, good, caplog):
    install(Triton=failing(good, RuntimeError("Failed to find\nC compiler")))
    weight = samples.weight(Q4_K, 32, 1024)
    for rows in (1, 9, 64, 1):
        x = samples.normal(torch.float32, rows, 1024)
        assert torch.equal(gpu.linear(x, weight, None, True), portable.linear(x, weight, None, False))
    assert not gpu.has_fast(CPU, torch.float32)
    (line,) = caplog.messages
    assert "Triton failed for Dot(Q4_K" in line
    assert line.endswith("Failed to find C compiler")


def test_a_saturating_int8_matmul_keeps_the_exact_route(install, good, monkeypatch, caplog):
    install(Right=good)
    assert gpu.has_fast(CPU, torch.float32)
    assert not gpu.has_fast(CPU, torch.float64)
    install(Right=good)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp(-(2**15), 2**15 - 1))
    weight, x = samples.weight(Q4_K, 32, 1024), samples.normal(torch.float32, 32, 1024)
    assert torch.equal(gpu.linear(x, weight, None, True), portable.linear(x, weight, None, False))
    assert not gpu.has_fast(CPU, torch.float32)
    assert len(caplog.messages) == 1


def test_running_out_of_memory_does_not_change_the_route(install, good):
    state = install(Only=failing(good, torch.cuda.OutOfMemoryError()))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        state.kernel(*KERNELS[0])
    state.compilers = {"Only": good}
    assert state.kernel(*KERNELS[0])


def test_threads_share_one_compile_and_the_users_seed_is_left_alone(install, good):
    builds, together, seed = [], threading.Barrier(4), torch.get_rng_state()
    install(Counted=(good[0], lambda code, device: builds.append(code) or good[1](code, device)))

    def decodes_right(rows):
        weight, out = samples.weight(Q4_K, rows, 256), torch.empty(rows, 256)
        together.wait()
        gpu.decode_into(weight, out)
        return torch.equal(out, portable.decoded(weight))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(decodes_right, (1, 20, 30, 40)))
    assert len(builds) == 1
    assert torch.equal(seed, torch.get_rng_state())


def test_a_drivers_error_is_raised_with_its_text(good):
    with pytest.raises(RuntimeError, match="CUDA error 1: invalid argument"):
        driver.load(b"no image", 0, 32, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "fast"), [(1, False), (40, False), (40, True), (200, True)])
def test_scratch_stays_within_what_is_reported(install, good, rows, fast):
    install(Right=good)
    weight, x = samples.weight(Q4_K, 64, 1024), samples.normal(torch.float32, rows, 1024)
    gpu.linear(x[:40], weight, None, fast)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        out = gpu.linear(x, weight, None, fast)
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0)
    assert held[-1] == out.nbytes
    assert held.max() - out.nbytes <= gpu.scratch_bytes(rows, weight.shape, x.dtype, fast)


CARDS = """
GeForce GTX 1080      |  61 | NVRTC        |
GeForce GTX 1660 Ti   |  75 | NVRTC        |
NVIDIA T400           |  75 | NVRTC        |
Tesla T4              |  75 | NVRTC        | torch
GeForce RTX 2060      |  75 | NVRTC        | torch
GeForce RTX 3060      |  86 | Triton NVRTC | kitchen torch
H100 80GB HBM3        |  90 | Triton NVRTC | kitchen
B200                  | 100 | Triton NVRTC |
GeForce RTX 5090      | 120 | Triton NVRTC | kitchen torch
AMD Instinct MI300X   |  94 | Triton       |
AMD Radeon RX 7900 XT | 110 | Triton       |
AMD Radeon RX 9070 XT | 120 | Triton       | kitchen
"""


@pytest.mark.parametrize("line", CARDS.strip().splitlines(), ids=lambda line: line.split("|")[0].strip())
def test_each_card_gets_what_the_manual_says(line, monkeypatch):
    pytest.importorskip("triton")
    name, capability, compilers, matmuls = map(str.strip, line.split("|"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(int(capability), 10))
    monkeypatch.setattr(torch.version, "hip", "7.1" if "AMD" in name else None)
    monkeypatch.setattr(devices, "GPUS", {})
    card = devices.gpu_for(torch.device("cuda", 0))
    assert (list(card.compilers), list(card.matmuls)) == (compilers.split(), matmuls.split())


def test_the_capture_mode_is_relaxed_for_a_first_use_and_then_restored(good, monkeypatch):
    ring, current = iter(["recording", "side"]), ["recording"]

    @contextmanager
    def switch_to(stream):
        current.append(stream)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: next(ring))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", switch_to)
    with driver.outside_capture(torch.device("cuda", 0)):
        assert driver.library().is_relaxed()
        assert current[-1] == "side"
    assert not driver.library().is_relaxed()
    assert current == ["recording"]


def test_without_triton_nvidia_gets_nvrtc(monkeypatch):
    monkeypatch.setattr(devices.sys, "modules", {k: v for k, v in devices.sys.modules.items() if k != "triton"})
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: None)
    assert list(devices.compilers_for((8, 9), False)) == ["NVRTC"]
