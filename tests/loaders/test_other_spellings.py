"""What other programs add to a file or a loaded model is used or refused, and never passed over."""

import json
import os
import types

import pytest
import torch
from safetensors.torch import save_file

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import host_models, tiny_models
from comfy_nibble.tests.support.host_models import assert_differ, assert_same, flux_weights, noise, sample

as_in_a_node = host_models.as_in_a_node
flux = host_models.flux
LAYER = "double_blocks.0.img_mlp.2"


@pytest.mark.parametrize(
    "ending", [".weight_quantizer._scale", ".weight_quantizer.scale", ".weight_amax", ".q_scale", "_scale"]
)
def test_fp8_codes_whose_only_scale_has_an_unknown_name_are_refused(tmp_path, ending):
    tensors = flux_weights(0) | {LAYER + ending: torch.tensor(0.01)}
    tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(NibbleError, match=f"{LAYER}{ending}', which cannot be applied"):
        load_model(tmp_path / "a.safetensors")


@pytest.mark.parametrize("opened", ["a-00001-of-00002.safetensors", "a.safetensors.index.json", "."])
def test_a_second_copy_is_refused_after_any_shard_was_replaced(tmp_path, opened):
    names = [f"a-{number:05}-of-00002.safetensors" for number in range(3)]
    shards = {name: dict(list(flux_weights(0).items())[number::3]) for number, name in enumerate(names)}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    places = {key: name for name, tensors in shards.items() for key in tensors}
    (tmp_path / "a.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    model = load_model(tmp_path / opened)
    save_file({key: 2 * tensor for key, tensor in shards[names[0]].items()}, tmp_path / "other")
    os.replace(tmp_path / "other", tmp_path / names[0])
    with pytest.raises(NibbleError, match="replaced"):
        model.clone(force_deepcopy=True)


def test_a_copy_keeps_the_data_that_another_packs_method_reads(flux):
    def forward(self, *args):
        return type(self).forward(self, *args) + self.identities["face"]["shifts"][0]

    model = load_model(flux.path, "exact")
    unpatched = sample(model)
    last = model.model.diffusion_model.final_layer
    last.identities = {"face": {"shifts": [noise(64)], "weight": 1.0}}
    last.forward = types.MethodType(forward, last)
    found = sample(rebuilding.rebuilt(model, {}, "exact"))
    assert_same(found, sample(model))
    assert_differ(found, unpatched)


def test_a_replaced_layer_keeps_its_hooks_and_refuses_to_lose_its_forward(flux):
    model = tiny_models.load_dense(flux.values)
    unhooked = sample(model)
    layer = model.model.diffusion_model.final_layer.linear
    layer.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, output: output / 2)
    found = sample(rebuilding.rebuilt(model, {}, "exact"))
    assert_same(found, sample(model))
    assert_differ(found, unhooked)
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)
    with pytest.raises(NibbleError, match="replaced a layer's forward"):
        rebuilding.rebuilt(model, {}, "exact")
