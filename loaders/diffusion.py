"""A diffusion model's file, from any producer, as the state dict that ComfyUI detects."""

from torch import Tensor

from comfy_nibble.loaders.stored import ModelFile, StoredTensor, View

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.", "model.")


def weights(file: ModelFile, view: View = StoredTensor.raw) -> dict[str, Tensor]:
    prefix = next((p for p in PREFIXES if sum(name.startswith(p) for name in file.tensors) > 5), "")
    return {name.removeprefix(prefix): t.read(view) for name, t in file.tensors.items() if name.startswith(prefix)}


def metadata(file: ModelFile) -> dict[str, str]:
    return file.strings
