"""Each feature as a user meets it, as a node in a real server and as a command, on a Flux and on one ten times as deep.

The models are narrow, so these are the costs that come with each layer, which no GPU makes smaller.
"""

import argparse
import hashlib
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxControlNetModel
from safetensors.torch import save_file

from comfy_nibble.benchmarks import contest, text
from comfy_nibble.benchmarks.load import cost
from comfy_nibble.benchmarks.targets import at_most
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.loaders.model import load_model
from comfy_nibble.measure import meters
from comfy_nibble.tests import server, small_pipeline, tiny_models, workflows

DEPTHS = {"first": 1, "small": 2, "large": 20}  # the first pays for what a process does only once
GROWTH = 12  # ten times the job, and room for noise
FLOOR = 0.02, 20e6  # smaller times and amounts of memory are mostly noise
STEPS = 20
CPU = torch.device("cpu")

# A second pack in the server. Without it, freed memory would be used again unseen.
TRIM = """
import gc
from aiohttp import web
from server import PromptServer
NODE_CLASS_MAPPINGS = {}
gc.freeze()  # or a full collection would add a third of a second to some row, at random

@PromptServer.instance.routes.get("/trim")
async def trim(_):
    from comfy_nibble.measure.meters import trim_heap
    gc.collect()
    return web.json_response(trim_heap())
"""

Node = dict[str, Any]  # its inputs may be nodes
Cost = tuple[float, int]
Rows = Iterator[tuple[str, Cost]]
node: Callable[..., Node] = workflows.node


def write_files(models: Path, name: str) -> None:
    sizes = {"depth": DEPTHS[name], "single": 2 * DEPTHS[name], "context": 1024}
    for folder in ("diffusion_models", "checkpoints", "loras", "controlnet", "vae", "text_encoders"):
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
        net = FluxControlNetModel(1, 64, DEPTHS[name], 2 * DEPTHS[name], num_attention_heads=2, joint_attention_dim=64)
    small_pipeline.hollow(models / f"controlnet/{name}.safetensors", {k: t.shape for k, t in net.state_dict().items()})
    text.hollow(models / "text_encoders/t5.gguf", "t5encoder", text.t5(24, 32_128), "t5")
    save_file(small_pipeline.vae_weights(), models / "vae/vae.safetensors")
    files = {"diffusion_models/{}": dense, "diffusion_models/{}-fp8": fp8, "loras/{}": lora, "checkpoints/{}": whole}
    for pattern, tensors in files.items():
        save_file(tensors, models / f"{pattern.format(name)}.safetensors")


def workflow(*ends: Node) -> dict[str, Node]:
    """Equal nodes get equal ids, so the server's cache finds them again."""
    graph: dict[str, Node] = {}

    def add(nested: Node) -> str:
        inputs = {key: [add(v), 0] if isinstance(v, dict) else v for key, v in nested["inputs"].items()}
        graph[key := hashlib.sha256(repr(nested).encode()).hexdigest()] = node(nested["class_type"], **inputs)
        return key

    for end in ends:
        add(node("PreviewAny", source=end) if end["class_type"] != "ModelSave" else end)
    return graph


RUN: dict[str, Any] = {"positive": node("LotusConditioning"), "seed": 0, "steps": 1}
RUN["latent_image"] = node("EmptySD3LatentImage", width=128, height=128, batch_size=1)


