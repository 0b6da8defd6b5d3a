"""The diffusion model's loader node. Like all of ours, it imports its work when it runs, for a quick start."""

from pathlib import Path

from comfy_api.latest import io

from comfy_nibble.loaders import identity
from comfy_nibble.loaders.files import kinds, open_model_file
from comfy_nibble.nodes import folders, schemas, showing
from comfy_nibble.nodes.file_validation import NodeWithFiles
from comfy_nibble.nodes.schemas import NONE
from comfy_nibble.quantize import efforts
from comfy_nibble.quantize.efforts import QUICK


def quantized_on_load(path: Path, quantize: str, effort: str, wanted: kinds.Kind) -> Path:
    """The file to load. Pass this very object on: the cache keeps the file for as long as it lives."""
    if quantize.lower() == NONE:
        return path
    from comfy_nibble.quantize import cache

    effort = efforts.for_running(quantize, effort)
    return cache.quantized(path, quantize, folders.cache_root(), showing.progress(), effort, wanted)


class LoadModel(NodeWithFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.schema(
            "NibbleLoadModel",
            "Load Diffusion Model / GGUF",  # the page's search ranks by title: an alias only makes a node match
            schemas.LOADERS,
            "Loads a GGUF or safetensors diffusion model. Its weights stay as the file stores them.",
            search_aliases=["unet loader (gguf)", "fp8"],
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=folders.names("diffusion_models"),
                    tooltip="A file in models/diffusion_models or models/unet.",
                ),
                schemas.quantize_input(),
                schemas.compute_input(),
                schemas.optional_choice(
                    "add_on",
                    [NONE, *folders.names("diffusion_models")],
                    "A second file with more layers for this model, such as a VACE module for Wan.",
                    advanced=True,
                ),
                schemas.effort_input(QUICK),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str, add_on: str = "none", **_: object) -> object:
        names = [name for name in (model_name, add_on) if name != NONE]
        return [identity.stamps(folders.path("diffusion_models", name)) for name in names]

    @classmethod
    def execute(
        cls, model_name: str, quantize: str = "none", compute: str = "auto", add_on: str = "none", effort: str = QUICK
    ) -> io.NodeOutput:
        from comfy_nibble.loaders.model import load_model, suitable_add_on

        path = folders.path("diffusion_models", model_name)
        add_on_path = None if add_on == NONE else folders.path("diffusion_models", add_on)
        if add_on_path and quantize.lower() != NONE:
            suitable_add_on(open_model_file(path), add_on_path)  # before minutes of work, and under their own names
            add_on_path = quantized_on_load(add_on_path, quantize, effort, kinds.ADD_ON)
        path = quantized_on_load(path, quantize, effort, kinds.DIFFUSION_MODEL)
        return io.NodeOutput(load_model(path, compute, add_on=add_on_path))
