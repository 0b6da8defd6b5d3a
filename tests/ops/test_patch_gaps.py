"""Rare forms of patches, against ComfyUI's own loader on the decoded weights."""

import comfy.hooks
import comfy.model_management
import pytest

from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import host_models
from comfy_nibble.tests.support.host_models import (
    ALPHA,
    MLP,
    QKV,
    assert_differ,
    assert_same,
    named,
    noise,
    patched,
    sample,
)
from comfy_nibble.tests.support.tiny_models import load_dense

as_in_a_node = host_models.as_in_a_node
flux = host_models.flux

# Alpha counts only if a matrix is a product, and is divided by that product's rank.
LOKRS = {
    "outer": {"lokr_w1_a": noise(8, 3, scale=2), "lokr_w1_b": noise(3, 4, scale=2), "lokr_w2": noise(64, 32)},
    "inner": {"lokr_w1": noise(8, 4, scale=2), "lokr_w2_a": noise(64, 3, scale=1), "lokr_w2_b": noise(3, 32)},
    "neither": {"lokr_w1": noise(8, 4, scale=2), "lokr_w2": noise(64, 32)},
}


def output(model, layer):
    comfy.model_management.load_models_gpu([model])
    return model.get_model_object(layer)(noise(3, 128))


def assert_patches_as_comfyui_does(flux, patch, layer):
    dense = load_dense(flux.values)
    expected = output(patch(dense), layer)
    assert_differ(expected, output(dense, layer))
    assert_same(output(patch(load_model(flux.path, "exact")), layer), expected)


@pytest.mark.parametrize("factored", LOKRS)
def test_a_lokrs_alpha_follows_the_matrix_that_is_factored(flux, factored):
    file = named(MLP, alpha=ALPHA, **LOKRS[factored])
    assert_patches_as_comfyui_does(flux, lambda model: patched(model, file), MLP)


def test_a_misfit_on_a_slice_scales_only_that_slice(flux):
    def weakened(model):
        model = model.clone()
        keys = 0, 128, 128  # the dimension, the start and the length
        assert model.add_patches({(f"{QKV}.weight", keys): ("diff", (noise(64, 64),))}, strength_model=0.5)
        return model

    assert_patches_as_comfyui_does(flux, weakened, QKV)


def weakened_halfway(file):
    hooks = comfy.hooks.create_hook_lora(file, 1.0, 0)
    keyframes = comfy.hooks.HookKeyframeGroup()
    keyframes.add(comfy.hooks.HookKeyframe(strength=1.0, start_percent=0.0))
    keyframes.add(comfy.hooks.HookKeyframe(strength=0.25, start_percent=0.3))
    hooks.set_keyframes_on_hooks(keyframes)
    return hooks


@pytest.mark.parametrize("part", [{"diff": noise(512, 128)}, {"diff_b": noise(512, scale=1)}], ids=["weight", "bias"])
def test_a_hook_that_is_merged_follows_its_schedule(flux, part):
    file = named(MLP, **part)
    dense = load_dense(flux.values)
    expected = sample(dense, steps=2, hooks=weakened_halfway(file))
    assert_differ(expected, sample(dense, steps=2, hooks=comfy.hooks.create_hook_lora(file, 1.0, 0)))
    assert_same(sample(load_model(flux.path, "exact"), steps=2, hooks=weakened_halfway(file)), expected)
