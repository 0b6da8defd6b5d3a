"""`copy_` between every kind of tensor: the destination holds the source's values, or it raised and is untouched."""

import comfy.quant_ops
import comfy.utils
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import copying, ggml, parts, sealing
from comfy_nibble.tests.support import host_models, references
from comfy_nibble.tests.support.host_models import QKV, flux  # noqa: F401
from comfy_nibble.tests.support.references import noise
from comfy_nibble.tests.support.tiny_models import relative_error

SHAPE = (4, 256)
# Q4_0 and Q4_K have the same size in bytes, and so have the two FP8 types.
ERRORS = {"Q4_0": 0.1, "Q4_K": 0.1, "Q8_0": 0.01, "float8_e4m3fn": 0.04, "float8_e5m2": 0.08, "int8_tensorwise": 0.02}


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode], ids=["grad", "inference"], autouse=True)
def mode(request):
    with request.param():
        yield


def quantized(kind, values):
    if kind not in comfy.quant_ops.QUANT_ALGOS:
        return ggml.quantize(values, kind)
    layout = comfy.quant_ops.QUANT_ALGOS[kind]["comfy_tensor_layout"]
    return sealing.guarded(QuantizedTensor.from_float(values, layout, scale="recalculate"))


def stored(tensor):
    return parts.format_of(tensor), [p.flatten().view(torch.uint8).tolist() for p in parts.planes(tensor).values()]


@pytest.mark.parametrize("kind", ERRORS)
def test_a_plain_destination_stays_plain(kind):
    source = quantized(kind, noise(*SHAPE))
    to = torch.zeros(2, *SHAPE, dtype=torch.float16)
    assert to.copy_(source) is to
    assert type(to) is torch.Tensor
    assert torch.equal(to[1], source.dequantize().half())


@pytest.mark.parametrize("route", [lambda t: t, lambda t: t.data, lambda t: t.detach()], ids=["self", "data", "detach"])
@pytest.mark.parametrize("kind", ERRORS)
def test_a_quantized_destination_keeps_its_format_and_takes_the_values(kind, route):
    values = noise(*SHAPE) * 50  # stale scales would show
    for source_kind in (None, *ERRORS):
        to, source = quantized(kind, noise(*SHAPE).flip(0)), quantized(source_kind, values) if source_kind else values
        before = parts.format_of(to)
        route(to).copy_(source)
        assert parts.format_of(to) == before
        assert to.dtype == torch.float32
        assert relative_error(to.dequantize(), source.dequantize()) < ERRORS[kind]
        if source_kind in (None, kind):
            assert stored(to) == stored(quantized(kind, values))


@pytest.mark.parametrize("kind", [*ERRORS, "nvfp4", "mxfp8"])
def test_zeros_and_the_destinations_dtype_survive(kind):
    to = quantized(kind, noise(*SHAPE).bfloat16())
    assert not to.copy_(torch.zeros(SHAPE)).dequantize().any()
    assert to.copy_(quantized(kind, noise(*SHAPE))).dequantize().dtype == to.dtype == torch.bfloat16


def test_a_transposed_destination_is_encoded_along_its_stored_rows():
    to = ggml.quantize(noise(*SHAPE).flip(0), "Q8_0")
    to.t().copy_(noise(*SHAPE).t())
    assert stored(to) == stored(ggml.quantize(noise(*SHAPE), "Q8_0"))


def test_the_function_also_serves_kitchens_own_class():
    values = noise(*SHAPE) * 50
    to = QuantizedTensor.from_float(noise(*SHAPE), "TensorCoreFP8E5M2Layout")
    copying.copy_(to, QuantizedTensor.from_float(values, "TensorCoreFP8Layout", scale="recalculate"))
    assert to._qdata.dtype == torch.float8_e5m2
    assert relative_error(to.dequantize(), values) < 0.08


REFUSED = {
    "fewer rows": lambda w: w.copy_(w.clone()[:1]),
    "NaN": lambda w: w.copy_(noise(*SHAPE).log()),
    "add_": lambda w: w.add_(1),
    "mul_": lambda w: w.mul_(2),
    "zero_": lambda w: w.zero_(),
    "a row": lambda w: w.__setitem__(0, noise(256)),
    "columns": lambda w: w.narrow(1, 0, 32).copy_(noise(4, 32)),
    "after a move that moves nothing": lambda w: w.to("cpu", torch.float32).zero_(),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("kind", ["Q4_0", "float8_e4m3fn"])
def test_what_cannot_be_done_raises_and_changes_nothing(kind, name):
    to = quantized(kind, noise(*SHAPE))
    before = stored(to)
    with pytest.raises(RuntimeError, match="cannot write to a quantized tensor"):
        REFUSED[name](to)
    assert stored(to) == before


def test_a_format_without_an_encoder_raises():
    to = ggml.from_blocks(references.random_blocks(ggml.format_named("IQ2_XS"), *SHAPE), "IQ2_XS", SHAPE)
    before = stored(to)
    with pytest.raises(ValueError, match="IQ2_XS"):
        to.copy_(noise(*SHAPE))
    assert stored(to) == before


@pytest.mark.parametrize("moved", [False, True], ids=["mapped", "in memory"])
@pytest.mark.parametrize("kind", ["GGUF", "float8_e4m3fn"])
def test_nothing_writes_to_a_models_weight(flux, tmp_path, kind, moved):  # noqa: F811
    path = flux.path
    if kind != "GGUF":
        host_models.write_native(path := tmp_path / "fp8.safetensors", flux.values, kind)
    model = load_model(path, "exact").model
    layer = model.get_submodule(QKV)
    if moved:
        layer._apply(lambda tensor: tensor.clone())  # as a move to a GPU does
    weight, before = layer.weight, stored(layer.weight)
    patched = weight.dequantize() + 0.01
    own = weight.clone().copy_(patched)
    assert stored(own) != before
    for write in (
        lambda: comfy.utils.copy_to_param(model, f"{QKV}.weight", patched),
        lambda: comfy.utils.copy_to_param(model, f"{QKV}.weight", own),
        lambda: model.state_dict()[f"{QKV}.weight"].copy_(patched),
        lambda: weight[:8].copy_(patched[:8]),
        lambda: weight.view(-1).copy_(patched.view(-1)),
        lambda: weight.t().copy_(patched.t()),
        lambda: weight.requantize_from_float(patched, scale="recalculate"),
    ):
        with pytest.raises(RuntimeError, match="cannot (write to a quantized tensor|be quantized again)"):
            write()
    assert stored(weight) == before
