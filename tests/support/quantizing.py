"""Small sources for the quantizer's tests, and outside readers for what it writes."""

import gguf
import safetensors.torch
import torch

from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.quantize import built_model, convert, plans, presets, recipes, sources

QKV, DOWN = "blocks.0.attn.qkv.weight", "blocks.1.mlp.down_proj.weight"


def noise(*shape, seed=0, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 20).to(dtype)


def toy(seed=0):
    """A model of no family."""
    shapes = {
        "time_embed.0.weight": (256, 256),
        QKV: (384, 256),
        "blocks.0.attn.qkv.bias": (384,),
        "blocks.0.norm.weight": (256,),
        "blocks.1.mlp.up.weight": (512, 256),
        DOWN: (256, 512),
        "head.weight": (64, 256),
    }
    return {name: noise(*shape, seed=seed + index) for index, (name, shape) in enumerate(shapes.items())}


def saved(path, tensors, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, path, metadata or None)
    return path


def plan_for(path, preset, rules=""):
    source = built_model.examined(sources.of_file(open_model_file(path)))
    return plans.make(source, presets.preset_named(preset), recipes.parse(rules))


def quantize(path, preset, rules="", **options):
    """The new file, and the report."""
    plan = plan_for(path, preset, rules)
    target = path.with_name(f"{convert.stem(path)}-{preset}{convert.suffix(plan.preset)}")
    return target, convert.write(plan, target, **options)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def values_in(path):
    """Decoded by gguf-py."""
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(*tensor.shape[::-1].tolist())
        for tensor in gguf.GGUFReader(path).tensors
    }


def keys_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
