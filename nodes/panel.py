"""What a node shows before anything runs: what its files are, whether they fit, and what quantizing would give."""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management
import comfy.quant_ops
import torch

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders import inspection, verdict
from comfy_nibble.loaders.files import dialects, kinds, open_model_file
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.files.opening import cache_key
from comfy_nibble.loaders.text import pickles
from comfy_nibble.nodes import folders
from comfy_nibble.quantize import families, plans, presets, recipes, sources
from comfy_nibble.units import as_size

# The inputs that name a model's files, in our loaders and in ComfyUI's, with the kind of file that each takes.
_WANTED = {
    **dict.fromkeys(("model_name", "unet_name"), kinds.DIFFUSION_MODEL),
    "add_on": kinds.ADD_ON,
    **dict.fromkeys(("name1", "name2", "name3", "name4"), kinds.TEXT_ENCODER),
    "ckpt_name": kinds.CHECKPOINT,
    "vae_name": kinds.VAE,
    "control_net_name": kinds.CONTROLNET,
}


class Choice(NamedTuple):
    folder: str
    name: str
    wanted: kinds.Kind | None = None  # None if the node takes any kind


class Facts(NamedTuple):
    line: str
    size: int


def summary(inputs: dict[str, str]) -> list[str]:
    """`inputs` are a node's values, with those of the loader and the recipe that it is linked to."""
    named = [(inputs[key], kind) for key, kind in _WANTED.items() if inputs.get(key, "none") != "none"]
    chosen = [Choice(kind.folder or "", name, kind) for name, kind in named]
    if "source" in inputs:
        chosen = [Choice(*folders.split(inputs["source"] or "diffusion_models/"))]
    if "vae_name" in inputs and inputs["vae_name"] in folders.vaes_of_comfyui():
        return ["Loaded by ComfyUI's own VAE loader"]
    chain = tuple(inputs[key] for key in ("quantize", "preset") if inputs.get(key, "none") != "none")
    lines, total, on_load = [], 0, inputs.get("quantize", "none") != "none"
    for folder, name, wanted in chosen:
        if not name:
            raise NibbleError(f"No file is chosen. Put one in models/{folder} and press R.")
        if folder == "text_encoders" and name in folders.pickled_encoders():
            pickles.require_whole(path := folders.path(folder, name))
            total += (size := path.stat().st_size)
            lines.append(f"PyTorch file · {as_size(size)}")
            continue
        if name not in folders.names(folder):  # so that nothing outside the model folders is ever opened
            raise NibbleError(f"{name} is not in models/{folder}. Put it there and press R, or choose another file.")
        path = folders.path(folder, name)
        line, size = _facts(path, cache_key(path), wanted)
        lines.append(line)
        if chain:
            whole, model = _planned_sizes(path, cache_key(path), chain, inputs.get("rules", ""), on_load)
            planned = model if "preset" in inputs and "source" not in inputs else whole  # a MODEL has no VAE or text
            lines.append(f"As {chain[-1]}: about {as_size(planned)}" if planned else f"As {chain[-1]}: no smaller")
            size = planned or size
        total += size
    if float(inputs.get("target_size_gb", 0)) and lines:
        total = int(float(inputs["target_size_gb"]) * 1e9)
        lines[-1] = f"To the recipe's size: at most {as_size(total)}"
    device = torch.device("cpu") if inputs.get("device") == "cpu" else comfy.model_management.get_torch_device()
    return [*lines, fit(total, device)] if lines else []


def fit(size: int, device: torch.device) -> str:
    """Of the weights alone, beside the room that ComfyUI keeps for any run."""
    memory, room = (
        comfy.model_management.get_total_memory(device),
        comfy.model_management.maximum_vram_for_weights(device),
    )
    if device.type == "cpu":
        return f"Runs on the CPU; {'fits in' if size <= room else 'too large for'} {memory / 2**30:.0f} GB of RAM"
    if size <= room:
        return f"Fits this GPU ({memory / 2**30:.0f} GB)"
    rest = "" if device.type == "mps" else f": {as_size(size - max(room, 0))} will stream from RAM"
    return f"Too large for this GPU ({memory / 2**30:.0f} GB){rest}"


@functools.lru_cache(maxsize=256)
def _facts(path: Path, _cache_key: Any, wanted: kinds.Kind | None) -> Facts:
    file = open_model_file(path)
    verdict.require_loadable(file, comfy.quant_ops.QUANT_ALGOS, wanted)
    found, kind = inspection.describe(file), kinds.kind_of(file)
    size = found["memory"]["weights"]
    bits = [f"{found['bits_per_weight']:.1f} bits"] if found["bits_per_weight"] else []
    return Facts(" · ".join([_family(file, kind), _main_types(found["types"], size), *bits, as_size(size)]), size)


def _family(file: ModelFile, kind: kinds.Kind) -> str:
    if kind is kinds.TEXT_ENCODER:
        family = families.family_of(file.tensors, families.TEXT)
    elif kind in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.ADD_ON):
        family = families.family_of(dialects.diffusion_tensors(file), families.DIFFUSION)
    else:
        return kind.name
    is_vague = not family.sign or family.name == "language model"
    return (is_vague and file.strings.get("general.architecture", "")[:32]) or (
        family.name if family.sign else kind.name
    )


def _main_types(types: list[dict[str, Any]], size: int) -> str:
    """`types` has the largest first."""
    return " + ".join(row["type"] for place, row in enumerate(types[:3]) if not place or row["bytes"] > size / 8)


@functools.lru_cache(maxsize=256)
def _planned_sizes(path: Path, _cache_key: Any, chain: tuple[str, ...], rules: str, on_load: bool) -> tuple[int, int]:
    """Of the file and of its main model, after each preset in turn. 0 if nothing changes.

    The first preset is a loader's if `on_load`, and the last has the rules.
    """
    source, sizes = sources.of_file(open_model_file(path)), dict[str, int]()
    for number, preset in enumerate(map(presets.preset_named, chain), 1):
        with contextlib.suppress(plans.NothingToQuantizeError):
            recipe = recipes.parse(rules if number == len(chain) else "")
            plan = plans.on_load(source, preset) if on_load and number == 1 else plans.make(source, preset, recipe)
            # A tensor that is already smaller is left alone.
            sizes = {step.weight.name: min(step.size, sizes.get(step.weight.name, step.size)) for step in plan.steps}
    return sum(sizes.values()), sum(sizes.get(weight.name, 0) for weight in source.weights if weight.inner)
