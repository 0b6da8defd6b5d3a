"""A sharded model's stored bytes in a DCP checkpoint, which any number of ranks can load.

By default DCP pickles its plans between ranks and its index on disk. Here each rank plans for itself, and the files
are safetensors.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_global_save_plan
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.ops import weights
from comfy_nibble.ops.host.types import BaseModel
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.modules.packed_layer import packed_layers


class _OwnPart(DefaultSavePlanner):
    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return create_default_global_save_plan(all_plans)  # without the check that one plan covers each tensor


class _Writer(HuggingFaceStorageWriter):
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Each rank sees only its own plan, and would take the first file's name."""
        return [dataclasses.replace(plan, storage_data={"shard_index": dist.get_rank() + 1}) for plan in plans]


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """DCP without its collectives, and with its failures as ordinary exceptions."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:  # a BaseException
            cause, _ = next(iter(error.failures.values()))
            raise cause from None


def write(state: Mapping[str, Tensor], folder: Path) -> None:
    with _alone():
        save(dict(state), storage_writer=_Writer(str(folder), save_distributed=True), planner=_OwnPart(), no_dist=True)


def read(state: Mapping[str, Tensor], folder: Path) -> None:
    """Into the tensors of `state`. DCP itself would leave a gap where a rank's file is missing."""
    if not folder.is_dir():
        raise ModelFileError(folder, "is not a folder. Name the folder that the checkpoint was saved to.")
    reader = HuggingFaceStorageReader(str(folder))
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for key, tensor in state.items():
        if key not in saved or sum(math.prod(chunk.sizes) for chunk in saved[key].chunks) != tensor.numel():
            raise ModelFileError(
                folder,
                f"lacks all or part of {key!r}. It is incomplete, or was saved from another model or quantization.",
            )
    with _alone():
        load(dict(state), storage_reader=reader, no_dist=True)


def _unsharded(model: BaseModel) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each plain tensor's key, and the table of its module that holds it, with its name there."""
    for prefix, module in model.diffusion_model.named_modules(prefix="diffusion_model"):
        if isinstance(module, layers.MoEExperts):
            raise NibbleError(f"{prefix} is a bank of experts, which a checkpoint cannot hold.")
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor.numel() and not weights.is_quantized(tensor):
                    yield f"{prefix}.{name}", table, name


def unsharded_state(model: BaseModel) -> dict[str, Tensor]:
    """Biases, norms and the like, of a fresh model."""
    return {key: table[name].flatten().clone() for key, table, name in _unsharded(model)}


def restore_unsharded(model: BaseModel, folder: Path) -> None:
    """The stored weights of a fresh model are left without values, so that nothing can read its file's instead."""
    with _alone():
        state = unsharded_state(model)
    read(state, folder)
    for key, table, name in _unsharded(model):
        value = state[key].view(table[name].shape)
        table[name] = weights.parameter(value) if isinstance(table[name], torch.nn.Parameter) else value
    for layer in packed_layers(model.diffusion_model).values():
        layer.weight = weights.parameter(weights.moved(layer.weight, torch.device("meta")))
