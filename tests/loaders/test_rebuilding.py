"""A live model is copied with other weights: of any layer, whoever loaded it, and whatever using it left behind."""

import threading
import types

import comfy.ops
import comfy.sd
import pytest
import safetensors.torch
import torch

from comfy_nibble.loaders import origin
from comfy_nibble.loaders.building import module_copy, rebuilding, replacement_layers
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml, weights
from comfy_nibble.ops.modules import layers
from comfy_nibble.tests.support import all_families, fake_gpu, gguf_files, host_models, tiny_models
from comfy_nibble.tests.support.host_models import assert_differ, assert_same, noise, sample

as_in_a_node = host_models.as_in_a_node
flux = host_models.flux


def in_blocks(values):
    blocks, decoded = gguf_files.encode(values.reshape(-1, 32), "Q8_0")
    return ggml.from_blocks(blocks, "Q8_0", values.shape), decoded.view(values.shape)


@pytest.mark.parametrize("mode", ["cpu", "dynamic"])
@pytest.mark.parametrize("loader", ["comfyui", "ours"])
def test_what_is_left_on_a_used_model_is_not_copied(flux, mode, loader):
    left = {
        "_from_a_later_release": threading.Lock(),  # which cannot be copied
        "under_a_public_name": (threading.Lock(), 4096),
        "_view_of_the_device": torch.ones(1),
        "_was_faulted_in": True,
        "_v_block": (threading.Lock(), 0, 4096),
    }
    with fake_gpu.MODES[mode](flux.size):
        model = load_model(flux.path, "exact") if loader == "ours" else tiny_models.load_dense(flux.values)
        expected = sample(model)
        for module in model.model.modules():
            vars(module).update(left)
        rebuilt = rebuilding.rebuilt(model, {}, "exact")
        names = {name for module in rebuilt.model.modules() for name in vars(module)}
        assert not names & {*left, "_v"}
        assert_same(sample(rebuilt), expected)


def test_a_method_that_another_pack_replaced_in_place_is_copied(flux):
    model = load_model(flux.path, "exact")
    unpatched = sample(model)
    last = model.model.diffusion_model.final_layer
    last.gain = 2.0
    last._own_forward = last.forward
    last.forward = types.MethodType(lambda self, *args: self.gain * self._own_forward(*args), last)
    rebuilt = rebuilding.rebuilt(model, {}, "exact")
    assert rebuilt.model.diffusion_model.final_layer._own_forward.__self__ is not last
    assert_same(sample(rebuilt), sample(model))
    assert_differ(sample(rebuilt), unpatched)


def test_what_a_propertys_setter_keeps_is_copied():
    class Model(torch.nn.Module):
        """As Qwen-Image 2.1 has `current_patcher`, which a patcher sets only if it can read it."""

        def __init__(self):
            super().__init__()
            self.current_patcher = None

        @property
        def current_patcher(self):
            return self._current_patcher

        @current_patcher.setter
        def current_patcher(self, patcher):
            self._current_patcher = patcher

    assert module_copy.copied(Model(), {}).current_patcher is None


# Stable Cascade takes 20 seconds to build.
@pytest.mark.parametrize("family", [name for name in all_families.FAMILIES if "Cascade" not in name])
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:__array_wrap__")  # ComfyUI's, in the x4 upscaler
def test_a_copy_has_all_that_a_new_model_has(family, monkeypatch):
    monkeypatch.setattr(all_families.NumberConditioner, "load_state_dict", lambda *_, **__: None)
    config = all_families.config_of(family, small=True)
    config.set_inference_dtype(torch.float32, None)
    device = torch.device("cpu" if family == "ACEStep15" else "meta")
    model = config.get_model(dict(all_families.CAMERA_PROJECTION), "", device=device)
    tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    copied = module_copy.copied(model, tensors | {id(config): config})
    for (name, module), twin in zip(model.named_modules(), copied.modules(), strict=True):
        assert twin is not module
        assert vars(twin).keys() == vars(module).keys(), name


CONVOLUTIONS = {
    "Conv1d": ((32, 64, 1), {}, (1, 32, 9)),
    "Conv2d": ((32, 64, 3), {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}, (1, 32, 9, 9)),
    "Conv3d": ((8, 32, (1, 2, 2)), {"dilation": 2, "bias": False}, (1, 8, 2, 9, 9)),
    "ConvTranspose1d": ((32, 16, 4), {"stride": 2, "output_padding": 1}, (1, 32, 9)),
    "ConvTranspose2d": ((32, 16, 2), {"stride": 2}, (1, 32, 5, 5)),
}


