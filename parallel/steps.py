"""Rank 0's side of a step. The sampler, its guider and its previews stay in ComfyUI's process, untouched."""

import contextlib
import contextvars
import copy
import functools
import itertools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from comfy.patcher_extension import WrapperExecutor

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel import (
    group,
    model_description,
    pool,
    recording,
    replicas,
    sequence,
    splittable,
    unrepeatable,
    wire,
)
from comfy_nibble.parallel.devices import REMOTE, Devices
from comfy_nibble.parallel.shards import Shards, is_sharded

# Only code that runs on rank 0, around the model, reads these options.
_STAYING = ("wrappers", "callbacks", "uuids", "easycache", "context_window")
_keys = itertools.count(1)
_running: contextvars.ContextVar[tuple[Any, Devices] | None] = contextvars.ContextVar("running", default=None)


@dataclass
class Shared:
    """A model that the workers hold too."""

    key: int
    forget: Callable[[], object]
    patches_uuid: Any = None
    shards: Shards | None = None
    warned: set[str] = field(default_factory=set)


def share(patcher: Any, devices: Devices) -> tuple[pool.Pool, Shared]:
    model = patcher.model
    if str(patcher.load_device) != devices[0]:
        raise NibbleError(f"The model moved to {patcher.load_device} after the Parallel node. Select its device first.")
    ranks = pool.on(devices)
    if model not in ranks.models:
        origin = model_description.source_of(patcher)
        description = model_description.as_json(origin, REMOTE in devices, ranks.check)
        key = next(_keys)
        forget = weakref.finalize(model, ranks.notify, "forget", key)
        with ranks.call("load", key, description):
            wire.send(wire.pack(origin.linears, "the model"))
        ranks.models[model], model.nibble_on_unload = Shared(key, forget), _on_unload
    shared: Shared = ranks.models[model]
    if is_sharded(model) and not shared.shards:
        with ranks.call("shard", shared.key, patcher.model_size()):
            shards = replicas.shards_of(patcher)
        shared.shards = shards
    return ranks, shared


def _alone(patcher: Any, devices: Devices, run: Callable[[], Any], reason: str | None = None) -> Any:
    """Rank 0 runs the whole sequence, and the others only hold their shards."""
    ranks, shared = share(patcher, devices)
    assert shared.shards
    if reason and reason not in shared.warned:
        shared.warned.add(reason)
        logging.warning("Nibble: the weights are sharded, but the sequence is not split, because %s.", reason)
    ranks.sampling = True
    with ranks.call("serve", shared.key):
        with shared.shards.gathered(shared.shards.order):
            result = run()
        group.vote()
    return result


def _without_key_names(patch: Any) -> Any:
    """Every adapter lists all the keys of its file. Sent with each, that is over 100 MB for a Qwen-Image LoRA."""
    if not hasattr(patch[1], "loaded_keys"):
        return patch
    adapter = copy.copy(patch[1])
    adapter.loaded_keys = set()
    return patch[0], adapter, *patch[2:]


def _packed_patches(patcher: Any, devices: Devices) -> wire.Parcel | None:
    """None if the workers have them."""
    ranks = pool.running()
    shared = ranks.models.get(patcher.model) if ranks and ranks.devices == devices else None
    if shared and shared.patches_uuid == patcher.patches_uuid:
        return None
    patches = {key: list(map(_without_key_names, stack)) for key, stack in patcher.patches.items()}
    state = patches, patcher.model.manual_cast_dtype, patcher.force_cast_weights
    return wire.pack(state, "patches", replicas.PATCH_PARTS)


def _split(patcher: Any, devices: Devices, executor: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = sequence.named(executor.original, args, kwargs)
    options = {key: value for key, value in arguments["transformer_options"].items() if key not in _STAYING}
    try:
        unrepeatable.require_repeatable(patcher)
        parcel = wire.pack(arguments | {"transformer_options": options}, "input")
        patches = _packed_patches(patcher, devices)
    except wire.Unsendable as error:
        if is_sharded(patcher.model):
            return _alone(patcher, devices, lambda: executor(*args, **kwargs), str(error))
        raise NibbleError(
            f"The sequence cannot be split, because {error}, which the other ranks cannot repeat. Bypass the node that "
            "adds it, or the Parallel node. With weights=sharded it runs, with less memory but no gain in speed."
        ) from None
    ranks, shared = share(patcher, devices)
    if shared.patches_uuid != patcher.patches_uuid:
        patches, shared.patches_uuid = patches or _packed_patches(patcher, devices), None  # the pool may be new
        assert patches
        with ranks.call("patch", shared.key):
            wire.send(patches)
        shared.patches_uuid = patcher.patches_uuid
    if recorder := recording.active.get(executor.class_obj):
        recorder.lead(ranks, shared)
    memory, order = int(patcher.model.memory_required(args[0].shape)), shared.shards.order if shared.shards else []
    ranks.sampling = True
    with ranks.call("step", shared.key, memory, order):
        wire.send(parcel)
        with shared.shards.gathered(order) if shared.shards else contextlib.nullcontext():
            return sequence.forward(executor.class_obj, arguments)


def around_model(devices: Devices, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of `apply_model`. It reads the patcher only now, so that LoRAs after the node count."""
    patcher = executor.class_obj.current_patcher
    if patcher is None:
        return executor(*args, **kwargs)
    unrepeatable.refuse_rivals(patcher)
    if is_sharded(patcher.model) and not splittable.blocks_of(patcher.model.diffusion_model):
        return _alone(patcher, devices, lambda: executor(*args, **kwargs))
    token = _running.set((patcher, devices))
    try:
        return executor(*args, **kwargs)
    finally:
        _running.reset(token)


def around_network(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of the diffusion model, which goes innermost: a step cache may skip the model on rank 0 alone."""
    running = _running.get()
    if running is None or executor.class_obj is not running[0].model.diffusion_model:
        return executor(*args, **kwargs)
    wrappers = [*executor.wrappers[executor.idx + 1 :], functools.partial(_split, *running)]
    return WrapperExecutor.new_class_executor(executor.original, executor.class_obj, wrappers).execute(*args, **kwargs)


def on_cleanup(patcher: Any) -> None:
    pool.rest()


def _on_unload(model: Any) -> None:
    if (ranks := pool.running()) and (shared := ranks.models.pop(model, None)):
        shared.forget()
