"""The node that runs one model on several devices."""

from comfy_api.latest import io, ui

from comfy_nibble.nodes import schemas
from comfy_nibble.ops.host.types import ModelPatcher


class Parallel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schemas.schema(
            "NibbleParallel",
            "Parallel",
            "advanced/multigpu",
            "Runs one model on several GPUs, with any sampler. Each takes a part of the picture or video.",
            search_aliases=["multi gpu", "fsdp", "ulysses", "sequence parallel", "shard"],
            inputs=[
                io.Model.Input(
                    "model", tooltip="From a loader or Quantize Model. LoRAs may come before or after this node."
                ),
                io.String.Input(
                    "devices", default="all", tooltip="all: every GPU of this machine. Or a list: cuda:0,cuda:1"
                ),
                io.Combo.Input(
                    "weights",
                    options=["auto", "replicated", "sharded"],
                    default="auto",
                    tooltip="replicated: each GPU holds or streams the whole model. sharded: each holds a part, and "
                    "they pass blocks around as they go. auto: sharded if the whole does not fit and a part does.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, devices: str = "all", weights: str = "auto") -> io.NodeOutput:
        from comfy_nibble.parallel import devices as device_lists
        from comfy_nibble.parallel.model import parallel

        result = parallel(model, devices, weights)
        if len(device_lists.parse(devices, model.load_device)) == 1:
            return io.NodeOutput(result, ui=ui.PreviewText(device_lists.why_alone(model.load_device)))
        return io.NodeOutput(result)
