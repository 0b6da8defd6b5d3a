"""A GGUF or safetensors file becomes a MODEL."""

import functools
import os
from typing import Any

import comfy.quant_ops
import comfy.sd

from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.building import diagnosis, diffusion, nan_guard
from comfy_nibble.loaders.building.lazy_decoding import carried
from comfy_nibble.loaders.building.loading import Loading
from comfy_nibble.loaders.files import dialects, kinds, open_model_file


def load_model(
    path: str | os.PathLike[str],
    compute: str = "auto",
    model_options: dict[str, Any] | None = None,
    disable_dynamic: bool = False,
    add_on: str | os.PathLike[str] | None = None,
) -> Any:
    """The ModelPatcher of a diffusion model. `model_options` are those of ComfyUI's own loader, such as `dtype`.

    `add_on` is a second file with more layers for the model, such as a VACE module.
    """
    file, extra = open_model_file(path), open_model_file(add_on) if add_on else None
    if extra:
        verdict.require_loadable(extra, comfy.quant_ops.QUANT_ALGOS, kinds.ADD_ON)
    with diagnosis.loading(file, kinds.DIFFUSION_MODEL):
        with Loading([file, extra] if extra else file, compute) as loading:
            tensors = carried(diffusion.weights(file, loading.view, extra))
            names = list(tensors)
            options, metadata = (model_options or {}) | loading.options(), dialects.metadata(file)
            patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata, disable_dynamic)
        if patcher is None:
            raise diagnosis.UnrecognisedError
        diagnosis.remove_absent_connectors(file, names, patcher.model.diffusion_model)
        diagnosis.require_all_of(file, names, patcher.model.diffusion_model, extra)
        loading.finish(patcher, functools.partial(load_model, file.path, compute, model_options, add_on=add_on))
    nan_guard.watch_steps(patcher, loading.fingerprints)
    return patcher
