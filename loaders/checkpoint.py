"""A GGUF or safetensors file that holds a whole pipeline becomes a MODEL, a CLIP and a VAE."""

import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.sd
from torch import Tensor

from comfy_nibble.loaders import vae
from comfy_nibble.loaders.building import diagnosis, diffusion, nan_guard
from comfy_nibble.loaders.files import dialects, kinds, open_model_file
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.text import tokenizers
from comfy_nibble.loaders.text.clip_building import TextLoading

PARTS = ("model", "clip", "vae")
_PREFIX = "model.diffusion_model."


def load_checkpoint(
    path: str | os.PathLike[str],
    compute: str = "auto",
    embedding_directory: Any = None,
    parts: Collection[str] = PARTS,
    disable_dynamic: bool = False,
) -> tuple[Any, Any, Any]:
    """As in ComfyUI, a file without a text encoder gives None, and one without a VAE gives a VAE that says so."""
    file = open_model_file(path)
    reload = functools.partial(_patcher, file.path, compute, embedding_directory)
    with diagnosis.loading(file, kinds.CHECKPOINT):
        with TextLoading(file, compute) as loading:
            denoiser, metadata = diffusion.weights(file, loading.view), dialects.metadata(file)
            if not comfy.model_detection.model_config_from_unet(dict(denoiser), "", metadata=metadata):
                # ComfyUI would try it as a bare model too, but without our layers.
                return load_model(file.path, compute), None, comfy.sd.VAE(sd={})
            model, clip, autoencoder, _ = comfy.sd.load_state_dict_guess_config(
                loading.offer(_pipeline(file, denoiser, loading)),
                embedding_directory=embedding_directory,
                model_options=loading.options(),
                te_model_options=loading.text_options(),
                metadata=metadata,
                disable_dynamic=disable_dynamic,
                **{f"output_{part}": part in parts for part in PARTS},
            )
        if model is not None:
            loading.finish(model, functools.partial(reload, "model"))
            diagnosis.require_all_of(file, list(denoiser), model.model.diffusion_model)
            nan_guard.watch_steps(model, loading.fingerprints)
        if clip is not None:
            loading.finish_clip(clip, functools.partial(reload, "clip"))
        if autoencoder is not None and autoencoder.first_stage_model is not None:
            vae.finish(loading, autoencoder, functools.partial(reload, "vae"))
    return model, clip, autoencoder


def _pipeline(file: ModelFile, denoiser: dict[str, Tensor], loading: TextLoading) -> dict[str, Tensor]:
    """The rest includes conditioners, which ComfyUI reads to build the model."""
    own = {tensor.name for tensor in dialects.diffusion_tensors(file).values()}
    rest = loading.read(file, {name: tensor for name, tensor in file.tensors.items() if name not in own})
    prefix = comfy.model_detection.unet_prefix_from_state_dict(denoiser) and _PREFIX  # SAM 3 has none
    model = {name if name in dialects.FLAGS else prefix + name: tensor for name, tensor in denoiser.items()}
    return tokenizers.as_bytes(rest) | model


def _patcher(path: Path, compute: str, embedding_directory: Any, part: str, disable_dynamic: bool = False) -> Any:
    loaded = load_checkpoint(path, compute, embedding_directory, [part], disable_dynamic)[PARTS.index(part)]
    return loaded if part == "model" else loaded.patcher
