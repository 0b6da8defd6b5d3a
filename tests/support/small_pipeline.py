"""A narrow CLIP and a small VAE, for the tests of the loaders that take them."""

import json
import math
import struct
from pathlib import Path

import comfy.clip_model
import comfy.ops
import comfy.text_encoders.t5
import pytest
from comfy.taesd.taesd import TAESD

from comfy_nibble.tests.support.tiny_models import _fill

CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "projection_dim": 64}
T5 = {"d_model": 32, "d_kv": 16, "num_heads": 2}  # ComfyUI tells the sizes apart by d_ff


def filled(module, prefix=""):
    return {prefix + key: _fill(key, value.shape, 0) for key, value in module.state_dict().items()}


def hollow(path, shapes, dtype="F16"):
    """A safetensors file of zeros, which takes no disk space where the file system has sparse files."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode().ljust(1 << 20)
    with open(path, "wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)


def clip_weights(layers=12, prefix=""):
    """With 12 layers ComfyUI takes it for CLIP-L, and with 32 for CLIP-G."""
    config = {"hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 49407, "num_hidden_layers": layers}
    return filled(comfy.clip_model.CLIPTextModel(config | CLIP, None, "meta", comfy.ops.manual_cast), prefix)


def t5_weights(config="t5_config_xxl", prefix=""):
    with open(Path(comfy.text_encoders.t5.__file__).with_name(f"{config}.json")) as file:
        tensors = filled(comfy.text_encoders.t5.T5(json.load(file) | T5, None, "meta", comfy.ops.manual_cast), prefix)
    return {key: t / 4 if ".q." in key else t for key, t in tensors.items()}  # T5 does not scale its attention


@pytest.fixture
def small_t5(monkeypatch):
    build = comfy.text_encoders.t5.T5.__init__
    monkeypatch.setattr(comfy.text_encoders.t5.T5, "__init__", lambda self, c, *a: build(self, c | T5, *a))


@pytest.fixture
def small_clip(monkeypatch):
    build = comfy.clip_model.CLIPTextModel.__init__
    monkeypatch.setattr(comfy.clip_model.CLIPTextModel, "__init__", lambda self, c, *a: build(self, c | CLIP, *a))


def vae_weights(prefix=""):
    return filled(TAESD(latent_channels=16), prefix)
