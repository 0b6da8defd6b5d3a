"""A GGUF or safetensors file becomes a MODEL."""

import functools
import os
from typing import Any

import comfy.sd

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders import diagnosis, diffusion
from comfy_nibble.loaders.carrier import carried
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.host import Loading


def load_model(
    path: str | os.PathLike[str],
    compute: str = "auto",
    model_options: dict[str, Any] | None = None,
    disable_dynamic: bool = False,
) -> Any:
    """The ModelPatcher of a diffusion model. `model_options` are those of ComfyUI's own loader, such as `dtype`."""
    file = open_model_file(path)
    with Loading(file, compute) as loading:
        tensors = carried(diffusion.weights(file, loading.view))
        options, metadata = (model_options or {}) | loading.options(), diffusion.metadata(file)
        try:
            patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata, disable_dynamic)
        except NibbleError:
            raise
        except Exception as error:  # detection reads whichever keys it expects
            raise diagnosis.undetected(file, error) from error
    if patcher is None:
        raise diagnosis.undetected(file)
    loading.finish(patcher, functools.partial(load_model, file.path, compute, model_options))
    return patcher
