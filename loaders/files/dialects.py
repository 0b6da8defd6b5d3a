"""Names and shapes in diffusion files, whoever converted them. Needs no ComfyUI.

The built model's shapes have the last word (see `Loading`). Only what its detection reads is repaired here.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import file_names
from comfy_nibble.loaders.files import model_file
from comfy_nibble.loaders.files.model_file import MappedFile, ModelFile, StoredTensor

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.", "model.")
_PIPELINE_PREFIXES = ("transformer.", "unet.")  # also names inside some models, so they count only on every tensor
_OTHER_COMPONENTS = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.embedders.")
# These stand outside any prefix, and are all that tells ComfyUI how an SDXL must be sampled.
FLAGS = ("v_pred", "ztsnr", "edm_mean", "edm_std", "edm_vpred.sigma_max", "edm_vpred.sigma_min")

# ggml cannot tell [1, a, b] from [a, b]. These have no bias to show it.
_RANKS = {"pos_embed": 3, "positional_encoding": 3, "emb_pos": 3, "txtfusion.projector.weight": 2}
_BLOCK = re.compile(r"(?:blocks|layers|refiner)\.(\d{1,4})(?=\.[^.]+\.)")


def diffusion_tensors(file: ModelFile) -> dict[str, StoredTensor]:
    """The diffusion model's tensors alone, without a prefix."""
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_OTHER_COMPONENTS)}
    while prefix := _prefix(tensors):  # stable-diffusion.cpp adds its own to the one that was there
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return with_true_ranks(tensors) if file.container == "GGUF" else tensors


def flags(file: ModelFile) -> dict[str, StoredTensor]:
    return {name: file.tensors[name] for name in FLAGS if name in file.tensors}


def _prefix(names: Collection[str]) -> str:
    common = (prefix for prefix in _PREFIXES if sum(name.startswith(prefix) for name in names) > 5)
    total = (prefix for prefix in _PIPELINE_PREFIXES if names and all(name.startswith(prefix) for name in names))
    return next(common, "") or next(total, "")


def with_true_ranks(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Undoes ggml's limits: at most four dimensions, of which leading ones of size 1 are not written."""
    shapes = {name: _true_shape(name, tensors) for name in tensors}
    if any(len(shape) > len(tensors[name].shape) == 4 for name, shape in shapes.items()):
        shapes = {name: _folded_cube(name, tensors) or shape for name, shape in shapes.items()}
    return {name: tensor.reshaped(shapes[name]) for name, tensor in tensors.items()}


def _folded_cube(name: str, tensors: dict[str, StoredTensor]) -> tuple[int, ...] | None:
    """A folded 3x3x3 kernel with three outputs looks like a transposed convolution, until the file has other folds."""
    shape = tensors[name].shape
    bias = tensors.get(name.removesuffix("weight") + "bias")
    if not name.endswith(".weight") or not bias or shape[1:] != (bias.numel,) * 3:
        return None
    inputs, rest = divmod(shape[0], bias.numel or 1)
    return (bias.numel, inputs, *shape[1:]) if inputs > 1 and not rest else None


def _true_shape(name: str, tensors: dict[str, StoredTensor]) -> tuple[int, ...]:
    shape = tensors[name].shape
    for ending, rank in _RANKS.items():
        if f".{name}".endswith(f".{ending}") and len(shape) == rank - 1:
            return 1, *shape
    layer, _, leaf = name.rpartition(".")
    if leaf != "weight" or not shape:
        return shape
    if layer.endswith((".proj_in", ".proj_out")) and shape[2:] == (1, 1):
        keys = tensors.get(f"{layer.rpartition('.')[0]}.transformer_blocks.0.attn2.to_k.weight")
        if keys and keys.shape[-1:] != (768,):  # only SD 1 has convolutions here; stable-diffusion.cpp gives all some
            return shape[:2]
    bias = tensors.get(f"{layer}.bias")
    outputs = bias.numel if bias else 0
    if not outputs or outputs in shape[:2]:  # a transposed convolution has its outputs second
        return shape
    if len(shape) == 4 and shape[0] % outputs == 0:
        return outputs, shape[0] // outputs, *shape[1:]
    return (1, *shape) if outputs == 1 else shape


def metadata(file: ModelFile) -> dict[str, str]:
    """For ComfyUI's detection. A `config` in a file beside the model replaces the one inside it."""
    path = file_names.config_path(file.path)
    if not os.path.exists(path):
        return file.strings
    try:
        config = json.loads(MappedFile(path).data[: model_file.MAX_HEADER_BYTES])
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("transformer", config.get("vae")), dict):
        raise ModelFileError(path, 'is not a JSON object with a "transformer" or "vae" object. Correct or remove it.')
    return file.strings | {"config": json.dumps(config)}


def missing_parts(given: Collection[str], used: Collection[str] = ()) -> list[str]:
    """What must be absent, to judge by the tensors that were left over.

    Detection counts blocks up to the first gap, and leaves out a whole embedder if one weight is not there.
    """
    built = _block_numbers(used)
    missing = [
        f"{stack}{number}"
        for stack, numbers in _block_numbers(given).items()
        if max(numbers) not in built[stack]
        for number in range(max(numbers))
        if number not in numbers
    ]
    layers = {name.rpartition(".")[0] for name in given if name.endswith((".weight", ".weight_v", ".scale", ".gamma"))}
    alone = (name.removesuffix(".bias") for name in given if name.endswith(".bias") and name not in used)
    # A numbered member of a sequence may be an activation that has only a bias.
    return missing + [f"{layer}.weight" for layer in alone if layer not in layers and not layer[-1:].isdigit()]


def _block_numbers(names: Iterable[str]) -> dict[str, set[int]]:
    numbers = defaultdict(set)
    for name in names:
        for match in _BLOCK.finditer(name):
            numbers[name[: match.start(1)]].add(int(match[1]))
    return numbers
