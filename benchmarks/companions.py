"""The small models that run beside a diffusion model, at their published sizes and without values."""

import json

import comfy.clip_model
import comfy.ldm.wan.vae
import comfy.ops
import torch
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from torch.nn import Module

from comfy_nibble.commands import comfyui


def clip_l() -> Module:
    config = json.loads((comfyui.find() / "comfy" / "sd1_clip_config.json").read_text(encoding="utf-8"))
    with torch.device("meta"):
        model: Module = comfy.clip_model.CLIPTextModel(config, None, "meta", comfy.ops.manual_cast)
    return model


def vae(family: str) -> Module:
    """Qwen-Image's has the shapes of Wan's."""
    with torch.device("meta"):
        if family == "flux":
            levels = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
            sizes = {"z_channels": 16, "in_channels": 3, "out_ch": 3, "resolution": 256} | levels
            return torch.nn.ModuleDict({"encoder": Encoder(**sizes), "decoder": Decoder(**sizes)})
        wans: Module = comfy.ldm.wan.vae.WanVAE(dim=96, z_dim=16, temperal_downsample=[False, True, True])
    return wans
