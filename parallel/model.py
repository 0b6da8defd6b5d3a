"""MODEL -> MODEL, on several devices."""

import dataclasses
import functools
import logging
import math
import os
import tempfile
import weakref
from pathlib import Path

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host import replication
from comfy_nibble.ops.host.types import BaseModel, ModelPatcher
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.parallel import devices as device_lists
from comfy_nibble.parallel import recording, replica_origin, shards, splittable, steps, unrepeatable
from comfy_nibble.parallel.devices import REMOTE, Devices
from comfy_nibble.parallel.replica_origin import ReplicaOrigin
from comfy_nibble.quantize.calibration.sampling import RECORDER

KEY = "nibble_parallel"
WEIGHTS = ("auto", "replicated", "sharded")
ROOM_FOR_WEIGHTS = 0.7  # of a GPU's memory; activations need the rest

# By the model that was given, and then by the number of shards.
_reloaded: weakref.WeakKeyDictionary[BaseModel, dict[int, ModelPatcher]] = weakref.WeakKeyDictionary()


def parallel(
    patcher: ModelPatcher, devices: str = "all", weights: str = "auto", checkpoint: Path | None = None
) -> ModelPatcher:
    """The workers start at the first step. `checkpoint`, from `save_checkpoint`, replaces the model's weights."""
    if weights not in WEIGHTS:
        raise NibbleError(f"weights is {weights!r}. Choose one of {', '.join(WEIGHTS)}.")
    ranks = device_lists.parse(devices, patcher.load_device)
    if checkpoint and (len(ranks) == 1 or weights != "sharded"):
        raise NibbleError("A checkpoint loads into a model with sharded weights, on two devices or more.")
    if len(ranks) == 1:
        logging.warning("Nibble: %s", device_lists.why_alone(patcher.load_device))
        return patcher
    unrepeatable.refuse_rivals(patcher)

    origin = replica_origin.of(patcher)
    replica = patcher if replica_origin.is_replica(patcher) else _on_own_model(patcher, origin)
    sharded = _wants_shards(replica.model, ranks, weights)
    splits = bool(splittable.blocks_of(patcher.model.diffusion_model))
    if not splits:
        _explain_unsplit(patcher.model, ranks, weights, sharded)
        if not sharded:
            return patcher

    if sharded or shards.is_sharded(replica.model):  # which is settled as a model loads
        folder = Path(checkpoint).absolute() if checkpoint else origin.checkpoint
        if folder and not sharded:
            raise NibbleError("This model's weights come from a checkpoint, so they must stay sharded.")
        origin = dataclasses.replace(origin, shard_count=len(ranks) if sharded else 0, checkpoint=folder)
        result = _on_own_model(patcher, origin)
    else:
        result = replica.clone()
    _attach(result, ranks, splits)
    return result


def save_checkpoint(patcher: ModelPatcher, folder: Path) -> None:
    """Each rank of a sharded model writes its own bytes. Patches are not saved. The folder appears once it is whole."""
    from comfy_nibble.parallel import sharded_checkpoint

    folder = Path(folder).absolute()
    if not shards.is_sharded(patcher.model):
        raise NibbleError("Only a model with sharded weights can be saved as a checkpoint.")
    if folder.exists():
        raise NibbleError(f"{folder} exists. Name a new folder for the checkpoint.")
    ranks, shared = steps.share(patcher, patcher.get_attachment(KEY))
    assert shared.shards
    unpatched = replica_origin.of(patcher).reload().model
    with tempfile.TemporaryDirectory(prefix=".nibble-", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        with ranks.call("save", shared.key, str(draft)):
            sharded_checkpoint.write(shared.shards.state() | sharded_checkpoint.unsharded_state(unpatched), draft)
        os.rename(draft, folder)


def _wants_shards(model: BaseModel, devices: Devices, weights: str) -> bool:
    if weights == "auto":
        return device_lists.can_shard(devices) and _only_shards_fit(model, devices)
    if weights == "sharded" and not device_lists.can_shard(devices):
        raise NibbleError("Sharding needs NCCL, and so Linux and a GPU for each rank. Set weights to replicated.")
    return weights == "sharded"


def _only_shards_fit(model: BaseModel, devices: Devices) -> bool:
    """A replica that is too large streams, which shards cannot. CPU ranks share one mapping of the file."""
    gpus = [torch.device(name) for name in devices if name not in ("cpu", REMOTE)]
    room: float = ROOM_FOR_WEIGHTS * min(map(comfy.model_management.get_total_memory, gpus), default=math.inf)
    whole = sum(layer.weight.nbytes for layer in packed_layers(model).values())
    share = whole - shards.bytes_elsewhere(model, len(devices))
    return share <= room < whole


def _explain_unsplit(model: BaseModel, devices: Devices, weights: str, sharded: bool) -> None:
    limit = f"A {type(model.diffusion_model).__name__} model cannot be split by sequence"
    if weights == "replicated":
        raise NibbleError(
            f"{limit}, so replicas would have nothing to do. Set weights to sharded to spread its memory, or use "
            "ComfyUI's CFG split for speed."
        )
    logging.warning("Nibble: %s, so it runs on %s%s.", limit, devices[0], ", with sharded weights" if sharded else "")


def _on_own_model(patcher: ModelPatcher, origin: ReplicaOrigin) -> ModelPatcher:
    """Other nodes share the layers of this patcher. The new model is kept, or each new LoRA would load it again."""
    kept = {} if origin.checkpoint else _reloaded.setdefault(patcher.model, {})
    fresh = kept.get(origin.shard_count)
    if fresh is None:
        fresh = origin.reload(disable_dynamic=not patcher.is_dynamic())
        replica_origin.require_same_rest(patcher, fresh)
        kept[origin.shard_count] = fresh
    return replication.moved_onto(patcher, fresh)


def _attach(patcher: ModelPatcher, devices: Devices, splits: bool) -> None:
    """In place of what an earlier Parallel node attached."""
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, functools.partial(steps.around_model, devices))
    if splits:
        patcher.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, KEY)
        patcher.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, steps.around_network)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, KEY, steps.on_cleanup)
    patcher.set_attachments(KEY, devices)
    patcher.set_attachments(RECORDER, recording.Leader)
