"""What only a real GPU can show: real sizes, CUDA graphs, streams and threads."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfy_nibble.kernels import gpu, portable, routes
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.kernels.gpu import device as devices
from comfy_nibble.kernels.gpu import samples

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CUDA = torch.device("cuda", 0)
every_route = pytest.mark.parametrize(("rows", "fast"), [(1, False), (8, False), (77, False), (77, True), (4099, True)])


@pytest.fixture(autouse=True, params=devices.COMPILERS)
def first_use(request, monkeypatch, caplog):
    """Each test starts with nothing compiled, has one compiler, and fails if anything falls back."""
    card = devices.gpu_for(CUDA)
    if request.param not in card.compilers:
        pytest.skip(f"this GPU does not use {request.param}")
    monkeypatch.setitem(
        devices.GPUS, CUDA, devices.Gpu(CUDA, {request.param: card.compilers[request.param]}, card.matmuls)
    )
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


def operands(rows, name="Q4_K", outputs=1024, columns=3072, dtype=torch.bfloat16, device=CUDA):
    weight = samples.moved(samples.weight(FORMATS[name], outputs, columns), device)
    return samples.normal(dtype, rows, columns).to(device), weight, samples.normal(dtype, outputs).to(device)


@every_route
@pytest.mark.parametrize("matmul", ["kitchen", "torch"])
@pytest.mark.parametrize(("name", "outputs", "columns"), [("Q4_K", 12288, 3072), ("Q6_K", 3072, 15360)])
def test_flux_layers_are_right_and_repeatable(monkeypatch, rows, fast, matmul, name, outputs, columns):
    monkeypatch.setattr(devices.GPUS[CUDA], "matmuls", (matmul,))
    x, weight, bias = operands(rows, name, outputs, columns)
    found = routes.linear(x, weight, bias, fast)
    expected = x.double() @ portable.decoded(weight, x.dtype).double().T + bias
    error = (found - expected).norm() / expected.norm()
    assert 0.005 < error < 0.03 if fast and gpu.has_fast(CUDA, x.dtype) else error < 0.005
    assert torch.equal(found, routes.linear(x, weight, bias, fast))


@every_route
def test_a_first_use_inside_a_cuda_graph_replays_what_eager_gives(rows, fast):
    x, weight, bias = operands(rows, "IQ4_XS")
    torch.nn.functional.linear(x, x, x[:, 0].contiguous())  # cuBLAS cannot start up inside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = routes.linear(x, weight, bias, fast)
    x.neg_()
    graph.replay()
    assert torch.equal(out, routes.linear(x, weight, bias, fast))


def test_the_portable_fallback_can_start_inside_a_cuda_graph(monkeypatch):
    monkeypatch.setitem(devices.GPUS, CUDA, devices.Gpu(CUDA, {}, ()))
    monkeypatch.setattr(portable, "_constants", {})
    weight, graph = operands(1, "IQ4_XS")[1], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = routes.decode(weight, torch.float32)
    graph.replay()
    assert torch.equal(out, portable.decoded(weight))


@every_route
def test_later_calls_neither_wait_nor_keep_memory(rows, fast):
    x, weight, bias = operands(rows)
    routes.linear(x, weight, bias, fast)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        size = routes.linear(x, weight, bias, fast).nbytes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() == before
    rounding = 4 << 20  # the allocator hands out whole blocks
    assert (
        torch.cuda.max_memory_allocated() - before
        <= size + gpu.scratch_bytes(rows, weight.shape, x.dtype, fast) + rounding
    )


@every_route
def test_new_threads_on_their_own_streams_and_devices_agree(rows, fast):
    def on_a_new_stream(index):
        device = torch.device("cuda", index % torch.cuda.device_count())
        with torch.cuda.stream(torch.cuda.Stream(device)):
            x, weight, bias = operands(rows, device=device)
            return [routes.linear(x, weight, bias, fast) for _ in range(20)][-1].cpu()

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(on_a_new_stream, range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0.02, atol=0.02 * first.abs().max().item())


def test_a_weight_of_over_two_billion_numbers_is_addressed_to_its_end():
    if torch.cuda.mem_get_info()[0] < 7 << 30:
        pytest.skip("needs 7 GB of free memory")
    x, part, _ = operands(1, outputs=1000, columns=16384)
    weight = Packed(part.format, part.blocks.repeat(132, 1))
    assert torch.equal(routes.decode(weight, x.dtype)[-1000:], portable.decoded(part, x.dtype))
    assert torch.equal(routes.linear(x, weight)[:, -1000:], routes.linear(x, part))
