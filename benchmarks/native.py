"""Native FP8 and INT8 files through our loader and through ComfyUI's."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import comfy.model_management
import comfy.ops
import comfy.sd
import safetensors.torch
import torch

from comfy_nibble.benchmarks.chatter import silence_comfyui
from comfy_nibble.benchmarks.targets import at_most
from comfy_nibble.kernels import meters
from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import host_models, tiny_models

DEVICE = comfy.model_management.get_torch_device()
ON_CPU = DEVICE.type == "cpu"
SIZES = {"hidden": 1024, "depth": 1, "single": 2} if ON_CPU else {"hidden": 3072, "depth": 2, "single": 4}
INPUTS = {80: (16, 16), 1028: (128, 60)} if ON_CPU else {1536: (512, 64), 4608: (512, 128)}
KINDS = ("unscaled FP8", "float8_e4m3fn", "int8_tensorwise")


def compare(path: Path, kind: str, rounds: int) -> None:
    tensors = tiny_models.state_dict("flux", dtype=torch.bfloat16, **SIZES)
    if kind == "unscaled FP8":
        safetensors.torch.save_file({key: value.to(torch.float8_e4m3fn) for key, value in tensors.items()}, path)
    else:
        host_models.write_native(path, tensors, kind)
    models = {"ours": load_model(path), "theirs": comfy.sd.load_diffusion_model(str(path))}
    for tokens, (text, side) in INPUTS.items():
        inputs = tiny_models.conditioning("flux", tokens=text), tiny_models.latent("flux", side)
        runs = {name: partial(tiny_models.sample, m, *inputs, steps=1 if ON_CPU else 8) for name, m in models.items()}
        t = meters.seconds(runs, DEVICE, rounds)
        print(f"{kind:16}{tokens:5} tokens: {at_most(t['ours'] / t['theirs'], 1.05)} ComfyUI's time", flush=True)
    comfy.model_management.unload_all_models()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    silence_comfyui()
    meters.warm_heap()
    print(meters.describe(DEVICE))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
        for number, kind in enumerate(options.kinds):
            compare(Path(folder, f"{number}.safetensors"), kind, options.rounds)


if __name__ == "__main__":
    main()
