"""Where a layer's weight is in each memory mode, and what our patcher takes over from ComfyUI's."""

import ast
import inspect

import comfy.model_management as host
import comfy.model_patcher
import comfy.patcher_extension
import pytest
import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import weights
from comfy_nibble.ops.host import contract
from comfy_nibble.ops.host import patcher_state as door
from comfy_nibble.ops.modules import model_state
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.ops.modules.placement import Placement
from comfy_nibble.ops.patcher.model_patcher import PackedPatcher
from comfy_nibble.tests.support import fake_gpu, host_models
from comfy_nibble.tests.support.host_models import MLP, PLAIN, assert_same, noise, patched, sample

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux


def placements(model):
    return {layer.placement.name for layer in packed_layers(model.model).values()}


@pytest.mark.parametrize(
    ("mode", "loaded", "unloaded"),
    [
        ("resident", {"RESIDENT"}, {"UNLOADED"}),
        ("lowvram", {"RESIDENT", "PINNED"}, {"UNLOADED"}),
        ("novram", {"PINNED"}, {"UNLOADED"}),
        ("dynamic", {"RESIDENT", "PAGED"}, {"UNLOADED", "PAGED"}),  # a small layer is never paged
    ],
)
def test_each_memory_mode_gives_its_placements(flux, mode, loaded, unloaded):
    with fake_gpu.MODES[mode](flux.size):
        model = load_model(flux.path)
        assert placements(model) == {"UNLOADED"}
        host.load_models_gpu([model])
        assert placements(model) == loaded
        host.unload_all_models()
        assert placements(model) == unloaded


def test_a_weight_that_cannot_be_pinned_stays_in_its_file(flux, monkeypatch):
    monkeypatch.setattr(host, "pin_memory", lambda _: False)
    with fake_gpu.MODES["novram"](0):
        model = load_model(flux.path)
        host.load_models_gpu([model])
        assert placements(model) == {"OFFLOADED"}
        assert all(weights.file_of(layer.weight) for layer in packed_layers(model.model).values())


def test_a_model_that_is_dropped_while_loaded_is_unpinned(flux):
    with fake_gpu.MODES["novram"](0):
        before = host.TOTAL_PINNED_MEMORY
        model = load_model(flux.path)
        host.load_models_gpu([model])
        assert host.TOTAL_PINNED_MEMORY - before > flux.size * 0.9
        del model
        assert host.TOTAL_PINNED_MEMORY == before


@pytest.mark.parametrize("mode", ["resident", "lowvram"])
def test_a_load_that_fails_sends_the_weights_home(flux, mode):
    def fail(*_):
        raise torch.OutOfMemoryError

    with fake_gpu.MODES[mode](flux.size):
        before = host.TOTAL_PINNED_MEMORY
        model = load_model(flux.path)
        expected = sample(model)
        failing = patched(model, PLAIN)
        failing.add_callback(comfy.patcher_extension.CallbacksMP.ON_LOAD, fail)
        with pytest.raises(torch.OutOfMemoryError):
            host.load_models_gpu([failing])
        assert placements(model) == {"UNLOADED"}
        assert all(weights.file_of(layer.weight) for layer in packed_layers(model.model).values())
        assert host.TOTAL_PINNED_MEMORY == before
        assert sample(model).equal(expected)


def test_unloading_through_any_clone_is_reported_once(flux):
    model = load_model(flux.path)
    unloaded = []
    model_state.of(model.model).on_unload = unloaded.append
    clone = patched(model, PLAIN)
    sample(model)
    sample(clone)
    assert unloaded == []
    host.unload_all_models()
    assert unloaded == [model.model]


def test_a_sharded_layer_is_not_loaded_and_runs_on_the_weight_that_it_is_lent(flux):
    with fake_gpu.MODES["resident"](0):
        model = load_model(flux.path, "exact")
        layer = model.get_model_object(MLP)
        own = layer.weight
        layer.shard()
        host.load_models_gpu([model])
        assert layer.placement is Placement.SHARDED
        assert layer.weight is own
        x = noise(2, 128)
        lent = noise(512, 128)
        with layer.gathered(weights.in_place(lent, torch.float32)):
            assert_same(layer(x), x @ lent.T + layer.bias)
        assert layer.placement is Placement.SHARDED
        assert layer.weight is own


def test_the_start_up_check_covers_exactly_the_methods_that_we_override():
    comfyuis = vars(comfy.model_patcher.ModelPatcher).keys() | vars(comfy.model_patcher.ModelPatcherDynamic).keys()
    ours = {name for mixin in PackedPatcher.__mro__[:-1] for name in vars(mixin) if not name.startswith("__")}
    classes = [node for node in ast.walk(ast.parse(inspect.getsource(door))) if isinstance(node, ast.ClassDef)]
    (overridden,) = [node for node in classes if node.name == "Overridden"]
    declared = {need.name.rpartition(".")[2] for need in contract.needs_in(ast.Module([overridden], []))}
    assert ours & comfyuis == declared
    assert len(declared) <= 13
