"""A worker's copies of ComfyUI's models, and the commands that rank 0 gives it."""

import contextlib
import gc
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import comfy.memory_management
import comfy.model_management as host
import comfy.model_prefetch
import comfy.utils
import comfy.weight_adapter
import comfy_aimdo.model_vbar
from comfy.patcher_extension import WrapperExecutor

from comfy_nibble.ops.patcher import prefetch
from comfy_nibble.parallel import model_description, recording, sequence, wire
from comfy_nibble.parallel.shards import Shards

# What ComfyUI's own LoRA loader puts into a patch, beside tensors and numbers.
PATCH_PARTS = {item.__name__: item for item in (*comfy.weight_adapter.adapters, comfy.utils.swap_scale_shift)}


def shards_of(patcher: Any) -> Shards:
    with host.cuda_device_context(patcher.load_device):  # FSDP2 takes the current one
        shards = Shards(patcher.model)
    if folder := model_description.source_of(patcher).checkpoint:
        from comfy_nibble.parallel import sharded_checkpoint

        sharded_checkpoint.read(shards.state(), folder)
    return shards


@dataclass
class Replica:
    plain: Any
    patched: Any
    shards: Shards | None = None
    recorder: recording.Follower | None = None


class Replicas:
    def __init__(self, models: Path | None) -> None:
        self.folder, self.held = models, dict[int, Replica]()
        self.on_device: Any = None  # the patcher that was last loaded, and the memory that was kept free

    def load(self, key: int, description: dict[str, Any]) -> None:
        patcher = model_description.load(model_description.from_json(description, wire.receive(0), self.folder))
        self.held[key] = Replica(patcher, patcher)

    def patch(self, key: int) -> None:
        patches, dtype, force_cast = wire.receive(0, PATCH_PARTS)
        patcher = self.held[key].plain.clone()
        patcher.patches, patcher.patches_uuid, patcher.force_cast_weights = patches, uuid.uuid4(), force_cast
        patcher.add_object_patch("manual_cast_dtype", dtype)
        self.held[key].patched = patcher

    def shard(self, key: int, size: int) -> None:
        host.free_memory(size, self.held[key].plain.load_device)
        self.held[key].shards = shards_of(self.held[key].plain)

    def step(self, key: int, memory: int, order: list[int]) -> None:
        arguments, replica = wire.receive(0), self.held[key]
        patcher, model = replica.patched, replica.patched.model
        if self.on_device != (patcher, memory):
            host.load_models_gpu([patcher], memory_required=memory)
            patcher.pre_run()
            self.on_device = patcher, memory
        executor = WrapperExecutor.new_class_executor(sequence.forward, model, [prefetch.by_block])
        with replica.shards.gathered(order) if replica.shards else contextlib.nullcontext():
            executor.execute(model.diffusion_model, arguments)

    def serve(self, key: int) -> None:
        shards = self.held[key].shards
        assert shards
        shards.serve()

    def save(self, key: int, folder: str) -> None:
        from comfy_nibble.parallel import sharded_checkpoint

        shards = self.held[key].shards
        assert shards
        sharded_checkpoint.write(shards.state(), model_description.local_folder(folder, self.folder))

    def record(self, key: int, probed: list[str] | None) -> None:
        """None ends the recording."""
        if replica := self.held.get(key):
            replica.recorder = replica.recorder or recording.Follower(replica.plain.model.diffusion_model)
            replica.recorder.select(probed or ())
            if probed is None:
                replica.recorder.close()
                replica.recorder = None

    def sums(self, key: int) -> None:
        recorder = self.held[key].recorder
        assert recorder
        recording.reduced(recorder.sums())

    def rest(self) -> None:
        """What ComfyUI does after sampling."""
        self.on_device = None
        for replica in self.held.values():
            replica.patched.cleanup()
        if comfy.memory_management.aimdo_enabled:
            host.reset_cast_buffers()
            comfy.model_prefetch.cleanup_prefetch_queues()
            comfy_aimdo.model_vbar.vbars_reset_watermark_limits()

    def forget(self, key: int) -> None:
        self.rest()
        if key in self.held:
            host.unload_model_and_clones(self.held.pop(key).plain)
            gc.collect()
            host.soft_empty_cache()

    CALLS: ClassVar[dict[str, Callable[..., None]]] = {
        "load": load,
        "patch": patch,
        "shard": shard,
        "step": step,
        "serve": serve,
        "save": save,
        "sums": sums,
    }
    NOTICES: ClassVar[dict[str, Callable[..., None]]] = {"record": record, "rest": rest, "forget": forget}
