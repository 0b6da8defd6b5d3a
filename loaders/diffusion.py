"""A diffusion model's file, from any producer, as the state dict that ComfyUI detects."""

import comfy.model_detection
import comfy.quant_ops
from torch import Tensor

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import diagnosis, dialects, diffusers_names, scales
from comfy_nibble.loaders.stored import ModelFile, StoredTensor, View, listed


def weights(file: ModelFile, view: View = StoredTensor.raw, add_on: ModelFile | None = None) -> dict[str, Tensor]:
    """Plain and GGML tensors, which are views of the files unless their rows had to be joined or scaled."""
    diagnosis.require_config(file)
    state_dict = _read(file, view)
    if add_on:
        layers = {name.rpartition(".")[0] for name in state_dict}
        state_dict |= {name: t for name, t in _read(add_on, view).items() if name.rpartition(".")[0] not in layers}
    try:
        if comfy.model_detection.detect_unet_config(state_dict, "", dialects.metadata(file)) is not None:
            return state_dict
        if "conv_in.weight" in state_dict:  # ComfyUI renames a diffusers UNet's weights, and leaves their scales behind
            scales.widen_all(file, state_dict)
        return diffusers_names.translated(file, state_dict) or state_dict
    except NibbleError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise diagnosis.undetected(file, error) from error  # detection trusts the names and shapes that it meets


def _read(file: ModelFile, view: View) -> dict[str, Tensor]:
    state_dict = scales.read(file, dialects.diffusion_tensors(file) | dialects.flags(file), view)
    require_known_formats(file, state_dict)
    return state_dict


def require_known_formats(file: ModelFile, state_dict: dict[str, Tensor]) -> None:
    used = {scales.marker_in(note)["format"] for name, note in state_dict.items() if name.endswith(".comfy_quant")}
    if unknown := sorted(used - set(comfy.quant_ops.QUANT_ALGOS)):
        raise ModelFileError(
            file.path,
            f"is quantized as {listed(unknown)}, which needs a newer ComfyUI. Update it, or use another file.",
        )
