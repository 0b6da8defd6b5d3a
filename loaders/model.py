"""A GGUF or safetensors file becomes a MODEL."""

import functools
import os
from typing import Any

import comfy.sd

from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.building import diagnosis, diffusion
from comfy_nibble.loaders.building.loading import Loading
from comfy_nibble.loaders.files import dialects, kinds, open_model_file
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.origin import Loader
from comfy_nibble.ops.host.native_formats import registered_formats
from comfy_nibble.ops.host.types import ModelPatcher


def load_model(
    path: str | os.PathLike[str],
    compute: str = "auto",
    model_options: dict[str, Any] | None = None,
    disable_dynamic: bool = False,
    add_on: str | os.PathLike[str] | None = None,
) -> ModelPatcher:
    """The ModelPatcher of a diffusion model. `model_options` are those of ComfyUI's own loader, such as `dtype`.

    `add_on` is a second file with more layers for the model, such as a VACE module.
    """
    file = open_model_file(path)
    add_on_file = suitable_add_on(file, add_on) if add_on else None
    files = [file, add_on_file] if add_on_file else [file]

    with diagnosis.examining(file, kinds.DIFFUSION_MODEL):
        with Loading(files, compute) as loading:
            tensors = loading.offer(diffusion.weights(file, loading.view, add_on_file))
            names = list(tensors)  # ComfyUI empties the dictionary
            patcher: ModelPatcher | None = comfy.sd.load_diffusion_model_state_dict(
                tensors,
                model_options=(model_options or {}) | loading.options(),
                metadata=dialects.metadata(file),
                disable_dynamic=disable_dynamic,
            )
        if patcher is None:
            raise diagnosis.UnrecognisedError

        network = patcher.model.diffusion_model
        diffusion.remove_absent_connectors(file, names, network)
        diffusion.require_all_used(file, names, network, add_on_file)
        load_again = functools.partial(load_model, file.path, compute, model_options, add_on=add_on)
        loading.finish(patcher, loading.origin(Loader.MODEL, load_again, model_options))
    loading.nan_guard.watch_steps(patcher)
    return patcher


def suitable_add_on(file: ModelFile, path: str | os.PathLike[str]) -> ModelFile:
    """Opens it. Raises if the headers show that the two make no model."""
    verdict.require_readable(file, registered_formats(), kinds.DIFFUSION_MODEL)
    add_on = open_model_file(path)
    verdict.require_loadable(add_on, registered_formats(), kinds.ADD_ON)
    diffusion.require_useful(file, add_on)
    return add_on
