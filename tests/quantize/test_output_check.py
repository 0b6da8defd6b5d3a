"""The check of an output refuses no ordinary file, and passes none that a loader would refuse."""

import json
import os
from pathlib import Path

import comfy.ops
import pytest
import torch
from comfy.ldm.audio.embedders import NumberConditioner
from comfy.sd1_clip import SDTokenizer
from comfy.text_encoders import t5

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.checkpoint import load_checkpoint
from comfy_nibble.loaders.files import kinds, open_model_file
from comfy_nibble.quantize import output_check, sources
from comfy_nibble.tests.support import all_families, host_models, small_pipeline, tiny_models
from comfy_nibble.tests.support.quantizing import noise, quantize, saved

as_in_a_node = host_models.as_in_a_node


@pytest.mark.slow
def test_an_encoder_that_loads_under_one_type_only_is_checked_under_that(tmp_path, monkeypatch):
    monkeypatch.setattr(SDTokenizer, "__init__", lambda *_, **__: None)  # the file's vocabulary is zeros
    config = json.loads(Path(t5.__file__).with_name("umt5_config_xxl.json").read_bytes())
    model = t5.T5(config, None, "meta", comfy.ops.manual_cast)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    small_pipeline.hollow(path := tmp_path / "umt5.safetensors", shapes | {"spiece_model": (8,)})
    assert output_check.require_loadable(sources.of_file(open_model_file(path)), None, path) is None


def test_an_encoder_that_needs_a_partner_is_written_and_the_report_says_so(tmp_path):
    names = ("shared.weight", "encoder.block.0.layer.0.SelfAttention.k.weight")
    byt5 = {name: noise(384, 256) for name in names}
    target, report = quantize(saved(tmp_path / "byt5.safetensors", byt5), "Q8_0")
    assert target.exists()
    assert "does not load on its own" in str(report)


@pytest.mark.slow
def test_a_stable_audio_checkpoint_is_checked_with_its_conditioners(tmp_path, monkeypatch):
    tensors = {f"model.model.{name}": weight for name, weight in all_families.state_dict("StableAudio").items()}
    for seconds in ("seconds_start", "seconds_total"):
        tensors |= small_pipeline.filled(NumberConditioner(768), f"conditioner.conditioners.{seconds}.")
    all_families.shrink_detection(monkeypatch, "StableAudio")
    monkeypatch.setattr(NumberConditioner, "load_state_dict", torch.nn.Module.load_state_dict)
    target, report = quantize(saved(tmp_path / "audio.safetensors", tensors), "Q8_0")
    assert report.check is None
    assert type(load_checkpoint(target, parts=["model"])[0].model.model_config).__name__ == "StableAudio"


def test_a_part_of_a_known_family_gets_no_name(tmp_path):
    weights = {name: weight for name, weight in tiny_models.state_dict("flux").items() if "img_in" not in name}
    with pytest.raises(NibbleError, match="would not load"):
        quantize(saved(tmp_path / "a.sft", weights), "Q8_0")
    assert os.listdir(tmp_path) == ["a.sft"]


def test_a_model_with_the_leftovers_of_a_lora_is_still_a_model(tmp_path):
    leftovers = {f"lora_unet_img_in.lora_{side}.weight": noise(4, 4) for side in ("up", "down")}
    _, report = quantize(saved(tmp_path / "a.sft", tiny_models.state_dict("flux") | leftovers), "Q8_0")
    assert report.plan.source.kind is kinds.DIFFUSION_MODEL
    assert report.check is None
