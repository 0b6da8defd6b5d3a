"""The node that shows what a file holds."""

from typing import Any

import comfy.quant_ops
from comfy_api.latest import io

from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.files.opening import cache_key
from comfy_nibble.nodes import folders
from comfy_nibble.nodes.quantize import pictured, schema


class Inspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folders.names_in(*folders.MODEL_FOLDERS)
        return schema(
            "NibbleInspect",
            "Inspect Model File",
            "Says what a GGUF or safetensors file is, and draws its types and sizes by layer.",
            search_aliases=["gguf", "metadata", "model info"],
            inputs=[io.Combo.Input("source", options=files, tooltip="A model file. It is not loaded.")],
            outputs=[io.String.Output(display_name="report"), io.Image.Output(display_name="chart")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, source: str) -> Any:
        return cache_key(folders.path(*folders.split(source)))

    @classmethod
    def execute(cls, source: str) -> io.NodeOutput:
        from comfy_nibble.loaders import inspection
        from comfy_nibble.nodes.charts import bar_chart

        file = open_model_file(folders.path(*folders.split(source)))
        found = inspection.describe(file, formats=comfy.quant_ops.QUANT_ALGOS)
        text = "\n\n".join([*found["problems"], inspection.as_text(found)])
        return pictured(cls, text, bar_chart.by_layer(found["file"], inspection.bytes_by_layer(found)))
