"""The loader nodes. Each imports its loader when it runs, which keeps ComfyUI's start quick."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from comfy_nibble.loaders.files.opening import cache_key
from comfy_nibble.nodes import folders, on_load
from comfy_nibble.ops import compute

CATEGORY = "model/loaders"


def compute_input() -> Any:
    return io.Combo.Input(
        "compute",
        options=list(compute.CHOICES),
        default="auto",
        optional=True,
        tooltip="exact: the same result as the decoded weights in a dense model. fast: 8-bit matmul wherever the "
        "device has one. auto: fast where that is quicker and adds next to nothing to the file's own error.",
    )


class LoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="NibbleLoadModel",
            display_name="Load Diffusion Model (Nibble)",
            category=CATEGORY,
            description="Loads a GGUF or safetensors diffusion model. Its weights stay as the file stores them.",
            search_aliases=["gguf", "unet loader", "fp8"],
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=folders.names("diffusion_models"),
                    tooltip="A file in models/diffusion_models or models/unet.",
                ),
                on_load.quantize_input(),
                compute_input(),
                io.Combo.Input(
                    "add_on",
                    options=["none", *folders.names("diffusion_models")],
                    default="none",
                    optional=True,
                    advanced=True,
                    tooltip="A second file with more layers for this model, such as a VACE module for Wan.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str, add_on: str = "none", **_: Any) -> Any:
        return [cache_key(folders.path("diffusion_models", name)) for name in (model_name, add_on) if name != "none"]

    @classmethod
    def execute(
        cls, model_name: str, quantize: str = "none", compute: str = "auto", add_on: str = "none"
    ) -> io.NodeOutput:
        from comfy_nibble.loaders.model import load_model

        def file(name: str) -> Path:
            return on_load.quantized(folders.path("diffusion_models", name), quantize)

        return io.NodeOutput(load_model(file(model_name), compute, add_on=None if add_on == "none" else file(add_on)))