def assert_replaced(layer, run):
    blocks, values = in_blocks(noise(*layer.weight.shape))
    layer.weight = torch.nn.Parameter(values)
    if getattr(layer, "bias", None) is not None:
        layer.bias = torch.nn.Parameter(noise(*layer.bias.shape))
    assert replacement_layers.can_replace(layer)
    new = replacement_layers.replacement(layer, blocks)
    assert weights.is_in_blocks(new.weight)
    assert_same(run(new), run(layer))


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_convolution_of_comfyuis_is_replaced_with_its_settings(kind):
    sizes, options, shape = CONVOLUTIONS[kind]
    x = noise(*shape)
    assert_replaced(getattr(comfy.ops.manual_cast, kind)(*sizes, **options), lambda layer: layer(x))


def test_an_embedding_of_comfyuis_is_replaced_unless_it_is_too_small_to_stay_packed():
    assert_replaced(comfy.ops.manual_cast.Embedding(5000, 32), lambda layer: layer(torch.tensor([[0, 4999, 7]])))
    assert not replacement_layers.can_replace(comfy.ops.manual_cast.Embedding(77, 32))


def test_an_expert_bank_of_comfyuis_is_replaced():
    bank = comfy.ops.mixed_precision_ops({}, torch.float32).MoEExperts(3, 64, 32)
    bank.weight = torch.nn.Parameter(torch.empty(3, 32, 64))
    x = noise(5, 64)
    assert_replaced(bank, lambda layer: layer.expert_linear(x, 2))


@pytest.mark.parametrize("kind", ["small table", "large table", "bank"])
def test_a_native_table_or_bank_is_copied_with_its_scale(flux, kind):
    model = load_model(flux.path, "exact")
    is_bank = kind == "bank"
    layer = layers.MoEExperts(3, 64, 32) if is_bank else layers.Embedding(77 if kind == "small table" else 5000, 32)
    codes = noise(*layer.weight.shape).to(torch.float8_e4m3fn)
    marker = weights.marker_tensor({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})
    scale = torch.full((3,) if is_bank else (), 0.5)
    layer.load_state_dict({"weight": codes, "weight_scale": scale, "comfy_quant": marker}, strict=False)
    model.model.diffusion_model.extra = layer

    copied = rebuilding.rebuilt(model, {}, "exact").model.diffusion_model.extra

    assert copied.state_dict()["weight_scale"].equal(scale)
    if is_bank:
        assert_same(copied.expert_linear(torch.eye(64), 2), 0.5 * codes[2].float().T)
    else:
        assert_same(copied(torch.arange(77)), 0.5 * codes[:77].float())


def test_a_models_own_kind_of_convolution_is_left_alone():
    class Conv1d(comfy.ops.manual_cast.Conv1d):
        def forward(self, x):
            return super().forward(x).flip(-1)

    assert not replacement_layers.can_replace(Conv1d(32, 32, 1))


@pytest.mark.slow
@pytest.mark.parametrize("load", [comfy.sd.load_diffusion_model, load_model], ids=["comfyui", "ours"])
def test_ace_steps_convolutions_and_table_get_other_weights(load, tmp_path, monkeypatch):
    all_families.shrink_detection(monkeypatch, "ACEStep")
    tensors = all_families.state_dict("ACEStep", torch.float32)
    safetensors.torch.save_file(tensors, tmp_path / "ace.safetensors")
    model = load(str(tmp_path / "ace.safetensors"))
    new_weights = {}
    for name in ("transformer_blocks.0.ff.point_conv.conv.weight", "lyric_embs.weight"):
        new_weights[f"diffusion_model.{name}"], tensors[name] = in_blocks(noise(*tensors[name].shape))
    assert new_weights.keys() <= rebuilding.replaceable(model.model)

    rebuilt = rebuilding.rebuilt(model, new_weights, "exact")

    expected = all_families.sample(tiny_models.load_dense(tensors), "ACEStep")
    assert_differ(all_families.sample(model, "ACEStep"), expected)
    recorded = origin.of(rebuilt)
    on_another_rank = rebuilding.rebuilt(recorded.first.reload(), recorded.weights(), "exact")
    for copy in (rebuilt, recorded.reload(), on_another_rank):
        assert_same(all_families.sample(copy, "ACEStep"), expected)
        for key in new_weights:
            assert weights.is_in_blocks(copy.model.get_parameter(key))
