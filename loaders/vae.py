"""A GGUF or safetensors file becomes a VAE. ComfyUI builds a VAE from its own layers, so the weights are decoded."""

import functools
import os
from pathlib import Path
from typing import Any

import comfy.sd

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.building import diagnosis, tracking
from comfy_nibble.loaders.building.loading import reload_same
from comfy_nibble.loaders.files import dialects, kinds, open_model_file, scales

_PREFIXES = ("first_stage_model.", "vae.")
_WITH_DEFAULTS = r"^vae_(scale|shift)$|^encoder\.(mean|std)$"  # of TAESD, and of Stable Cascade
# Some VAEs are published as one half. By the half's name: its modules, and the small layers that only it uses.
_HALVES = {
    "encoder": r"(taesd_)?encoder\.|quant_conv\.|conv1\.|pre_kl\.",
    "decoder": r"(taesd_)?decoder\.|post_quant_conv\.|conv2\.",
    "previewer": r"previewer\.",
}


def load_vae(path: str | os.PathLike[str]) -> Any:
    file = open_model_file(path)
    prefix = next((p for p in _PREFIXES if all(name.startswith(p) for name in file.tensors)), "")
    with diagnosis.loading(file, kinds.VAE), tracking.Tracking(file) as loading:
        tensors = loading.read(file, {name.removeprefix(prefix): tensor for name, tensor in file.tensors.items()})
        scales.widen_all(file, tensors)  # ComfyUI reshapes some weights, and would leave their scales behind
        vae = comfy.sd.VAE(sd=loading.offer(tensors), metadata=dialects.metadata(file))
        if vae.first_stage_model is None:
            raise diagnosis.UnrecognisedError
        finish(loading, vae, functools.partial(_patcher, file.path))
    return vae


def _patcher(path: Path, disable_dynamic: bool = False) -> Any:
    return load_vae(path).patcher


def finish(loading: tracking.Tracking, vae: Any, reload: Any) -> None:
    model, optional = vae.first_stage_model, [_WITH_DEFAULTS]
    for name, module in model.named_children():
        half = name.removeprefix("taesd_")
        if half in _HALVES and loading.supplied_any(model) and not loading.supplied_any(module):
            optional.append(f"^({_HALVES[half]})")
            for part in module.modules():
                part.register_forward_pre_hook(functools.partial(_refuse, loading.path, half))
    loading.require_complete(model, "|".join(optional))
    vae.patcher.cached_patcher_init = reload_same, (reload, loading.fingerprints)


def _refuse(path: Path, half: str, *_: Any) -> None:
    raise ModelFileError(path, f"holds half a VAE: it has no {half}. Load the whole VAE for this step.")
