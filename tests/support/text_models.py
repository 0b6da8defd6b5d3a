"""Text encoders from llama.cpp's converter and quantizer, and ComfyUI's encoders shrunk to fit them."""

import functools
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import comfy.model_management
import pytest
import torch
from comfy.text_encoders import gemma4, llama, qwen3vl, qwen35, qwen_vl

from comfy_nibble.loaders.text.encoder import load_text_encoder
from comfy_nibble.tests.support import libggml, text_families
from comfy_nibble.tests.support.text_families import FAMILIES, IDS

SUPPORT = Path(__file__).parent
SOURCE = SUPPORT.parents[1] / ".llama-cpp"
RECIPE = [SUPPORT / name for name in ("convert_text_models.py", "text_families.py", "../llama_cpp.txt")]


def source():
    if not SOURCE.exists():
        pytest.skip("llama.cpp's source is missing: run `python scripts/dev.py test`")
    return SOURCE


def program(name):
    path = shutil.which(name, path=libggml.PREFIX / "bin") or shutil.which(name)
    return path or pytest.skip(f"{name} is missing: run .ci/run, or install llama.cpp")


@functools.cache
def folder():
    """The files are made once, and again when their recipe changes."""
    made = source() / "converted" / hashlib.sha256(b"".join(path.read_bytes() for path in RECIPE)).hexdigest()[:12]
    if not made.exists():
        shutil.rmtree(made.parent, ignore_errors=True)
        partial = made.with_suffix(".partial")
        partial.mkdir(parents=True)
        command = [sys.executable, RECIPE[0], SOURCE, program("llama-quantize"), partial]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        assert not result.returncode, result.stderr[-3000:]
        partial.rename(made)
    return made


def path(name):
    return folder() / f"{name}.gguf"


def reference(name):
    return torch.load(folder() / f"{name}.pt")


@pytest.fixture(autouse=True)
def small_towers(monkeypatch):
    """ComfyUI has an option for a language model's sizes, and constants for its towers'."""
    qwen = text_families.QWEN_TOWER
    for constants, sizes in [
        (qwen3vl.QWEN3VL_VISION["qwen3vl_8b"], qwen | {"deepstack_visual_indexes": [0, 2]}),
        (qwen35.QWEN35_VISION_DEFAULTS, qwen),
        (llama.GEMMA3_VISION_CONFIG, text_families.GEMMA3_TOWER),
        (gemma4.GEMMA4_VISION_CONFIG, text_families.GEMMA4_TOWER),
        (gemma4.GEMMA4_AUDIO_CONFIG, text_families.GEMMA4_AUDIO),
        (gemma4.GEMMA4_UNIFIED_VISION_CONFIG, text_families.UNIFIED_TOWER),
    ]:
        for key, value in sizes.items():
            monkeypatch.setitem(constants, key, value)
    tower, sizes = qwen_vl.Qwen2VLVisionTransformer, {"num_layers": 3} | {k: v for k, v in qwen.items() if k != "depth"}
    monkeypatch.setattr(qwen_vl, "Qwen2VLVisionTransformer", lambda **given: tower(**given | sizes))


def options(name):
    return {FAMILIES[name].option: FAMILIES[name].sizes | FAMILIES[name].ours}


def load(name, file=None, compute="exact", **more):
    arguments = {"clip_type": FAMILIES[name].clip_type, "model_options": options(name)} | more
    return load_text_encoder([file or path(name)], compute=compute, **arguments)


def transformer(clip):
    return next(module.transformer for module in clip.cond_stage_model.modules() if hasattr(module, "transformer"))


def hidden(clip, ids=IDS, model=None):
    """The last hidden state. The small models' vocabularies are too short for ComfyUI's tokenizers."""
    comfy.model_management.load_models_gpu([clip.patcher])
    model, ids = model or transformer(clip), torch.tensor(ids)
    if type(model).__name__ == "GptOssModel":
        return model(ids)["last_hidden_state"]
    embeds = model.get_input_embeddings()(ids, out_dtype=torch.float32)
    if hasattr(getattr(model, "model", None), "embed_tokens_per_layer"):
        return model.model(None, embeds=embeds, input_ids=ids)[0]
    return model(None, None, embeds=embeds)[0]
