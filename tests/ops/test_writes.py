"""A write to a layer's weight takes effect or raises, and leaves the rest alone."""

import pytest
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml, weights
from comfy_nibble.ops.arranged import Pad
from comfy_nibble.ops.arranged import of as arranged
from comfy_nibble.ops.modules import layers
from comfy_nibble.tests.support import fake_gpu, host_models
from comfy_nibble.tests.support.host_models import MLP, noise, sample

flux = host_models.flux

VALUES, BIAS, X = noise(128, 256), noise(128), noise(3, 256)


def native(kind, values=VALUES):
    options = {"scale": "recalculate"} if kind.startswith("float8") else {}
    packed = QuantizedTensor.from_float(values, QUANT_ALGOS[kind]["comfy_tensor_layout"], **options)
    return packed.state_dict("weight") | {"comfy_quant": weights.marker_tensor({"format": kind})}


KINDS = {
    "Q8_0": lambda values: {"weight": ggml.quantize(values, "Q8_0")},
    "F16": lambda values: {"weight": values.half()},
    "F32": lambda values: {"weight": values.clone()},
    "arranged": lambda values: {"weight": arranged([ggml.quantize(values[:120], "Q8_0")], Pad(8))},
    "fp8": lambda values: native("float8_e4m3fn", values),
    "int8": lambda values: native("int8_tensorwise", values),
    "nvfp4": lambda values: native("nvfp4", values),
}


def loaded(kind, values=VALUES):
    layer = layers.Linear(256, 128)
    layer._full_precision_mm = True
    layer.load_state_dict(KINDS[kind](values) | {"bias": BIAS})
    return layer


WRITES = {
    "data": lambda w, new: setattr(w, "data", new),
    "data.copy_": lambda w, new: w.data.copy_(new),
    "data.mul_": lambda w, new: w.data.mul_(2),
    "set_": lambda w, new: w.set_(new),
    "all": lambda w, new: w.__setitem__(..., new),
    "row": lambda w, new: w.data.__setitem__(0, 0),
    "columns": lambda w, new: w[:, :32].zero_(),
    "mask": lambda w, new: w.__setitem__(VALUES > 0, 0),
    "transposed": lambda w, new: w.T.fill_(1),
    "flat": lambda w, new: w.flatten().zero_(),
    "chunk": lambda w, new: w.chunk(2)[0].zero_(),
    "data of a slice": lambda w, new: setattr(w[:64], "data", VALUES[:64]),
    "init": lambda w, new: torch.nn.init.zeros_(w),
    "out": lambda w, new: torch.add(new, new, out=w),
    "foreach": lambda w, new: torch._foreach_mul_([w], 2),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_write_to_a_stored_weight_raises(kind, inference):
    with torch.inference_mode(inference):
        layer, silent = loaded(kind), []
        before = layer(X)
        for name, write in WRITES.items():
            for new in (-VALUES, loaded(kind, -VALUES).weight):
                try:
                    write(layer.weight, new)
                    silent.append(name)
                except RuntimeError:
                    pass
        assert not silent
        assert layer(X).equal(before)


@pytest.mark.parametrize("kind", KINDS)
def test_data_takes_a_moved_copy_and_the_advice_of_its_refusal_works(kind):
    layer = loaded(kind)
    before, moved = layer(X), weights.moved(layer.weight, torch.device("cpu"), copy=True)
    layer.weight.data = moved
    assert layer.weight.data_ptr() == moved.data_ptr()
    assert layer(X).equal(before)
    with pytest.raises(RuntimeError, match="layer.weight = torch.nn.Parameter"):
        layer.weight.data = -VALUES
    layer.weight = torch.nn.Parameter(-VALUES, requires_grad=False)
    torch.testing.assert_close(layer(X), BIAS - X @ VALUES.T)


def test_a_tensor_of_ones_own_takes_data_of_its_format():
    tensor, other = ggml.quantize(VALUES, "Q8_0"), ggml.quantize(-VALUES, "Q8_0")
    tensor.data = other
    assert tensor.dequantize().equal(other.dequantize())


@pytest.mark.parametrize("kind", KINDS)
def test_a_partial_state_dict_changes_only_what_it_holds(kind):
    layer = loaded(kind)
    before = layer(X)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]
    layer.load_state_dict(layer.state_dict())
    assert layer(X).equal(before)
    layer.load_state_dict(KINDS[kind](-VALUES), strict=False)
    assert layer(X).equal(loaded(kind, -VALUES)(X))
    layer.load_state_dict(loaded(kind).state_dict())
    layer.load_state_dict({"bias": 2 * BIAS}, strict=False)
    torch.testing.assert_close(layer(X), before + BIAS, rtol=0, atol=0.01)  # INT8 rounds its input


@pytest.mark.parametrize("tensors", [{"weight": VALUES.T}, {"bias": BIAS[:1]}, {"weight_scale": torch.ones(())}])
def test_what_a_layer_cannot_take_is_an_error(tensors):
    with pytest.raises(RuntimeError, match="size mismatch|only together"):
        loaded("fp8").load_state_dict(tensors, strict=False)


@pytest.mark.parametrize("kind", ["Q8_0", "fp8"])
def test_a_bias_that_was_never_loaded_is_zero(kind):
    layer = layers.Linear(256, 128)
    layer.load_state_dict(KINDS[kind](VALUES), strict=False)
    assert layer.bias.equal(torch.zeros(128))


@torch.inference_mode()
def test_a_layer_that_dynamic_vram_has_copied_refuses_a_new_weight(flux):
    with fake_gpu.MODES["dynamic"](flux.size):
        model = load_model(flux.path)
        before = sample(model)
        with pytest.raises(RuntimeError, match="DynamicVRAM would go on using the old weight"):
            model.get_model_object(MLP).load_state_dict({"weight": noise(512, 128)}, strict=False)
        assert sample(model).equal(before)
