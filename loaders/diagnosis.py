"""Why ComfyUI could not build a model from a sound file."""

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.stored import ModelFile


def undetected(file: ModelFile, error: Exception | None = None) -> ModelFileError:
    return ModelFileError(file.path, "is not a diffusion model that this ComfyUI knows. Update ComfyUI.")
