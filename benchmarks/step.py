"""Whole sampling steps in ComfyUI at real widths: our routes beside the dense model, the peer, and native INT8.

On a CPU the models have few blocks; on a GPU, Flux has all of its own.
"""

import argparse
import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_nibble.benchmarks.targets import at_least, at_most
from comfy_nibble.commands import comfyui
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.measure import layers, meters, peer

DEVICE = meters.default_device()
ON_CPU = DEVICE.type == "cpu"
SIZES = {
    "flux": {"hidden": 3072, "context": 4096, "depth": 1 if ON_CPU else 19, "single": 2 if ON_CPU else 38},
    "wan": {"hidden": 1536, "depth": 4 if ON_CPU else 30},
    "qwen_image": {"depth": 1 if ON_CPU else 20},
}
# Tokens: the prompt's, and the side of the latent. 1536 and 4608 are Flux at 512 and 1024 pixels.
INPUTS = {80: (16, 16), 1028: (128, 60), 1536: (512, 64), 4100: (256, 124), 4608: (512, 128)}
# What the published Q4_K_M files store in another type than Q4_K.
Q4_K_M = {r"\.(v|to_v|add_v_proj)\.weight": "Q6_K", r"\.qkv\.weight": "Q5_K", r"\.(ffn\.2|net\.2)\.weight": "Q6_K"}
LORA_RANK = 32
Step = Callable[[], object]


def type_of(key: str, shape: torch.Size, preset: str) -> str:
    if len(shape) != 2 or "blocks." not in key or not key.endswith(".weight"):
        return "F32" if len(shape) != 2 else "BF16"
    if preset != "Q4_K_M":
        return preset
    return next((name for pattern, name in Q4_K_M.items() if re.search(pattern, key)), "Q4_K")


def write_model(path: Path, family: str, preset: str) -> tuple[dict[str, Packed], dict[str, Tensor]]:
    """The file's quantized matrices, and its other tensors."""
    from comfy_nibble.tests import tiny_models

    writer, matrices, others = gguf.GGUFWriter(path, family), {}, {}
    for key, shape in tiny_models.shapes(family, **SIZES[family]).items():
        name = type_of(key, shape, preset)
        if name == "F32":
            others[key] = layers.noise(*shape) * 0.02 + (len(shape) == 1 and not key.endswith("bias"))
            writer.add_tensor(key, others[key].numpy())
            continue
        weight = layers.random_weight(FORMATS[name], shape[0], shape[1], torch.device("cpu"))
        writer.add_tensor(key, weight.blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[name])
        if name == "BF16":
            others[key] = routes.decode(weight, torch.bfloat16)
        else:
            matrices[key] = weight._replace(blocks=weight.blocks.to(DEVICE))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return matrices, others


