"""Another pack in the test server: one GGUF loader that is still installed, and stand-ins for large models."""

import torch


class InstalledLoader:
    RETURN_TYPES, FUNCTION = ("MODEL",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        dtype = (["default", "float32"],)
        inputs = {"gguf_name": ("STRING",), "dequant_dtype": dtype, "patch_dtype": dtype}
        return {"required": inputs | {"patch_on_device": ("BOOLEAN",)}}

    def load(self, **_):
        raise RuntimeError("The other pack's loader ran.")


class RandomText:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "encode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"width": ("INT",)}}

    def encode(self, width):
        return ([[torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)), {}]],)


class ShowNumbers:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "show", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",)}}

    def show(self, conditioning):
        return {"ui": {"numbers": conditioning[0][0][0, :8].tolist()}}


NODE_CLASS_MAPPINGS = {"LoaderGGUFAdvanced": InstalledLoader, "RandomText": RandomText, "ShowNumbers": ShowNumbers}
