"""The pack's nodes: a schema and one call each."""

from comfy_api.latest import ComfyExtension, io

from comfy_nibble.nodes import components, loaders, quantize

NODES = [
    loaders.LoadModel,
    components.LoadTextEncoder,
    components.LoadCheckpoint,
    components.LoadVAE,
    components.LoadControlNet,
    quantize.QuantizeModel,
    quantize.SaveModel,
    quantize.QuantizeFile,
    quantize.Recipe,
]


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return list(NODES)
