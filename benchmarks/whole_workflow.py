"""A template from its prompt to its saved picture, at full size in a real server, beside ComfyUI-GGUF.

Each pack gets a server of its own, and the run is its first: loading and compiling count. The weights are random.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from safetensors.torch import save_file

from comfy_nibble.benchmarks import companions, contest, text_files
from comfy_nibble.benchmarks.chatter import silence_comfyui
from comfy_nibble.benchmarks.load import cost
from comfy_nibble.benchmarks.whole_step import CPU, CUT, FULL, PEERS_DTYPE, SDPA, SHORT_NAMES
from comfy_nibble.commands import comfyui
from comfy_nibble.kernels import meters
from comfy_nibble.tests.support import server, small_pipeline

Workflow = dict[str, dict[str, Any]]
TEMPLATES = {"flux": "flux-dev", "wan": "wan", "qwen_image": "qwen-image"}
ENCODERS = {  # the architecture, the tensors and the tokenizer
    "flux": ("t5encoder", text_files.t5(24, 32_128), None),
    "wan": ("t5encoder", text_files.t5(24, 256_384, bias_in_each=True), "t5"),
    "qwen_image": ("qwen2vl", text_files.qwen25_vl_7b(), None),
}
STAGES = {"prompt": "text", "negative": "text", "sampler": "sampling", "decode": "VAE"}  # by the templates' nodes
REST = "loading and saving"
FRAMES = 5
DTYPE = SHORT_NAMES[PEERS_DTYPE]
OURS, PEER = "Nibble", "ComfyUI-GGUF"
DTYPES = [f"--{DTYPE}-unet", f"--{DTYPE}-vae"]
FLAGS = {OURS: DTYPES, PEER: [*DTYPES, SDPA]}  # each one's quickest: a flag that chooses an attention turns ours off


def write_models(models: Path, workflow: Workflow, family: str, sizes: dict[str, int]) -> None:
    """Under the names that the template asks for."""

    def place(folder: str, name: str) -> Path:
        (models / folder).mkdir(parents=True, exist_ok=True)
        return models / folder / name

    model = place("diffusion_models", workflow["model"]["inputs"]["model_name"])
    contest.write_model(model, family, sizes, "Q4_K_M", CPU)
    save_file(small_pipeline.filled(companions.vae(family)), place("vae", workflow["vae"]["inputs"]["vae_name"]))
    *small, large = encoder_names(workflow)
    text_files.filled(place("text_encoders", large), *ENCODERS[family])
    for name in small:
        save_file(small_pipeline.filled(companions.clip_l()), place("text_encoders", name))


def encoder_names(workflow: Workflow) -> list[str]:
    return [name for key, name in workflow["clip"]["inputs"].items() if key.startswith("name")]


def node(class_type: str, **inputs: object) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


def template(family: str, pixels: int, steps: int) -> Workflow:
    """With no negative pass, as distilled models are run."""
    path = comfyui.PACK / "example_workflows" / "api" / f"{TEMPLATES[family]}.json"
    workflow: Workflow = json.loads(path.read_text(encoding="utf-8"))
    sampler = workflow["sampler"]["inputs"]
    workflow["dtype"] = node("ModelComputeDtype", model=sampler["model"], dtype=DTYPE)
    sampler |= {"model": ["dtype", 0], "steps": steps, "cfg": 1}
    workflow["latent"]["inputs"] |= {"width": pixels, "height": pixels}
    if family == "wan":
        workflow["latent"]["inputs"]["length"] = FRAMES
    return workflow


def for_the_peer(workflow: Workflow, dequant_dtype: str) -> Workflow:
    options = {"dequant_dtype": dequant_dtype, "patch_dtype": "default", "patch_on_device": False}
    model = node("UnetLoaderGGUFAdvanced", unet_name=workflow["model"]["inputs"]["model_name"], **options)
    kind = workflow["clip"]["inputs"]["type"]
    first, *more = encoder_names(workflow)
    if more:
        clip = node("DualCLIPLoaderGGUF", clip_name1=first, clip_name2=more[0], type=kind)
    else:
        clip = node("CLIPLoaderGGUF", clip_name=first, type=kind)
    return workflow | {"model": model, "clip": clip, "vae": node("VAELoader", **workflow["vae"]["inputs"])}


async def follow(call: Any, workflow: Workflow, seconds: dict[str, float]) -> None:
    """Adds each node's time to its stage."""
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{call.url}/ws?clientId=bench") as socket:
        stage, start = REST, time.perf_counter()
        call("/prompt", {"prompt": workflow, "client_id": "bench"})
        async for message in socket:
            event = message.json()
            if event["type"] == "execution_error":
                raise SystemExit(f"{event['data']['node_type']} failed: {event['data']['exception_message']}")
            if event["type"] in ("executing", "execution_success"):
                seconds[stage] += time.perf_counter() - start
                stage, start = STAGES.get(event["data"].get("node"), REST), time.perf_counter()
            if event["type"] == "execution_success":
                return
    raise SystemExit("ComfyUI ended during the run.")


def run(base: Path, pack: str, workflow: Workflow) -> dict[str, float]:
    seconds = defaultdict[str, float](float)
    only = ["--disable-all-custom-nodes", f"--whitelist-custom-nodes={pack}"]
    with server.serving(base, *FLAGS[pack], *only, folder=OURS if pack == OURS else "unused") as call:
        _, private = cost(partial(asyncio.run, follow(call, workflow, seconds)), call.pid)
    seconds["all"] = sum(seconds.values())
    stages = ", ".join(f"{stage} {taken:.1f} s" for stage, taken in seconds.items())
    print(f"{pack}: {stages}; private memory {private / 1e9:.1f} GB more than at the start", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=TEMPLATES, default="flux", help=f"wan is the 14B, on {FRAMES} frames")
    parser.add_argument("--pixels", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--comfyui-gguf", type=Path, metavar="DIR", help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--dequant-dtype", default="target", help="the peer's; whole_step finds its best")
    parser.add_argument("--cut", action="store_true", help="a few blocks of the diffusion model only")
    options = parser.parse_args()
    family = options.family
    silence_comfyui()
    print(f"{meters.describe(CPU)}; {family} at {options.pixels} px, {options.steps} steps", flush=True)
    workflow = template(family, options.pixels, options.steps)
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        write_models(base / "models", workflow, family, FULL[family] | (CUT[family] if options.cut else {}))
        ours = run(base, OURS, workflow)
        if options.comfyui_gguf:
            (base / "custom_nodes" / PEER).symlink_to(options.comfyui_gguf.resolve(), target_is_directory=True)
            theirs = run(base, PEER, for_the_peer(workflow, options.dequant_dtype))
            print(f"Against {PEER}: " + ", ".join(f"{stage} {theirs[stage] / ours[stage]:.2f}x" for stage in ours))


if __name__ == "__main__":
    main()