def sampled(model: Node, **more: Any) -> Node:
    options = {"cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1, "negative": RUN["positive"]}
    return node("KSampler", model=model, **RUN | options | more)


def per_step(run: Callable[[int], Cost], steps: int = STEPS) -> Cost:
    one, many = run(1), run(1 + steps)
    return (many[0] - one[0]) / steps, many[1]


def in_server(call: Any, name: str) -> Rows:
    def queued(end: Node, *before: Node) -> Cost:
        """By the server's clock, with the node's inputs and `before` already in its cache."""
        inputs = [value for value in end["inputs"].values() if isinstance(value, dict)]
        server.outputs(call, workflow(RUN["positive"], *before, *inputs))
        call("/trim")
        status: dict[str, Any] = {}
        _, memory = cost(lambda: status.update(server.finished(call, workflow(end))["status"]), call.pid)
        assert status["completed"], status["messages"][-1]
        return (status["messages"][-1][1]["timestamp"] - status["messages"][0][1]["timestamp"]) / 1000, memory

    def step(model: Node) -> Cost:
        return per_step(lambda steps: queued(sampled(model, steps=steps), sampled(model, seed=1)))

    def with_lora(model: Node, strength: float) -> Node:
        return node("LoraLoaderModelOnly", model=model, lora_name=bf16, strength_model=strength)

    gguf, bf16, fp8 = f"{name}.gguf", f"{name}.safetensors", f"{name}-fp8.safetensors"
    load = partial(node, "NibbleLoadModel")
    ours, dense = load(model_name=gguf), node("UNETLoader", unet_name=bf16, weight_dtype="default")
    yield "summary route", cost(partial(call, "/nibble/summary", {"model_name": bf16, "quantize": "Q8_0"}), call.pid)
    yield "/object_info", cost(partial(call, "/object_info"), call.pid)
    for label, model in {"GGUF": ours, "dense": dense}.items():
        merged = node("ModelMergeSimple", model1=model, model2=dense, ratio=0.5)
        yield f"load, {label}", queued(model)
        yield f"first picture, {label}", queued(sampled(model))
        yield f"new seed, {label}", queued(sampled(model, seed=2))
        yield f"step, {label}", step(model)
        yield f"step with a LoRA, {label}", step(with_lora(model, 1))
        yield f"new LoRA strength, {label}", queued(sampled(with_lora(model, 0.5)))
        yield f"merge and sample, {label}", queued(sampled(merged))
        yield f"step of a merge, {label}", step(merged) if name != "first" else queued(sampled(merged, seed=1))
        yield f"ModelSave, {label}", queued(node("ModelSave", model=model, filename_prefix="saved"))
    yield "load, FP8", queued(load(model_name=fp8))
    yield "load a checkpoint, FP8", queued(node("NibbleLoadCheckpoint", ckpt_name=bf16))
    yield "load a ControlNet", queued(node("NibbleLoadControlNet", control_net_name=bf16))
    yield "load a VAE (one size)", queued(node("NibbleLoadVAE", vae_name="vae.safetensors"))
    yield "load a T5-XXL (one size)", queued(node("NibbleLoadTextEncoder", name1="t5.gguf", type="sd3"))
    yield "quantize on load, miss", queued(load(model_name=bf16, quantize="Q4_K_M"))
    yield "quantize on load, hit", queued(load(model_name=bf16, quantize="Q4_K_M", compute="exact"))
    for preset in ("Q4_K_M", "int8"):
        yield f"QuantizeModel {preset}", queued(node("NibbleQuantizeModel", model=dense, preset=preset))
        save = node("NibbleSaveModel", model=with_lora(dense, 1), preset=preset, filename_prefix="baked")
        yield f"SaveModel with a LoRA, {preset}", queued(save)
    for source, preset in ((bf16, "Q4_K_M"), (bf16, "fp8_e4m3"), (bf16, "int8"), (fp8, "Q4_K_M")):
        convert = node("NibbleQuantizeFile", source=f"diffusion_models/{source}", preset=preset)
        yield f"QuantizeFile {'FP8' if source == fp8 else 'BF16'} to {preset}", queued(convert)
    yield "Inspect", queued(node("NibbleInspect", source=f"diffusion_models/{gguf}"))
    yield "Calibrate", queued(node("NibbleCalibrate", model=ours, cfg=1, **RUN))
    yield "Compare", queued(node("NibbleCompare", reference=dense, model=ours, **RUN))


def in_python(base: Path, name: str) -> Rows:
    prompt, empty = tiny_models.conditioning("flux", tokens=2, context=1024), tiny_models.latent("flux", 16)
    sample = partial(tiny_models.sample, load_model(base / f"models/diffusion_models/{name}.gguf"), prompt, empty, 0)
    sample(1)
    yield "step, GGUF", per_step(lambda steps: cost(partial(sample, steps)))


def as_commands(base: Path, name: str) -> Rows:
    def nibble(*arguments: object) -> Cost:
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen([sys.executable, PACK, *map(str, arguments)], stdout=log, stderr=log)
            found = cost(process.wait, process.pid)
            log.seek(0)
            assert process.returncode == 0, log.read()
        return found

    def run(steps: int) -> Cost:
        graph = workflow(sampled(node("NibbleLoadModel", model_name=gguf.name), steps=steps))
        (path := base / "workflow.json").write_text(json.dumps(graph))
        return nibble("run", path, "--base-directory", base, "--cpu")

    gguf, bf16 = (base / f"models/diffusion_models/{name}.{suffix}" for suffix in ("gguf", "safetensors"))
    quantize = partial(nibble, "quantize", bf16, "--to", "Q4_K_M", "-o", base / "out.gguf", "--overwrite")
    yield "--help", nibble("--help")
    yield "cache", nibble("cache", "--base-directory", base)
    yield "inspect", nibble("inspect", gguf)
    yield "inspect --verify", nibble("inspect", gguf, "--verify")
    yield "quantize --dry-run", quantize("--dry-run")
    yield "quantize", quantize()
    yield "quantize --size", quantize("--size", bf16.stat().st_size // 3)
    yield "run, one step", (one := run(1))
    if name == "large":  # the small model's steps are lost in the noise of starting
        yield "step, GGUF", per_step(lambda steps: one if steps == 1 else run(steps), 5 * STEPS)


def table(title: str, rows: Callable[[str], Rows], names: list[str]) -> None:
    found = {name: dict(rows(name)) for name in names}
    print(f"\n{title:32}" + "".join(f"{name:>22}" for name in names) + "  growth of time, of memory")
    for label, large in found["large"].items():
        cells = [f"{c[0]:.3f} s {c[1] / 1e6:5.0f} MB" if (c := found[name].get(label)) else "" for name in names]
        pairs = zip(large, found["small"].get(label, ()), FLOOR, strict=False)
        growth = [at_most(after / max(before, floor), GROWTH, digits=1) for after, before, floor in pairs]
        print(f"{label:32}" + "".join(f"{cell:>22}" for cell in cells) + "  " + ", ".join(growth), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["server", "commands"])
    only = parser.parse_args().only
    logging.disable(logging.WARNING)
    print(meters.describe(CPU), "- memory is the peak growth of private memory")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
        base = Path(folder)
        for name in DEPTHS:
            write_files(base / "models", name)
        table("Python", partial(in_python, base), list(DEPTHS))
        if only != "server":
            table("nibble", partial(as_commands, base), ["small", "large"])
        if only != "commands":
            (base / "custom_nodes").mkdir(exist_ok=True)
            (base / "custom_nodes/trim.py").write_text(TRIM)
            with server.serving(base, "--cache-classic") as call:
                table("Server", partial(in_server, call), list(DEPTHS))


if __name__ == "__main__":
    main()
