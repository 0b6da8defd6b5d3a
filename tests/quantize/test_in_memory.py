"""Quantize Model gives every kind of layer the type that a file of the same preset would."""

import comfy.ops
import comfy.sd
import gguf
import pytest
import torch

from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml, weights
from comfy_nibble.quantize import in_memory, presets, recipes
from comfy_nibble.quantize.roles import Role
from comfy_nibble.tests.support import all_families, host_models
from comfy_nibble.tests.support.quantizing import noise, plan_for, saved
from comfy_nibble.tests.support.tiny_models import relative_error

as_in_a_node = host_models.as_in_a_node
LOADERS = {"ours": load_model, "comfyui": lambda path: comfy.sd.load_diffusion_model(str(path))}
Q8_0 = presets.preset_named("Q8_0")


def decoded_by_gguf_py(weight):
    values = gguf.dequantize(ggml.blocks(weight).reshape(-1).numpy(), gguf.GGMLQuantizationType.Q8_0)
    return torch.from_numpy(values).view(weight.shape)


@pytest.mark.slow
@pytest.mark.parametrize("loader", LOADERS)
def test_pointwise_convolutions_and_tables_are_quantized_as_in_a_file(tmp_path, monkeypatch, loader):
    all_families.shrink_detection(monkeypatch, "ACEStep")
    tensors = all_families.state_dict("ACEStep")
    path = saved(tmp_path / "ace.safetensors", tensors)
    rules = "lyric_embs = Q8_0\ninverted_conv = Q8_0\npoint_conv = Q8_0"  # at this size, the preset would keep them
    steps = plan_for(path, "Q8_0", rules).steps
    planned = {step.weight.name: step.weight.role for step in steps if step.type == "Q8_0"}
    assert {Role.POINTWISE, Role.TABLE} < set(planned.values())

    model, _ = in_memory.quantized(LOADERS[loader](path), Q8_0, recipes.parse(rules), "exact")

    held = dict(model.model.diffusion_model.named_parameters())
    in_q8_0 = [name for name, weight in held.items() if weights.block_format(weight) is FORMATS["Q8_0"]]
    decoded = {name: decoded_by_gguf_py(held[name]) for name in in_q8_0}
    assert decoded.keys() == planned.keys()
    assert max(relative_error(values, tensors[name].float()) for name, values in decoded.items()) < 0.01
    dense = LOADERS["comfyui"](path)
    dense.model.diffusion_model.load_state_dict(decoded, strict=False)
    assert relative_error(all_families.sample(model, "ACEStep"), all_families.sample(dense, "ACEStep")) < 2e-3


def test_a_bank_of_experts_is_quantized(tmp_path):
    """None of ComfyUI's diffusion models has a bank yet, so one of its banks is put into one."""
    model = LOADERS["comfyui"](saved(tmp_path / "flux.safetensors", host_models.flux_weights()))
    experts = noise(4, 64, 256).float()
    bank = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).MoEExperts(4, 256, 64, bias=False)
    bank.load_state_dict({"weight": experts})
    model.model.diffusion_model.double_blocks[0].experts = bank
    rules = recipes.parse("experts = Q8_0")

    quantized, _ = in_memory.quantized(model, Q8_0, rules, "exact")

    bank = quantized.model.diffusion_model.double_blocks[0].experts
    decoded = decoded_by_gguf_py(bank.weight)
    assert 0 < relative_error(decoded, experts) < 0.01
    x = noise(3, 256).float()
    assert relative_error(bank.expert_linear(x, 2), x @ decoded[2].T) < 1e-5
