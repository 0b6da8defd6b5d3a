"""One step of a full-size model on a CPU, each program in a process of its own and at its best setting.

The peers are optional. stable-diffusion.cpp runs Flux, if PyPI's stable-diffusion-cpp-python is installed.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from comfy_nibble.benchmarks import companions, contest
from comfy_nibble.benchmarks.chatter import silence_comfyui
from comfy_nibble.benchmarks.load import cost
from comfy_nibble.benchmarks.targets import at_least, at_most
from comfy_nibble.commands import comfyui
from comfy_nibble.kernels import meters
from comfy_nibble.kernels.cpu import target
from comfy_nibble.tests.support.small_pipeline import hollow

ENTRANTS = Path(__file__).with_name("entrants")
CPU = torch.device("cpu")
FULL = {
    "flux": {"hidden": 3072, "context": 4096, "depth": 19, "single": 38},
    "wan": {"hidden": 5120, "ffn": 13824, "depth": 40},
    "qwen_image": {"depth": 60},
}
# A peer's settings are tried on a few blocks.
CUT = {"flux": {"depth": 1, "single": 2}, "wan": {"depth": 1}, "qwen_image": {"depth": 2}}
# With its own instructions, bfloat16's matmul is twice as quick as any in float32. Without them it is the slower.
PEERS_DTYPE = "bfloat16" if target.HAS_BFLOAT16 else "float32"
SHORT_NAMES = {"float32": "fp32", "bfloat16": "bf16"}
SDPA = "--use-pytorch-cross-attention"
SD_CPP = "stable-diffusion.cpp"
INT8 = "ComfyUI's INT8"
EARLIER = "the earlier checkout"
GOALS = {SD_CPP: 5, EARLIER: 2}  # at 1024 px; the earlier checkout is release 0.1.0
MOST_GB = 2.5
Settings = dict[str, list[str]]  # a program's command under each setting, without the model and the size


class Step(NamedTuple):
    seconds: float
    private_gb: float


def run(command: list[str], model: Path, pixels: int) -> Step:
    script, *flags = command
    with tempfile.TemporaryFile("w+") as log:
        arguments = [sys.executable, str(ENTRANTS / script), str(model), str(pixels), *flags]
        with subprocess.Popen(arguments, stdout=log, stderr=subprocess.STDOUT) as process:
            _, private = cost(process.wait, process.pid)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{script} failed:\n{output[-3000:]}")
    for line in output.splitlines():
        if "Nibble" in line:  # such as a warning that a slower route was timed
            print(f"    {line}")
    return Step(float(output.split()[-1]), private / 1e9)


def in_comfyui(family: str, pack: Path, dtype: str, *flags: str) -> list[str]:
    own = f"--family={family}", f"--comfyui={comfyui.find()}", f"--pack={pack}", f"--dtype={dtype}"
    return ["in_comfyui.py", *own, "--cpu", f"--{SHORT_NAMES[dtype]}-unet", *flags]


def comfyui_gguf_settings(family: str, pack: Path) -> Settings:
    return {
        f"{PEERS_DTYPE}, SDPA, dequant_dtype={name}": in_comfyui(
            family, pack, PEERS_DTYPE, f"--dequant-dtype={name}", SDPA
        )
        for name in ("default", "target")
    }


def int8_settings(family: str) -> Settings:
    return {
        f"{PEERS_DTYPE}, {name}": in_comfyui(family, comfyui.PACK, PEERS_DTYPE, "--by-comfyui", *flags)
        for name, flags in {"default attention": [], "SDPA": [SDPA]}.items()
    }


def sd_cpp_settings(folder: Path) -> Settings:
    """It wants a CLIP-L and a VAE beside the model. Files of zeros do."""
    command = ["in_sd_cpp.py", f"--threads={torch.get_num_threads()}"]
    for flag, model in {"clip-l": companions.clip_l(), "vae": companions.vae("flux")}.items():
        path = folder / f"{flag}.safetensors"
        hollow(path, {name: tensor.shape for name, tensor in model.state_dict().items()})
        command.append(f"--{flag}={path}")
    return {"default attention": command, "--diffusion-fa": [*command, "--diffusion-fa"]}


def best_of(settings: Settings, cut: Path, pixels: int) -> str:
    if len(settings) == 1:
        return next(iter(settings))
    return min(settings, key=lambda name: run(settings[name], cut, pixels).seconds)


def in_int8(model: Path) -> Path:
    """The same weights in ComfyUI's own INT8."""
    path = model.with_suffix(".safetensors")
    command = ["quantize", str(model), "--to=int8", "--effort=quick", f"--output={path}"]
    subprocess.run([sys.executable, str(comfyui.PACK), *command], check=True, stdout=subprocess.DEVNULL)
    return path


def peers(options: argparse.Namespace, folder: Path) -> dict[str, Settings]:
    found = {}
    if options.earlier:
        found[EARLIER] = {PEERS_DTYPE: in_comfyui(options.family, options.earlier, PEERS_DTYPE, "--compute=auto")}
    if options.comfyui_gguf:
        found["ComfyUI-GGUF"] = comfyui_gguf_settings(options.family, options.comfyui_gguf)
    if options.int8:
        found[INT8] = int8_settings(options.family)
    if options.family == "flux" and importlib.util.find_spec("stable_diffusion_cpp"):
        found[SD_CPP] = sd_cpp_settings(folder)
    return found


def compare(options: argparse.Namespace, folder: Path) -> None:
    family = options.family
    cut = folder / "cut.gguf"
    model = cut if options.cut else folder / "whole.gguf"
    for path, sizes in ({model: FULL[family]} | {cut: FULL[family] | CUT[family]}).items():
        contest.write_model(path, family, sizes, options.preset, CPU)
    is_judged = family == "flux" and options.pixels == 1024 and not options.cut

    ours = {}
    for dtype in options.dtypes:
        command = in_comfyui(family, comfyui.PACK, dtype, f"--compute={options.compute}")
        ours[dtype] = run(command, model, options.pixels)
        memory = at_most(ours[dtype].private_gb, MOST_GB if is_judged else None, " GB")
        print(f"Ours, {dtype}: {ours[dtype].seconds:.1f} s, private memory {memory}", flush=True)
    for name, settings in peers(options, folder).items():
        their_file = cache(in_int8) if name == INT8 else Path
        best = best_of(settings, their_file(cut), options.pixels)
        step = run(settings[best], their_file(model), options.pixels)
        goal = GOALS.get(name) if is_judged else None
        leads = [f"{at_least(step.seconds / own.seconds, goal)} in {dtype}" for dtype, own in ours.items()]
        print(f"Against {name} ({best}; {step.private_gb:.1f} GB): {', '.join(leads)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FULL, default="flux", help="wan is the 14B, on five frames")
    parser.add_argument("--pixels", type=int, default=1024)
    parser.add_argument("--preset", default="Q4_K", help="a GGML type, or Q4_K_M")
    parser.add_argument("--compute", default="auto")
    parser.add_argument("--dtypes", nargs="+", choices=SHORT_NAMES, default=["bfloat16", "float32"])
    parser.add_argument("--earlier", type=Path, metavar="DIR", help="a checkout of an earlier version of this pack")
    parser.add_argument("--comfyui-gguf", type=Path, metavar="DIR", help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--int8", action="store_true", help="also ComfyUI's own INT8, which takes 1 byte a weight")
    parser.add_argument("--cut", action="store_true", help="a few blocks only")
    options = parser.parse_args()
    silence_comfyui()
    print(f"{meters.describe(CPU)}; {options.family} in {options.preset} at {options.pixels} px", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
