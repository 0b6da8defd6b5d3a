"""A diffusion model's file, from any producer, as the state dict that ComfyUI detects."""

import comfy.model_detection
from torch import Tensor

from comfy_nibble.loaders.building import diffusers_names
from comfy_nibble.loaders.files import dialects, scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor, View


def weights(file: ModelFile, view: View = StoredTensor.raw, add_on: ModelFile | None = None) -> dict[str, Tensor]:
    """Plain and GGML tensors, which are views of the files unless their rows had to be joined or scaled."""
    state_dict = _read(file, view)
    if add_on:
        layers = {name.rpartition(".")[0] for name in state_dict}
        state_dict |= {name: t for name, t in _read(add_on, view).items() if name.rpartition(".")[0] not in layers}
    if comfy.model_detection.detect_unet_config(state_dict, "", dialects.metadata(file)) is not None:
        return state_dict
    if "conv_in.weight" in state_dict:  # ComfyUI renames a diffusers UNet's weights, and leaves their scales behind
        scales.widen_all(file, state_dict)
    return diffusers_names.translated(file, state_dict) or state_dict


def _read(file: ModelFile, view: View) -> dict[str, Tensor]:
    return scales.read(file, dialects.diffusion_tensors(file) | dialects.flags(file), view)
