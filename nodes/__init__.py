"""The pack's nodes: a schema and one call each."""

from comfy_api.latest import ComfyExtension, io

from comfy_nibble.nodes import loaders

NODES = [
    loaders.LoadModel,
]


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return list(NODES)
