"""The switches of `safety`, on a model that is already loaded."""

import pytest
import torch

from comfy_nibble import safety
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.host import dynamic_vram
from comfy_nibble.tests.support import fake_gpu, host_models, tiny_models
from comfy_nibble.tests.support.host_models import BESIDE, QKV, assert_same, patched, sample

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux


@pytest.fixture(autouse=True)
def switched_on_again():
    yield
    safety.reset()


def test_without_prefetching_layers_come_one_by_one(flux):
    early = []
    with fake_gpu.MODES["streamed"](flux.size):
        model = load_model(flux.path, "exact")
        layer = model.get_model_object(QKV)
        layer.register_forward_pre_hook(lambda *_: early.append(dynamic_vram.is_prefetched(layer)))
        expected = sample(model)
        safety.switch_off(safety.Feature.PREFETCH, "a test")
        assert torch.equal(sample(model), expected)
        assert early == [True, False]
        assert model.needs().buffers == 0


@pytest.mark.parametrize("mode", ["resident", "lowvram", "streamed"])
def test_without_branches_loras_are_merged(flux, mode):
    files = BESIDE["stacked LoRAs, some on slices"]
    expected = sample(patched(tiny_models.load_dense(flux.values), *files))
    with fake_gpu.MODES[mode](flux.size):
        model = patched(load_model(flux.path, "exact"), *files)
        sample(model)
        scratch = model.needs().scratch
        assert model.get_model_object(QKV).branches
        safety.switch_off(safety.Feature.BRANCHES, "a test")
        assert_same(sample(model), expected)
        assert not model.get_model_object(QKV).branches
        assert model.needs().scratch > scratch
