import copy
import io
from unittest import mock

import comfy.memory_management
import comfy.model_management
import gguf
import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops import ggml
from comfy_nibble.tests.support.references import noise

N, K = 96, 256
MODES = {"grad": torch.enable_grad, "inference": torch.inference_mode}


def pair(shape=(N, K), qtype="Q4_0"):
    """A quantized tensor, and gguf-py's decoding of it."""
    kind = gguf.GGMLQuantizationType[qtype]
    data = gguf.quantize(noise(*shape).reshape(-1, 32).numpy(), kind)
    dense = torch.from_numpy(gguf.dequantize(data, kind)).view(shape)
    return ggml.from_blocks(torch.from_numpy(data), qtype, shape, torch.float32), dense


@pytest.fixture(params=MODES, autouse=True)
def mode(request):
    with MODES[request.param]():
        yield


def plain(value):
    return value.dequantize() if isinstance(value, QuantizedTensor) else value


PRODUCTS = {
    "linear": lambda w: F.linear(noise(5, K), w),
    "linear with bias, batched": lambda w: F.linear(noise(2, 5, K), w, noise(N)),
    "linear of a vector": lambda w: F.linear(noise(K), w, noise(N)),
    "linear of strided rows": lambda w: F.linear(noise(5, 2, K).transpose(0, 1), w, noise(N)),
    "linear of strided rows, no bias": lambda w: F.linear(noise(5, 2, K).transpose(0, 1), w),
    "linear, transposed": lambda w: F.linear(noise(5, N), w.t(), noise(K)),
    "mm": lambda w: torch.mm(noise(5, K), w.t()),
    "mm, not transposed": lambda w: torch.mm(noise(5, N), w),
    "mm, transposed twice": lambda w: torch.mm(noise(5, N), w.t().t()),
    "mm, weight first": lambda w: torch.mm(w, noise(K, 5)),
    "mm, transposed weight first": lambda w: torch.mm(w.t(), noise(N, 5)),
    "matmul": lambda w: noise(2, 5, K) @ w.T,
    "matmul of a slice": lambda w: noise(5, K) @ w[32:64].transpose(0, 1),
    "addmm": lambda w: torch.addmm(noise(N), noise(5, K), w.t()),
    "addmm with factors": lambda w: torch.addmm(noise(5, N), noise(5, K), w.t(), alpha=-2, beta=0.5),
    "addmm, not transposed": lambda w: torch.addmm(noise(K), noise(5, N), w, alpha=3),
    "addmm ignores NaN at beta 0": lambda w: torch.addmm(torch.full((N,), torch.nan), noise(5, K), w.t(), beta=0),
    "embedding": lambda w: F.embedding(torch.tensor([[3, 95], [0, 3]]), w),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_match_without_decoding_the_tensor(name):
    weight, dense = pair()
    with mock.patch.object(ggml.Layout, "dequantize", side_effect=AssertionError):
        found = PRODUCTS[name](weight)
    torch.testing.assert_close(found, PRODUCTS[name](dense), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layout", [ggml.LAYOUT, "TensorCoreFP8Layout", "TensorWiseINT8Layout"])
@pytest.mark.parametrize("product", [F.linear, lambda x, w: torch.mm(x, w.t())], ids=["linear", "mm"])
def test_quantized_activations_are_multiplied_by_the_blocks(layout, product):
    weight, dense = pair()
    x = pair((5, K), "Q8_0")[0] if layout == ggml.LAYOUT else QuantizedTensor.from_float(noise(5, K), layout)
    with mock.patch.object(ggml.Layout, "dequantize", wraps=ggml.Layout.dequantize) as decodes:
        found = product(x, weight)
    assert all(call.args[1].qtype == "Q8_0" for call in decodes.call_args_list)
    torch.testing.assert_close(found, x.dequantize() @ dense.T, rtol=1e-5, atol=1e-4)


def reloaded(weight):
    buffer = io.BytesIO()
    torch.save(weight, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def in_a_module(weight):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module.state_dict()["weight"]


KEEPERS = {
    "cast": lambda w: w.to(torch.bfloat16),
    "move and cast": lambda w: w.to("cpu", torch.float16),
    "copy": lambda w: w.to(device="cpu", copy=True),
    "clone": lambda w: w.clone(),
    "detach": lambda w: w.detach(),
    "contiguous": lambda w: w.contiguous(),
    "reshape": lambda w: w.reshape(N, 2, -1),
    "deepcopy": copy.deepcopy,
    "pickle": reloaded,
    "state_dict": in_a_module,
    "copy_": lambda w: torch.empty_like(w).copy_(w),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_the_blocks_are_kept(name):
    weight, dense = pair()
    found = KEEPERS[name](weight)
    assert torch.equal(ggml.blocks(found), ggml.blocks(weight))
    assert found.nbytes == N * K // 32 * 18
    assert torch.equal(found.dequantize(), KEEPERS[name](dense))
    if name in ("copy", "clone", "deepcopy"):
        assert found.data_ptr() != weight.data_ptr()


def test_comfyui_can_pin_and_stream_it():
    weight, dense = pair()
    assert type(weight).__name__ in comfy.model_management.PINNING_ALLOWED_TYPES
    with mock.patch.object(torch.Tensor, "pin_memory", lambda self: self.clone()):  # needs a GPU
        assert torch.equal(ggml.blocks(torch.ops.aten._pin_memory(weight)), ggml.blocks(weight))
    buffer = torch.empty(comfy.memory_management.vram_aligned_size(weight), dtype=torch.uint8)
    (streamed,) = comfy.memory_management.interpret_gathered_like([weight], buffer)
    streamed.copy_(weight)
    with mock.patch.object(ggml.Layout, "dequantize", side_effect=AssertionError):
        torch.testing.assert_close(F.linear(noise(5, K), streamed), noise(5, K) @ dense.T, rtol=1e-5, atol=1e-4)


OTHERS = {
    "add": lambda w: w + 1,
    "sum": lambda w: w.sum(0),
    "row": lambda w: w[3],
    "columns": lambda w: w[:, 5:9],
    "every other row": lambda w: w[::2],
    "no rows": lambda w: w[4:4],
    "gather": lambda w: w[torch.tensor([2, 0])],
    "chunk": lambda w: w.chunk(3)[1],
    "expand": lambda w: w.expand(2, *w.shape) * 2,
    "cat": lambda w: torch.cat([w, w]),
    "flat transpose": lambda w: w.t().reshape(-1),
    "slice of a transpose": lambda w: w.t()[1:3],
    "integers": lambda w: w.to(torch.int32),
    "added to a plain tensor": lambda w: torch.ones(w.shape).add_(w),
    "copied to a plain tensor": lambda w: torch.empty(w.shape, dtype=torch.float16).copy_(w),
    "linear": lambda w: F.linear(torch.eye(w.shape[1]), w),
    "embedding": lambda w: F.embedding(torch.tensor([1, 2]), w),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("shape", [(N, K), (12, 24)], ids=["whole rows", "blocks across rows"])
def test_other_operations_give_the_decoded_result(name, shape):
    weight, dense = pair(shape)
    assert torch.equal(plain(OTHERS[name](weight)), OTHERS[name](dense))


WRITES = {
    "add_": lambda w: w.add_(1),
    "*=": lambda w: w.__imul__(2),
    "zero_": lambda w: w.zero_(),
    "init": torch.nn.init.normal_,
    "data": lambda w: w.data.fill_(1),
    "out": lambda w: torch.add(noise(N, K), 1, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "set a row": lambda w: w.__setitem__(0, 1.0),
    "set columns": lambda w: w.__setitem__((slice(None), slice(4)), noise(N, 4)),
    "set columns from its like": lambda w: w[:, :4].copy_(w[:, 4:8]),
    "through a view": lambda w: w.view(-1).mul_(2),
    "through an expansion": lambda w: w.expand(1, N, K).zero_(),
    "through a chunk": lambda w: w.chunk(2, dim=1)[0].zero_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_raises(name):
    weight, dense = pair()
    with pytest.raises(RuntimeError, match="cannot write to a quantized tensor"):
        WRITES[name](weight)
    assert torch.equal(weight.dequantize(), dense)


def test_a_copy_into_rows_reaches_the_tensor():
    weight, dense = pair()
    weight[:8] = weight[8:16]
    assert torch.equal(weight.dequantize()[:8], dense[8:16])


def test_a_tensor_from_outside_inference_mode_works_inside():
    with torch.inference_mode(False):
        weight, dense = pair()
    with torch.inference_mode():
        assert torch.equal(weight.t().dequantize(), dense.T)
        assert torch.equal(weight.detach().half()[:2] + 0, dense[:2].half())


def test_gradients_reach_the_input():
    with torch.inference_mode(False), torch.enable_grad():
        gradients = []
        for weight in pair():
            x = noise(2, 5, K).requires_grad_()
            F.linear(x, weight, noise(N)).square().sum().backward()
            gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


def test_from_blocks_shares_memory_and_checks_its_input():
    data = torch.zeros(2 * 144, dtype=torch.uint8)
    assert ggml.blocks(ggml.from_blocks(data, "q4_k", (2, 256), torch.float16)).data_ptr() == data.data_ptr()
    for blocks, qtype, shape in ((data, "Q4_K", (3, 256)), (data, "Q9", (2, 256)), (data.float(), "Q4_K", (2, 256))):
        with pytest.raises(NibbleError):
            ggml.from_blocks(blocks, qtype, shape, torch.float32)


@pytest.mark.parametrize("shape", [(8, 256), (16, 32, 3, 3), (512,)])
def test_quantize_round_trips(shape):
    source = noise(*shape).bfloat16()
    weight = ggml.quantize(source, "Q6_K")
    assert weight.shape == shape
    assert weight.dtype == torch.bfloat16
    assert 0 < (weight.dequantize().float() - source).norm() / source.float().norm() < 0.02
    assert torch.equal(ggml.blocks(weight.requantize_from_float(source, scale="recalculate")), ggml.blocks(weight))
