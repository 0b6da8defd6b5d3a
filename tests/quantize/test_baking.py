"""Quantize Model and Save Quantized Model keep, bake or refuse each kind of patch, and drop none."""

import logging
from types import MethodType

import comfy.hooks
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import PatcherInjection
from comfy_api.torch_helpers import set_torch_compile_wrapper

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize import convert, from_model, in_memory, plans, presets
from comfy_nibble.tests.support import all_families, host_models
from comfy_nibble.tests.support.host_models import (
    MISFITS,
    MLP,
    PLAIN,
    assert_differ,
    assert_same,
    lora,
    noise,
    patched,
    sample,
)
from comfy_nibble.tests.support.quantizing import saved
from comfy_nibble.tests.support.tiny_models import load_dense, relative_error

as_in_a_node = host_models.as_in_a_node
LOADERS = {"ours": load_model, "comfyui": lambda path: comfy.sd.load_diffusion_model(str(path))}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("baking") / "flux.safetensors", host_models.flux_weights())


@pytest.fixture(params=LOADERS)
def model(request, path):
    return LOADERS[request.param](path)


def quantized(model):
    return in_memory.quantized(model, presets.preset_named("Q4_0"), compute="exact")[0]


def resaved(model, folder, preset="F16"):
    convert.write(plans.make(from_model.for_saving(model), presets.preset_named(preset)), folder / "saved.gguf")
    return load_model(folder / "saved.gguf", "exact")


def bypassed(model, file=PLAIN):
    return comfy.sd.load_bypass_lora_for_models(model, None, file, 0.8, 0)[0]


def with_object(model, key, value):
    model = model.clone()
    model.add_object_patch(key, value)
    return model


def doubled(model):
    def forward(layer, x):
        return 2 * type(layer).forward(layer, x)

    return with_object(model, f"{MLP}.forward", MethodType(forward, model.get_model_object(MLP)))


def wrapped(model):
    model = model.clone()
    model.add_weight_wrapper(f"{MLP}.weight", lambda weight: weight * 0.5)
    return model


def with_bias(model):
    return with_object(model, f"{MLP}.bias", torch.nn.Parameter(noise(512, scale=1), requires_grad=False))


@pytest.mark.parametrize("patch", [bypassed, doubled, wrapped, with_bias])
def test_a_patch_before_quantize_model_acts_as_it_does_after(model, patch):
    before = patch(model)
    unquantized = sample(before)
    found, plain = sample(quantized(before)), quantized(model)
    assert_same(found, sample(patch(plain)))
    assert_differ(found, sample(plain))
    assert_same(sample(before), unquantized)


def test_a_compiled_model_runs_the_quantized_layers(path):
    compiled = load_model(path).clone()
    set_torch_compile_wrapper(compiled, "eager", keys=[MLP])
    assert_same(sample(quantized(compiled)), sample(quantized(load_model(path))))


def test_a_patch_that_cannot_follow_the_layers_is_refused(path):
    model = load_model(path)
    layer, injected, handles = model.get_model_object(MLP), model.clone(), []
    inject = PatcherInjection(
        lambda _: handles.append(layer.register_forward_hook(print)), lambda _: handles.pop().remove()
    )
    injected.set_injections("theirs", [inject])
    for tied in (injected, with_object(model, f"{MLP}.forward", lambda x: type(layer).forward(layer, x))):
        with pytest.raises(NibbleError, match="would be lost"):
            quantized(tied)


@pytest.mark.parametrize("patch", [bypassed, with_bias])
def test_saving_bakes_it(model, patch, tmp_path):
    expected = sample(with_patch := patch(model))
    effect = relative_error(sample(model), expected)
    assert relative_error(sample(resaved(with_patch, tmp_path)), expected) < 0.1 * effect


def test_saving_refuses_or_names_what_a_file_cannot_hold(model):
    hooked = comfy.hooks.load_hook_lora_for_models(model, None, PLAIN, 1, 0)[0]
    dora = bypassed(model, lora(MLP, 512, 128, dora_scale=noise(512, 1)))
    for unsavable in (hooked, dora, wrapped(model), with_object(model, MLP, torch.nn.Linear(128, 512))):
        with pytest.raises(NibbleError, match="a file cannot hold"):
            from_model.for_saving(unsavable)
    assert "img_mlp.0.forward" in from_model.for_saving(doubled(model)).notes[0]


def test_saving_refuses_a_lora_that_matches_no_layer(model):
    foreign = lora("diffusion_model.blocks.0.ffn.0", 512, 128)
    unmatched = patched(comfy.sd.load_lora_for_models(model, None, foreign, 1, 0)[0], PLAIN)
    for each in (unmatched, quantized(unmatched)):
        with pytest.raises(NibbleError, match="matches no layer"):
            from_model.for_saving(each)
    matched = patched(model, PLAIN).clone()
    matched.set_model_compute_dtype(torch.float32)
    assert from_model.for_saving(matched).baked


@pytest.mark.parametrize("kind", [*MISFITS, "merge"])
def test_a_misfit_is_refused_whatever_is_logged(path, kind):
    model = load_model(path)
    if kind == "merge":
        model.add_patches({f"{MLP}.weight": [(noise(64, 64), lambda weight, **_: weight)]}, 0.5, 0.5)
    else:
        model = patched(model, MISFITS[kind])
    logging.disable(logging.CRITICAL)
    try:
        with pytest.raises(NibbleError, match="does not fit 'diffusion_model.double_blocks.0.img_mlp.0"):
            from_model.for_saving(model)
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("name", ["LongCatImage", "PixelDiTT2I"])
def test_a_saved_model_has_the_names_that_comfyui_loads(name, tmp_path, monkeypatch):
    all_families.shrink_detection(monkeypatch, name)
    model = load_model(saved(tmp_path / "model.safetensors", all_families.state_dict(name, torch.float32)))
    shapes = {key: weight.shape for key, weight in model.model_state_dict("diffusion_model.").items()}
    model.add_patches({key: ("diff", (noise(*shape),)) for key, shape in shapes.items() if "mod" in key})
    found = resaved(model, tmp_path).model_state_dict("diffusion_model.")
    for key in shapes:
        assert_same(found[key], model.patch_weight_to_device(key, return_weight=True), 2e-3)


def test_a_saved_model_keeps_a_tensor_that_only_detection_reads(tmp_path, monkeypatch):
    all_families.shrink_detection(monkeypatch, "QwenImage")
    tensors = {k: v for k, v in all_families.state_dict("QwenImage").items() if "addition_t" not in k}
    model = load_model(saved(tmp_path / "model.safetensors", tensors | {"__index_timestep_zero__": torch.empty(0)}))
    vars(model.model.diffusion_model)["_buffers"].pop("__index_timestep_zero__", None)
    assert resaved(model, tmp_path).model.diffusion_model.default_ref_method == "index_timestep_zero"


def test_a_model_without_a_file_gets_only_names_that_comfyui_turns_back(monkeypatch):
    all_families.shrink_detection(monkeypatch, "LongCatImage")
    tensors = all_families.state_dict("LongCatImage")
    assert {weight.name for weight in from_model.for_saving(load_dense(dict(tensors))).weights} == tensors.keys()