def native_int8(matrices: dict[str, Packed]) -> dict[str, Tensor]:
    """ComfyUI's own rotated INT8 form of the same weights."""
    from comfy.quant_ops import QuantizedTensor

    marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()
    tensors: dict[str, Tensor] = {}
    for key, weight in matrices.items():
        dense = routes.decode(weight, torch.float32)
        quantized = QuantizedTensor.from_float(dense, "TensorWiseINT8Layout", per_channel=True, convrot=True)
        tensors |= {name: tensor.cpu() for name, tensor in quantized.state_dict(key).items()}
        tensors[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    return tensors


def with_loras(model: Any, matrices: dict[str, Packed], count: int) -> Any:
    import comfy.sd

    for _ in range(count):
        file = {}
        for key, weight in matrices.items():
            name, (outputs, columns) = "diffusion_model." + key.removesuffix(".weight"), weight.shape
            file[name + ".lora_up.weight"] = (layers.noise(outputs, LORA_RANK) / 100).half()
            file[name + ".lora_down.weight"] = (layers.noise(LORA_RANK, columns) / 100).half()
        model = comfy.sd.load_lora_for_models(model, None, file, 0.8, 0)[0]
    return model


@contextlib.contextmanager
def as_the_peer(dense: Any, matrices: dict[str, Packed], patches: dict[str, Any]) -> Iterator[None]:
    """Each quantized layer decodes its weight and merges its LoRAs on each call, as in ComfyUI-GGUF."""
    import comfy.lora

    def forward(key: str, layer: Any, x: Tensor) -> Tensor:
        weight = peer.decode(matrices[key], x.dtype)
        weight = comfy.lora.calculate_weight(patches.get("diffusion_model." + key, []), weight, key, x.dtype)
        return F.linear(x, weight, layer.bias)

    replaced = {key: dense.model.diffusion_model.get_submodule(key.removesuffix(".weight")) for key in matrices}
    for key, layer in replaced.items():
        layer.forward = partial(forward, key, layer)
    yield
    for layer in replaced.values():
        del layer.forward


def report(label: str, t: dict[str, float], goals: dict[tuple[str, str], float]) -> None:
    """A goal is the least speed against another model, or the most that LoRAs may cost."""
    print(label + ("" if ON_CPU else f"; seconds: { ({name: round(s, 4) for name, s in t.items()}) }"))
    for ours in (name for name in ("exact", "auto", "fast") if name in t):
        others = [name for name in ("dense", "peer", "int8") if name in t]
        figures = [f"{at_least(t[other] / t[ours], goals.get((ours, other)))} {other}" for other in others]
        if (lora := f"{ours}+loras") in t:
            cost = at_most(100 * (t[lora] / t[ours] - 1), goals.get((ours, "cost")), "%")
            figures.append(
                f"3 LoRAs cost {cost}, {at_least(t['peer+loras'] / t[lora], goals.get((lora, 'peer')))} peer"
            )
        print(f"    {ours:6}" + ", ".join(figures), flush=True)


def goals_for(family: str, preset: str, dtype: str, tokens: int) -> dict[tuple[str, str], float]:
    goals: dict[tuple[str, str], float] = {("exact", "cost"): 6, ("auto", "cost"): 25} if family == "flux" else {}
    is_q4 = preset.startswith("Q4_K")
    if not ON_CPU:
        if family == "flux" and is_q4:
            goals |= {("auto", "peer"): 3 if tokens < 2000 else 2, ("auto", "int8"): round(1 / 1.1, 3)}
            goals |= {("exact", "dense"): round(1 / 1.1, 3)} if tokens > 2000 else {}
    elif dtype == "float32":
        goals |= {("exact", "dense"): round(1 / 1.05, 3)} if tokens == 1028 else {}
        goals |= {("auto", "dense"): 2} if is_q4 else {}
        if is_q4 and tokens < 2000:
            goals |= {("auto", "peer"): 5 if tokens < 100 else 2.5, ("auto+loras", "peer"): 8 if tokens < 100 else 3}
    elif is_q4 and tokens == 1028:
        goals |= {("auto", "peer"): 2}
    return goals


def run(options: argparse.Namespace, family: str, preset: str, dtype_name: str, path: Path) -> None:
    import comfy.model_management

    from comfy_nibble.loaders.model import load_model
    from comfy_nibble.tests import tiny_models

    dtype, (matrices, others) = getattr(torch, dtype_name), write_model(path, family, preset)
    decoded = {key: routes.decode(weight, dtype).cpu() for key, weight in matrices.items()}
    models = {"dense": tiny_models.load_dense(others | decoded, dtype=dtype)}
    del decoded
    models |= {compute: load_model(path, compute, {"dtype": dtype}) for compute in options.compute}
    if options.loras:
        for compute in options.compute:
            models[f"{compute}+loras"] = with_loras(load_model(path, compute, {"dtype": dtype}), matrices, 3)
    if options.int8:
        models["int8"] = tiny_models.load_dense(others | native_int8(matrices), dtype=dtype)
    for model in models.values():
        if (model.model.manual_cast_dtype or model.model.get_dtype()) != dtype:  # a CPU would compute in float32
            model.add_object_patch("manual_cast_dtype", dtype)
    steps = 1 if ON_CPU else 4
    for tokens in options.tokens:
        text, side = INPUTS[tokens]
        prompt = tiny_models.conditioning(family, tokens=text, **SIZES[family])
        sample = partial(tiny_models.sample, cond=prompt, empty=tiny_models.latent(family, side), steps=steps)

        def sample_as_the_peer(patches: dict[str, Any], sample: Any = sample) -> None:
            with as_the_peer(models["dense"], matrices, patches):
                sample(models["dense"])

        runs: dict[str, Step] = {name: partial(sample, model) for name, model in models.items()}
        runs["peer"] = partial(sample_as_the_peer, {})
        if options.loras:
            runs["peer+loras"] = partial(sample_as_the_peer, models[f"{options.compute[0]}+loras"].patches)
        times = meters.seconds(runs, DEVICE, options.rounds or (5 if tokens < 100 else 3))
        label = f"{family} {preset} {dtype_name}, {tokens} tokens"
        report(label, {name: s / steps for name, s in times.items()}, goals_for(family, preset, dtype_name, tokens))
    if "int8" in models and "auto" in models:
        share = models["auto"].model_size() / models["int8"].model_size()
        print(f"    memory of auto, against int8: {at_most(share, 0.6 if preset.startswith('Q4_K') else None)}")
    comfy.model_management.unload_all_models()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--presets", nargs="+", default=["Q4_K", "Q4_K_M"], help="GGML types, or Q4_K_M")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"] if ON_CPU else ["bfloat16"])
    parser.add_argument("--tokens", nargs="+", type=int, choices=INPUTS, default=[80, 1028] if ON_CPU else [1536, 4608])
    parser.add_argument("--compute", nargs="+", default=["exact", "auto"])
    parser.add_argument("--loras", action="store_true", help="also with three LoRAs on every quantized layer")
    parser.add_argument("--int8", action="store_true", default=not ON_CPU, help="also ComfyUI's native INT8")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    comfyui.make_importable()
    logging.disable(logging.WARNING)
    meters.warm_heap()
    print(meters.describe(DEVICE), "- figures are speeds against the model named after them")
    for family in options.families:
        for preset in options.presets:
            for dtype in options.dtypes:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
                    run(options, family, preset, dtype, Path(folder, "model.gguf"))


if __name__ == "__main__":
    main()
