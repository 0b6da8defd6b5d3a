"""The loader nodes for text encoders, checkpoints, VAEs and ControlNets."""

from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import nodes
import torch
from comfy_api.latest import io

from comfy_nibble.loaders.files.opening import cache_key
from comfy_nibble.nodes import folders, on_load
from comfy_nibble.nodes.loaders import CATEGORY, compute_input

_NO_FILE = ("none", "auto")


def _file_input(name: str, folder: str) -> Any:
    return io.Combo.Input(name, options=folders.names(folder), tooltip=f"A file in models/{folder}.")


def _choice(name: str, options: list[str], tooltip: str, **more: Any) -> Any:
    return io.Combo.Input(name, options=options, default=options[0], optional=True, tooltip=tooltip, **more)


def _embeddings() -> Any:
    return folder_paths.get_folder_paths("embeddings")


class LoadTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folders.names("text_encoders")
        encoders = [*files, *folders.pickled_encoders()]
        return io.Schema(
            node_id="NibbleLoadTextEncoder",
            display_name="Load Text Encoder (Nibble)",
            category=CATEGORY,
            description="Loads one to four GGUF or safetensors text encoders, llama.cpp's files among them, as a CLIP.",
            search_aliases=["gguf", "clip loader", "dual clip", "t5", "mmproj"],
            inputs=[
                io.Combo.Input("name1", options=encoders, tooltip="A file in models/text_encoders."),
                io.Combo.Input(
                    "type",
                    options=[*(member.name.lower() for member in comfy.sd.CLIPType), "sdxl"],
                    tooltip="The family of the diffusion model, as in ComfyUI's own CLIP loaders.",
                ),
                *(_choice(f"name{n}", ["none", *encoders], "Another encoder of the same model.") for n in (2, 3, 4)),
                _choice(
                    "mmproj",
                    ["auto", "none", *files],
                    "The vision tower of a llama.cpp file, which is needed to encode images. "
                    "auto: the one in the encoder's folder that fits it.",
                ),
                on_load.quantize_input(),
                compute_input(),
                _choice("device", ["default", "cpu"], "cpu keeps the encoder off the GPU.", advanced=True),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, mmproj: str = "auto", **inputs: Any) -> Any:
        from comfy_nibble.loaders.text import towers

        names = [inputs.get(f"name{n}", "none") for n in (1, 2, 3, 4)]
        paths = [folders.path("text_encoders", name) for name in (*names, mmproj) if name not in _NO_FILE]
        beside = [found for path in paths for found in towers.candidates(path.parent)] if mmproj == "auto" else []
        return [cache_key(path) for path in (*paths, *beside)]

    @classmethod
    def execute(
        cls,
        name1: str,
        type: str,
        name2: str = "none",
        name3: str = "none",
        name4: str = "none",
        mmproj: str = "auto",
        quantize: str = "none",
        compute: str = "auto",
        device: str = "default",
    ) -> io.NodeOutput:
        from comfy_nibble.loaders.text import pickles
        from comfy_nibble.loaders.text.encoder import load_text_encoder

        originals = [folders.path("text_encoders", name) for name in (name1, name2, name3, name4) if name != "none"]
        scratch = Path(folder_paths.get_temp_directory())
        paths = [on_load.quantized(pickles.readable(path, scratch), quantize) for path in originals]
        tower = {"auto": "auto", "none": None}[mmproj] if mmproj in _NO_FILE else folders.path("text_encoders", mmproj)
        devices = dict.fromkeys(("load_device", "offload_device"), torch.device("cpu")) if device == "cpu" else {}
        clip = load_text_encoder(paths, type, tower, compute, _embeddings(), devices, originals=originals)
        return io.NodeOutput(clip)


class LoadCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="NibbleLoadCheckpoint",
            display_name="Load Checkpoint (Nibble)",
            category=CATEGORY,
            description="Loads a GGUF or safetensors file that holds a diffusion model, its text encoders and its VAE.",
            search_aliases=["gguf", "fp8", "all in one"],
            inputs=[_file_input("ckpt_name", "checkpoints"), on_load.quantize_input(), compute_input()],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str, **_: Any) -> Any:
        return cache_key(folders.path("checkpoints", ckpt_name))

    @classmethod
    def execute(cls, ckpt_name: str, quantize: str = "none", compute: str = "auto") -> io.NodeOutput:
        from comfy_nibble.loaders.checkpoint import load_checkpoint

        path = on_load.quantized(folders.path("checkpoints", ckpt_name), quantize)
        return io.NodeOutput(*load_checkpoint(path, compute, _embeddings()))


class LoadVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="NibbleLoadVAE",
            display_name="Load VAE (Nibble)",
            category=CATEGORY,
            description="Loads a GGUF or safetensors VAE. Quantized weights are decoded once, as it loads.",
            search_aliases=["gguf"],
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=[*folders.names("vae"), *folders.vaes_of_comfyui()],
                    tooltip="A file in models/vae, or anything else that ComfyUI's own VAE loader offers.",
                )
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str) -> Any:
        return vae_name in folders.vaes_of_comfyui() or cache_key(folders.path("vae", vae_name))

    @classmethod
    def execute(cls, vae_name: str) -> io.NodeOutput:
        from comfy_nibble.loaders.vae import load_vae

        if vae_name in folders.vaes_of_comfyui():  # other packs' loaders, which this one replaces, offer them
            return io.NodeOutput(*nodes.VAELoader().load_vae(vae_name))
        return io.NodeOutput(load_vae(folders.path("vae", vae_name)))


class LoadControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="NibbleLoadControlNet",
            display_name="Load ControlNet (Nibble)",
            category=CATEGORY,
            description="Loads a GGUF or safetensors ControlNet. Its weights stay as the file stores them.",
            search_aliases=["gguf", "fp8", "t2i adapter"],
            inputs=[_file_input("control_net_name", "controlnet"), on_load.quantize_input(), compute_input()],
            outputs=[io.ControlNet.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, control_net_name: str, **_: Any) -> Any:
        return cache_key(folders.path("controlnet", control_net_name))

    @classmethod
    def execute(cls, control_net_name: str, quantize: str = "none", compute: str = "auto") -> io.NodeOutput:
        from comfy_nibble.loaders.controlnet import load_controlnet

        path = on_load.quantized(folders.path("controlnet", control_net_name), quantize)
        return io.NodeOutput(load_controlnet(path, compute, control_net_name))
