"""Files from llama.cpp's converter and quantizer, against transformers."""

import re

import comfy.model_management
import pytest
import torch
from comfy.text_encoders import llama

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.text.encoder import load_text_encoder
from comfy_nibble.ops import arranged, weights
from comfy_nibble.ops.modules import packed_layer
from comfy_nibble.tests.support import host_models, text_models
from comfy_nibble.tests.support.host_models import assert_differ, assert_same, noise
from comfy_nibble.tests.support.text_families import FAMILIES, IDS, WITH_TOWERS
from comfy_nibble.tests.support.text_models import hidden, load, path, reference, transformer

pytestmark = pytest.mark.slow

as_in_a_node, small_towers = host_models.as_in_a_node, text_models.small_towers
TOLERANCE = 3e-4  # 48 random layers magnify float32's rounding
# transformers' names for the towers, and ComfyUI's.
TOWER_NAMES = {
    r"^model\.": "",
    r"^(embed_vision|vision_embedder)\.(?=patch_|pos_)": "vision_model.",
    r"^embed_vision\.(multimodal_embedder\.)?": "multi_modal_projector.",
    r"^vision_tower\.": "vision_model.",
    r"^audio_tower\.": "audio_model.",
    r"^embed_audio\.": "audio_projector.",
}


def test_flan_t5_in_q4_k_m_beside_a_second_encoder():
    """ComfyUI takes a T5 of this width for the ByT5 that follows Qwen2.5-VL."""
    sizes = {"d_model": 512, "d_ff": 1024, "num_layers": 8, "vocab_size": 32128}
    options = text_models.options("qwen2vl") | {"_model_config": sizes}
    clip = load_text_encoder([path("qwen2vl"), path("flan-t5")], "hunyuan_image", None, "exact", model_options=options)
    assert_same(hidden(clip, model=clip.cond_stage_model.byt5_small.transformer), reference("flan-t5")["hidden"])
    assert_same(hidden(clip), reference("qwen2vl")["hidden"])


@pytest.mark.parametrize(("compute", "tolerance"), [("exact", 1e-5), ("fast", 0.1)])
def test_smollm2_in_q4_k_m(monkeypatch, compute, tolerance):
    monkeypatch.setattr(llama.Llama2Config, "head_dim", 64)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "rope_theta": 1e5}
    clip = load_text_encoder([path("smollm2")], "hidream", compute=compute, model_options={"llama_model_config": sizes})
    assert_same(hidden(clip), reference("smollm2")["hidden"], tolerance)
    layers = packed_layer.packed_layers(clip.patcher.model)
    assert len(layers) == 30 * 7 + 1
    assert all(weights.file_of(layer.weight) for layer in layers.values())
    permuted = [layer for layer in layers.values() if arranged.is_arranged(layer.weight)]
    assert [layer.fast for layer in permuted] == [compute == "fast"] * 60


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_at_small_size(name, caplog):
    clip, expected = load(name), reference(name)
    model, state = transformer(clip), hidden(clip)
    assert_same(state, expected["hidden"], TOLERANCE)
    assert "Nibble" not in caplog.text  # no tensor was left over
    if hasattr(model, "logits") and name not in ("qwen2vl", "gemma2", "gemma4", "gemma4 unified"):  # ComfyUI's differ
        logits = model.logits(state)
        shared = min(logits.shape[-1], expected["logits"].shape[-1])
        assert_same(logits[..., :shared], expected["logits"][..., :shared], 1e-4)
    if name in WITH_TOWERS:
        assert_tower_is(model, expected["weights"])


def assert_tower_is(model, source):
    for pattern, replacement in TOWER_NAMES.items():
        source = {re.sub(pattern, replacement, key): value for key, value in source.items()}
    ours = {key: value for key, value in model.state_dict().items() if not key.startswith("model.")}
    assert len(ours) > 5
    for key, value in ours.items():
        torch.testing.assert_close(weights.decoded(value, torch.float32), source[key], atol=1e-5, rtol=0, msg=key)


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_an_image_needs_the_tower(name):
    def encoded(clip, medium="image"):
        comfy.model_management.load_models_gpu([clip.patcher])
        data = noise(1, 96, 96, 3).abs()
        return transformer(clip).preprocess_embed({"type": medium, "data": data, "max_soft_tokens": 4}, "cpu")[0]

    features = encoded(load(name))
    assert features.shape[-1] == FAMILIES[name].sizes["hidden_size"]
    assert features.isfinite().all()
    assert features.any()
    without = load(name, mmproj=None)
    assert_same(hidden(without), reference(name)["hidden"], TOLERANCE)
    with pytest.raises(NibbleError, match=f"{name}.gguf was loaded without its vision tower"):
        encoded(without)
    with pytest.raises(NibbleError, match="without its audio tower"):
        encoded(without, "audio")


@pytest.mark.parametrize("name", ["qwen35", "gemma3", "qwen3vl"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generation_decodes_no_matrix(name, dtype, monkeypatch):
    """On a GPU ComfyUI generates in bfloat16, where its own code would decode the table for each token."""
    monkeypatch.setattr(packed_layer, "SMALL", 1024)  # so that Qwen3.5's convolution is stored, as at full size
    clip = load(name, mmproj=None)
    model, state = transformer(clip), hidden(clip)
    embeds, decoded = model.get_input_embeddings()(torch.tensor(IDS)), []
    decode = weights.routes.decode
    monkeypatch.setattr(weights.routes, "decode", lambda rows, *a: decoded.append(rows.shape) or decode(rows, *a))
    tokens = model.generate(embeds, do_sample=False, max_length=3, stop_tokens=[], execution_dtype=dtype)
    assert len(tokens) == 3
    assert all(rows * columns < 2048 for rows, columns in decoded)
    if dtype is torch.float32:
        assert tokens[0] == reference(name)["logits"].argmax()
        assert tokens[1] == model.logits(hidden(clip, [IDS[0] + tokens[:1]])).argmax()
        assert_differ(hidden(clip, [IDS[0] + tokens[:1]])[:, -1], state[:, -1])


def test_a_short_table_stays_mapped_and_ends_in_zeros():
    table = transformer(load("gemma3", mmproj=None)).get_input_embeddings()
    rows = table(torch.tensor([4199, 4200, 4263]))
    assert table.weight.shape == (4264, 64)
    assert weights.file_of(table.weight)
    assert rows[0].any()
    assert not rows[1:].any()


def test_a_long_table_stays_mapped():
    table = transformer(load("qwen3")).get_input_embeddings()
    assert table.weight.shape == (4160, 1024)
    assert weights.file_of(table.weight)
