"""How every rank loads the same model for itself, from its files.

The only weights that cross the wire are those that were quantized in the workflow, which no file holds.
"""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import torch

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import file_names, origin
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.building.replacement_layers import NewWeight
from comfy_nibble.loaders.checkpoint import load_part
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.origin import Loader, Origin
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.parallel import shards

_OUR_LOADERS = (Loader.MODEL, Loader.CHECKPOINT)
_COMFYUIS_LOADERS = (Loader.COMFYUI_MODEL, Loader.COMFYUI_CHECKPOINT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplicaOrigin(Origin):
    """One of our loaders, and what is done to its model afterwards."""

    dtype: torch.dtype  # that rank 0 chose; another card might choose another
    weights: Mapping[str, NewWeight] | None = None  # Quantize Model's, which replace the files'
    error_share: float = 1.0  # of those
    shard_count: int = 0  # 0 for whole weights
    checkpoint: Path | None = None  # a sharded one, whose values replace the files'

    def reload(self, disable_dynamic: bool = False) -> ModelPatcher:
        patcher = super().reload(disable_dynamic or self.shard_count > 0)  # a sharded model is never streamed as well
        loaded = dataclasses.replace(self, dtype=patcher.model.get_dtype())
        if self.weights:
            patcher = rebuilding.rebuilt(patcher, self.weights, self.compute, self.error_share)
        if self.shard_count:
            if self.checkpoint:
                from comfy_nibble.parallel import sharded_checkpoint

                sharded_checkpoint.restore_unsharded(patcher.model, self.checkpoint)
            shards.mark(patcher.model, self.shard_count)
        origin.attach(patcher, loaded)
        return patcher


def of(patcher: ModelPatcher) -> ReplicaOrigin:
    """Raises if no file gives this model."""
    found = origin.of(patcher)
    dtype = patcher.model.get_dtype()
    if not isinstance(found, rebuilding.Rebuilt):
        return _of_loader(found, dtype)
    first = _of_loader(found.first, dtype)
    if first.checkpoint:
        raise NibbleError("A model that was restored from a checkpoint cannot be quantized. Quantize it before saving.")
    weights = {**(first.weights or {}), **found.weights()}  # it may have been quantized before a Parallel node, too
    return dataclasses.replace(
        first, compute=found.compute, weights=weights, error_share=found.error_share, shard_count=0
    )


def is_replica(patcher: ModelPatcher) -> bool:
    """Whether the patcher has the very model that the other ranks will load."""
    found = origin.of(patcher)
    return isinstance(found, ReplicaOrigin) or (found is not None and found.loader in _OUR_LOADERS)


def require_same_rest(patcher: ModelPatcher, fresh: ModelPatcher) -> None:
    """ComfyUI's loaders keep no identity of their file. Quantized weights must not meet the norms of a newer one."""
    found = origin.of(patcher)
    if not isinstance(found, rebuilding.Rebuilt):
        return
    reloaded = dict(fresh.model.named_parameters())
    for name, old in found.template.named_parameters():
        if name not in reloaded or _vectors_differ(old, reloaded[name]):
            raise ModelFileError(found.files[0].path, "was replaced after it was loaded. Load it again.")


def _vectors_differ(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.ndim == 1 and old.dtype == new.dtype and not old.cpu().equal(new.cpu())


def _of_loader(found: Origin | None, dtype: torch.dtype) -> ReplicaOrigin:
    if isinstance(found, ReplicaOrigin):
        return found
    if found and found.loader in _COMFYUIS_LOADERS:
        found = _by_our_loader(found, dtype)
    if found is None or found.loader not in _OUR_LOADERS:
        raise NibbleError(
            "Each rank reads the model from its file, and this model's loader does not say which that is. Load it with "
            "Load Diffusion Model (Nibble), or save it and load that file."
        )
    fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(Origin)}
    return ReplicaOrigin(**fields, dtype=dtype)


def _by_our_loader(found: Origin, dtype: torch.dtype) -> Origin:
    """Our loader reads the same file, so that the ranks share one mapping of it, and can shard it."""
    path = found.files[0].path
    if path.suffix.lower() not in file_names.CONTAINERS:
        raise ModelFileError(path, "is not a safetensors file, which Parallel needs. Save the model as one.")
    if _was_rounded_to_fp8(path, dtype) or found.options.keys() - {"dtype"}:
        raise NibbleError(
            f"Parallel cannot repeat how {path.name} was converted on loading. Load it with Load Diffusion Model "
            "(Nibble) or Load Checkpoint (Nibble), whose `quantize` input makes FP8."
        )
    if found.loader is Loader.COMFYUI_MODEL:
        load = functools.partial(load_model, path, "exact", dict(found.options))
        return dataclasses.replace(found, loader=Loader.MODEL, load=load)
    load = functools.partial(load_part, path, "exact", None, "model")
    return dataclasses.replace(found, loader=Loader.CHECKPOINT, load=load)


def _was_rounded_to_fp8(path: Path, dtype: torch.dtype) -> bool:
    """ComfyUI rounds the norms and biases too, and our loader rounds nothing."""
    tensors = open_model_file(path).tensors
    in_checkpoint = [tensor for name, tensor in tensors.items() if name.startswith("model.diffusion_model.")]
    own = in_checkpoint or tensors.values()
    return dtype.itemsize == 1 and any(tensor.dtype != dtype and tensor.numel > 1 for tensor in own)
