"""A name that ComfyUI lacks costs only what needs it. The nodes register, and those that need it say why."""

import asyncio

import comfy.memory_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.quant_ops
import comfy.text_encoders.hidream
import execution
import folder_paths
import pytest
import torch

import comfy_nibble
from comfy_nibble import safety
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.trial.small_model import SmallModel, relative_error
from comfy_nibble.nodes import NODES
from comfy_nibble.ops.host import consequences
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.safety import Feature
from comfy_nibble.tests.support import fake_gpu, new_host

state = new_host.state


@pytest.fixture
def model(tmp_path, state, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    with torch.inference_mode():
        yield SmallModel(tmp_path)


def registered():
    nodes = asyncio.run(comfy_nibble.comfy_entrypoint().get_node_list())
    return {node.define_schema().node_id: node for node in nodes}


def test_without_a_name_that_loading_needs_the_nodes_register_and_say_so(model, monkeypatch):
    monkeypatch.delattr(comfy.model_patcher.ModelPatcher, "_load_list")
    nodes = registered()
    assert len(nodes) == len(NODES)
    reason = r"cannot load models: this ComfyUI has no .*_load_list.*needs ComfyUI 0\.30\.0 or later"
    with pytest.raises(NibbleError, match=reason):
        nodes["NibbleLoadModel"].execute(model_name=model.path.name)
    with pytest.raises(NibbleError, match=reason):
        model.packed()  # as a script would
    assert nodes["NibbleRecipe"].execute(rules="")[0] is not None


@pytest.mark.parametrize(
    ("owner", "name", "use", "refusing"),
    [
        (execution, "validate_prompt", Use.RUN, None),
        (comfy.model_patcher.ModelPatcher, "get_additional_models_with_key", Use.PARALLEL, "NibbleParallel"),
        (comfy.text_encoders.hidream, "HiDreamTEModel", Use.TEXT_ENCODERS, "NibbleLoadTextEncoder"),
        (comfy.memory_management, "TensorFileSlice", Use.DYNAMIC_VRAM, None),
    ],
)
def test_a_name_that_one_part_needs_costs_that_part_only(model, monkeypatch, owner, name, use, refusing):
    monkeypatch.delattr(owner, name)
    nodes = registered()
    assert consequences.losses() == [use]
    patcher = nodes["NibbleLoadModel"].execute(model_name=model.path.name, compute="exact")[0]
    assert relative_error(model.output(patcher), model.output(model.dense())) < 1e-4
    if refusing:
        with pytest.raises(NibbleError, match=f"cannot {use.value}: this ComfyUI has no .*{name}"):
            nodes[refusing].execute()


def test_a_name_of_dynamic_vram_stops_loading_where_that_is_on(model, monkeypatch):
    monkeypatch.delattr(comfy.memory_management, "TensorFileSlice")
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    with pytest.raises(NibbleError, match="TensorFileSlice.*--disable-dynamic-vram"):
        model.packed()


def test_without_the_prefetch_queue_a_model_streams_layer_by_layer(tmp_path, state, monkeypatch):
    monkeypatch.delattr(comfy.model_prefetch, "make_prefetch_queue")
    assert consequences.losses() == [Feature.PREFETCH]
    with torch.inference_mode(), fake_gpu.MODES["dynamic"](0):
        model = SmallModel(tmp_path)
        assert relative_error(model.output(model.packed()), model.output(model.dense())) < 1e-4
    assert list(safety.switched_off()) == [Feature.PREFETCH]


def test_a_node_that_cannot_list_its_choices_leaves_the_others_registered(state, monkeypatch):
    monkeypatch.delattr(comfy.quant_ops, "QUANT_ALGOS")
    nodes = registered()
    assert "NibbleLoadVAE" in nodes
    assert "NibbleQuantizeModel" not in nodes
