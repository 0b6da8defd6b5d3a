"""MODEL -> MODEL, on several devices."""

import dataclasses
import functools
import logging
import math
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import comfy.model_management as host
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.ops.modules.packed_layer import stored_layers
from comfy_nibble.parallel import devices as device_lists
from comfy_nibble.parallel import model_description, recording, splittable, steps, unrepeatable
from comfy_nibble.parallel.devices import REMOTE, Devices
from comfy_nibble.parallel.shards import bytes_elsewhere, is_sharded
from comfy_nibble.quantize.calibration.sampling import RECORDER

KEY = "nibble_parallel"
WEIGHTS = ("auto", "replicated", "sharded")
ROOM_FOR_WEIGHTS = 0.7  # of a GPU's memory; activations need the rest
_reloaded: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()  # by model and number of shards


def _only_shards_fit(patcher: Any, devices: Devices) -> bool:
    """A replica that is too large streams, which shards cannot. CPU ranks share one mapping of the file."""
    gpus = [torch.device(name) for name in devices if name not in ("cpu", REMOTE)]
    size = sum(layer.weight.nbytes for layer in stored_layers(patcher.model).values())
    room = ROOM_FOR_WEIGHTS * min(map(host.get_total_memory, gpus), default=math.inf)
    return bool(size - bytes_elsewhere(patcher.model, len(devices)) <= room < size)


def _wants_shards(patcher: Any, devices: Devices, weights: str) -> bool:
    if weights == "sharded" and not device_lists.can_shard(devices):
        raise NibbleError("Sharding needs NCCL, and so Linux and a GPU for each rank. Set weights to replicated.")
    return weights == "sharded" or (
        weights == "auto" and device_lists.can_shard(devices) and _only_shards_fit(patcher, devices)
    )


def _attach(patcher: Any, devices: Devices, splits: bool) -> None:
    for kind, wrapper in (
        (WrappersMP.APPLY_MODEL, functools.partial(steps.around_model, devices)),
        *([(WrappersMP.DIFFUSION_MODEL, steps.around_network)] if splits else []),
    ):
        patcher.remove_wrappers_with_key(kind, KEY)
        patcher.add_wrapper_with_key(kind, KEY, wrapper)
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, KEY, steps.on_cleanup)
    patcher.set_attachments(KEY, devices)
    patcher.set_attachments(RECORDER, recording.Leader)


def _on_own_model(patcher: Any, origin: model_description.Source) -> Any:
    """Other nodes share the layers of this patcher. The new model is kept, or each new LoRA would load it again."""
    known = {} if origin.checkpoint else _reloaded.setdefault(patcher.model, {})
    if not (fresh := known.get(origin.ranks)):
        fresh = model_description.load(origin, not patcher.is_dynamic())
        model_description.require_same_rest(patcher, fresh, origin)
        known[origin.ranks] = fresh
    clone = rebuilding.clone_onto(patcher, fresh)
    for own, needed in ((clone.callbacks, fresh.callbacks), (clone.wrappers, fresh.wrappers)):  # as `adopt` added them
        own.update({kind: by_key | own.get(kind, {}) for kind, by_key in needed.items()})
    clone.size = fresh.size
    clone = clone.clone()  # on which those callbacks act
    clone.parent = fresh  # through which ComfyUI finds the model once the clone is gone
    return clone


def parallel(patcher: Any, devices: str = "all", weights: str = "auto", checkpoint: Path | None = None) -> Any:
    """The workers start at the first step. `checkpoint`, from `save_checkpoint`, replaces the model's weights."""
    if weights not in WEIGHTS:
        raise NibbleError(f"weights is {weights!r}. Choose one of {', '.join(WEIGHTS)}.")
    ranks, net = device_lists.parse(devices, patcher.load_device), patcher.model.diffusion_model
    if checkpoint and (len(ranks) == 1 or weights != "sharded"):
        raise NibbleError("A checkpoint loads into a model with sharded weights, on two devices or more.")
    if len(ranks) == 1:
        logging.info("Nibble: there is one device, %s, so the Parallel node changes nothing.", ranks[0])
        return patcher
    unrepeatable.refuse_rivals(patcher)
    origin, given = model_description.source_of(patcher), patcher
    if not model_description.is_as_loaded(patcher):
        patcher = _on_own_model(patcher, origin)
    sharded, splits = _wants_shards(patcher, ranks, weights), splittable.blocks_of(net)
    if not splits:
        limit = f"A {type(net).__name__} model cannot be split by sequence"
        if weights == "replicated":
            raise NibbleError(
                f"{limit}, so replicas would have nothing to do. Set weights to sharded to spread its memory, or use "
                "ComfyUI's CFG split for speed."
            )
        logging.warning("Nibble: %s, so it runs on %s%s.", limit, ranks[0], ", with sharded weights" * sharded)
        if not sharded:
            return given
    if sharded or is_sharded(patcher.model):
        folder = Path(checkpoint).absolute() if checkpoint else origin.checkpoint
        if folder and not sharded:
            raise NibbleError("This model's weights come from a checkpoint, so they must stay sharded.")
        origin = dataclasses.replace(origin, ranks=len(ranks) * sharded, checkpoint=folder)
        patcher = _on_own_model(given, origin)
    else:
        patcher = patcher.clone()
    _attach(patcher, ranks, bool(splits))
    return patcher


def save_checkpoint(patcher: Any, folder: Path) -> None:
    """Each rank of a sharded model writes its own bytes. Patches are not saved. The folder appears once it is whole."""
    from comfy_nibble.parallel import sharded_checkpoint

    folder = Path(folder).absolute()
    if not is_sharded(patcher.model):
        raise NibbleError("Only a model with sharded weights can be saved as a checkpoint.")
    if folder.exists():
        raise NibbleError(f"{folder} exists. Name a new folder for the checkpoint.")
    ranks, shared = steps.share(patcher, patcher.get_attachment(KEY))
    assert shared.shards
    unpatched = model_description.load(model_description.source_of(patcher)).model
    with tempfile.TemporaryDirectory(prefix=".nibble-", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        with ranks.call("save", shared.key, str(draft)):
            sharded_checkpoint.write(shared.shards.state() | sharded_checkpoint.unsharded_state(unpatched), draft)
        os.rename(draft, folder)
