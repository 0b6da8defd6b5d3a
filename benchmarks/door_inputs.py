"""The files and workflows that doors.py times."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.clip_model
import comfy.clip_vision
import comfy.ops
import torch
from comfy.ldm.wan.uni3c import WanUni3CControlnet
from diffusers import FluxControlNetModel
from safetensors.torch import save_file

from comfy_nibble.benchmarks import contest, text_files
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize.calibration import imatrix as calibration_files
from comfy_nibble.quantize.calibration.runs import SamplerRun
from comfy_nibble.quantize.calibration.sampling import calibrate
from comfy_nibble.tests.support import small_pipeline, small_templates, tiny_models, workflows

Node = dict[str, Any]  # its inputs may be nodes
node: Callable[..., Node] = workflows.node


def write_files(models: Path, name: str, depth: int) -> None:
    sizes = {"depth": depth, "single": 2 * depth, "context": 1024}
    for folder in ("diffusion_models", "checkpoints", "loras", "controlnet", "vae", "text_encoders", "calibrations"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    quantized, _ = contest.write_model(models / f"diffusion_models/{name}.gguf", "flux", sizes, "Q4_K_M")
    dense = tiny_models.state_dict("flux", dtype=torch.bfloat16, **sizes)
    fp8 = {key: t.to(torch.float8_e4m3fn) if key in quantized else t for key, t in dense.items()}
    lora = {
        f"diffusion_model.{key.removesuffix('weight')}{part}": factor
        for key in quantized
        for part, factor in contest.lora(16)(*dense[key].shape).items()
    }
    whole = {f"model.diffusion_model.{key}": tensor for key, tensor in fp8.items()}
    with torch.device("meta"):
        net = FluxControlNetModel(1, 64, depth, 2 * depth, num_attention_heads=2, joint_attention_dim=64)
    small_pipeline.hollow(models / f"controlnet/{name}.safetensors", {k: t.shape for k, t in net.state_dict().items()})
    text_files.hollow(models / "text_encoders/t5.gguf", "t5encoder", text_files.t5(24, 32_128), "t5")
    save_file(small_pipeline.vae_weights(), models / "vae/vae.safetensors")
    files = {"diffusion_models/{}": dense, "diffusion_models/{}-fp8": fp8, "loras/{}": lora, "checkpoints/{}": whole}
    for pattern, tensors in files.items():
        save_file(tensors, models / f"{pattern.format(name)}.safetensors")
    _write_image_models(models, name, depth)


def _write_image_models(models: Path, name: str, depth: int) -> None:
    sizes = {"conv_out_dim": 256, "dim": 256, "ffn_dim": 256, "time_embed_dim": 256, "out_proj_dim": 256}
    config = json.loads(Path(comfy.clip_vision.__file__).with_name("clip_vision_config_vitl.json").read_bytes())
    networks = {
        f"model_patches/{name}": WanUni3CControlnet(**sizes, num_layers=3 * depth, **small_templates.ON_META),
        "clip_vision/vit-l": comfy.clip_model.CLIPVisionModelProjection(config, None, "meta", comfy.ops.manual_cast),
    }
    for place, network in networks.items():
        (path := models / f"{place}.safetensors").parent.mkdir(exist_ok=True)
        small_pipeline.hollow(path, {key: tensor.shape for key, tensor in network.state_dict().items()})


def low_rank_file(models: Path, name: str, preset: str) -> Path:
    """Made at first use, as the calibration is: both take long."""
    if not (path := models / f"diffusion_models/{name}-{preset}.safetensors").exists():
        source = models / f"diffusion_models/{name}.safetensors"
        options = f"--to={preset}", "--effort=quick", f"--output={path}"
        subprocess.run([sys.executable, PACK, "quantize", source, *options], check=True, capture_output=True)
    return path


def python_run() -> tuple[Any, torch.Tensor]:
    return tiny_models.conditioning("flux", tokens=2, context=1024), tiny_models.latent("flux", 16)


def calibration_file(models: Path, name: str) -> Path:
    if not (path := models / f"calibrations/{name}.gguf").exists():
        prompt, empty = python_run()
        model = load_model(models / f"diffusion_models/{name}.safetensors")
        calibration_files.save(calibrate(model, SamplerRun(prompt, {"samples": empty}, 0, 1)), path)
    return path


def workflow(*ends: Node) -> dict[str, Node]:
    """Equal nodes get equal ids, so the server's cache finds them again."""
    graph: dict[str, Node] = {}

    def add(nested: Node) -> str:
        inputs = {key: [add(v), 0] if isinstance(v, dict) else v for key, v in nested["inputs"].items()}
        graph[key := hashlib.sha256(repr(nested).encode()).hexdigest()] = node(nested["class_type"], **inputs)
        return key

    for end in ends:
        add(node("Discard", source=end) if end["class_type"] != "ModelSave" else end)
    return graph


RUN: dict[str, Any] = {"positive": node("LotusConditioning"), "seed": 0, "steps": 1}
RUN["latent_image"] = node("EmptySD3LatentImage", width=128, height=128, batch_size=1)


def sampled(model: Node, **more: Any) -> Node:
    options = {"cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1, "negative": RUN["positive"]}
    return node("KSampler", model=model, **RUN | options | more)


def editor_workflow(model_name: str, length: int) -> dict[str, Any]:
    """As the page saves it: a loader, and a chain of so many nodes that pass its model on."""
    chain: list[tuple[str, str | None, list[object]]] = [("NibbleLoadModel", None, [model_name])]
    chain += [("RescaleCFG", "model", [0.7])] * length
    chain.append(("Discard", "source", []))
    nodes = []
    for number, (kind, socket, values) in enumerate(chain, 1):
        inputs = [{"name": socket, "type": "MODEL", "link": number}] if socket else []
        outputs = [{"name": "MODEL", "type": "MODEL", "links": [number + 1]}]
        nodes.append({"id": number, "type": kind, "inputs": inputs, "outputs": outputs, "widgets_values": values})
    links = [[number, number - 1, 0, number, 0, "MODEL"] for number in range(2, len(chain) + 1)]
    return {"nodes": nodes, "links": links, "version": 0.4}
