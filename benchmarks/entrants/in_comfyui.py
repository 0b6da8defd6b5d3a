"""Prints the seconds of one step in ComfyUI, by a checkout of this pack, by ComfyUI-GGUF or by ComfyUI alone.

It is run as a script, and imports nothing of this checkout, so that it can load another.
"""

import argparse
import importlib.util
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch

# The prompt's tokens and width, and the latent's frames. 256 tokens are what stable-diffusion.cpp gives Flux.
INPUTS = {"flux": (256, 4096, ()), "wan": (512, 4096, (2,)), "qwen_image": (128, 3584, (1,))}
WARM_UP_PIXELS = 128


def start_comfyui(folder: Path, flags: list[str]) -> None:
    sys.path.insert(0, str(folder))
    sys.argv[1:] = flags
    import comfy.options

    comfy.options.enable_args_parsing()


def by_nibble(pack: Path, model: Path, compute: str) -> Any:
    runpy.run_path(str(pack / "__init__.py"))
    from comfy_nibble.loaders.model import load_model

    return load_model(model, compute)


def by_comfyui_gguf(pack: Path, model: Path, dequant_dtype: str) -> Any:
    import folder_paths

    folder_paths.add_model_folder_path("diffusion_models", str(model.parent))
    spec = importlib.util.spec_from_file_location("comfyui_gguf", pack / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.NODE_CLASS_MAPPINGS["UnetLoaderGGUFAdvanced"]().load_unet(model.name, dequant_dtype)[0]


def by_comfyui(model: Path) -> Any:
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(model))


def step_seconds(model: Any, family: str, pixels: int) -> float:
    import comfy.sample

    torch.manual_seed(0)
    tokens, width, frames = INPUTS[family]
    prompt = [[torch.randn(1, tokens, width), {"pooled_output": torch.randn(1, 768), "guidance": 3.5}]]
    noise = torch.randn(1, 16, *frames, pixels // 8, pixels // 8)
    start = time.perf_counter()
    latent = comfy.sample.sample(
        model, noise, 1, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise), disable_pbar=True
    )
    assert latent.isfinite().all()  # which also waits for a GPU
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags go to ComfyUI.")
    parser.add_argument("model", type=Path)
    parser.add_argument("pixels", type=int)
    parser.add_argument("--family", choices=INPUTS, required=True)
    parser.add_argument("--comfyui", type=Path, required=True)
    parser.add_argument("--pack", type=Path, required=True)
    parser.add_argument("--dtype", required=True)
    loader = parser.add_mutually_exclusive_group(required=True)
    loader.add_argument("--compute")
    loader.add_argument("--dequant-dtype")
    loader.add_argument("--by-comfyui", action="store_true")
    options, flags = parser.parse_known_args()
    start_comfyui(options.comfyui, flags)
    with torch.inference_mode():
        if options.compute:
            model = by_nibble(options.pack, options.model, options.compute)
        elif options.by_comfyui:
            model = by_comfyui(options.model)
        else:
            model = by_comfyui_gguf(options.pack, options.model, options.dequant_dtype)
        model.add_object_patch("manual_cast_dtype", getattr(torch, options.dtype))
        step_seconds(model, options.family, WARM_UP_PIXELS)
        print(step_seconds(model, options.family, options.pixels))


if __name__ == "__main__":
    main()
