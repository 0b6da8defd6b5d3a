"""The pack's nodes: a schema and one call each."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from comfy_nibble.nodes import (
    calibrate,
    component_loaders,
    http_routes,
    inspect,
    loaders,
    migration,
    parallel,
    quantize,
)

NODES = [
    loaders.LoadModel,
    component_loaders.LoadTextEncoder,
    component_loaders.LoadCheckpoint,
    component_loaders.LoadVAE,
    component_loaders.LoadControlNet,
    quantize.QuantizeModel,
    quantize.SaveModel,
    quantize.QuantizeFile,
    quantize.MakeRecipe,
    calibrate.Calibrate,
    calibrate.LoadCalibration,
    calibrate.Compare,
    parallel.Parallel,
    inspect.Inspect,
]


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        if hasattr(PromptServer, "instance"):  # a script may load the nodes without a server
            http_routes.register()
            await migration.register()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return list(NODES)
