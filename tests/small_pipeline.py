"""A narrow CLIP and a small VAE, for the tests of the loaders that take them."""

import json
import math
import struct

import comfy.clip_model
import comfy.ops
import pytest
from comfy.taesd.taesd import TAESD

from comfy_nibble.tests.tiny_models import _fill

CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "projection_dim": 64}


def filled(module, prefix=""):
    return {prefix + key: _fill(key, value.shape, 0) for key, value in module.state_dict().items()}


def hollow(path, shapes):
    """A safetensors file of zeros, which takes no disk space where the file system has sparse files."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode().ljust(1 << 20)
    with open(path, "wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)


def clip_weights(layers=12, prefix=""):
    """With 12 layers ComfyUI takes it for CLIP-L, and with 32 for CLIP-G."""
    config = {"hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 49407, "num_hidden_layers": layers}
    return filled(comfy.clip_model.CLIPTextModel(config | CLIP, None, "meta", comfy.ops.manual_cast), prefix)


@pytest.fixture
def small_clip(monkeypatch):
    build = comfy.clip_model.CLIPTextModel.__init__
    monkeypatch.setattr(comfy.clip_model.CLIPTextModel, "__init__", lambda self, c, *a: build(self, c | CLIP, *a))


def vae_weights(prefix=""):
    return filled(TAESD(latent_channels=16), prefix)
