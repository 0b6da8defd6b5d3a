"""Reading GGUF and safetensors files, whoever wrote them. Needs no ComfyUI."""

from comfy_nibble.loaders.files.opening import open_model_file

__all__ = ["open_model_file"]
