"""A small model in each of ComfyUI's ways of holding it, with and without a LoRA, against the dense one."""

import functools
from collections.abc import Iterator
from pathlib import Path

import comfy.model_management
import torch
from torch import Tensor

from comfy_nibble.commands.examination.findings import TRY_SAFE_MODE, Finding, Outcome, Stage
from comfy_nibble.loaders.trial.small_model import SmallModel, relative_error
from comfy_nibble.ops.host import storages, trial_steps
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.ops.modules.placement import Placement

_WIDTH = 256
_IMAGE_TOKENS = 64  # enough for the 8-bit routes
_EIGHT_BIT_ERROR = 0.05  # what rounding the inputs to 8 bits may add
_NO_ROOM = 0.1  # in bytes; to ComfyUI, 0 means no limit
_PLACEMENTS = {
    Stage.RESIDENT: {Placement.RESIDENT},
    Stage.OFFLOADED: {Placement.PINNED, Placement.OFFLOADED},
    Stage.STREAMED: {Placement.PAGED},
}


@functools.cache
def _model_and_dense_outputs(folder: Path) -> tuple[SmallModel, dict[bool, Tensor]]:
    """By whether it has the LoRA."""
    model = SmallModel(folder, _WIDTH, _IMAGE_TOKENS, "Q4_0")
    dense = model.dense()
    return model, {True: model.output(model.with_lora(dense)), False: model.output(dense)}


@torch.inference_mode()
def in_mode(mode: Stage, folder: Path) -> Iterator[Finding]:
    if why := _why_impossible(mode):
        yield Finding(mode.value, Outcome.NOT_APPLICABLE, why)
        return
    model, expected = _model_and_dense_outputs(folder)
    for compute in ("exact", "fast"):
        plain = model.packed(compute, disable_dynamic=mode is not Stage.STREAMED)
        tolerance = model.tolerance + (_EIGHT_BIT_ERROR if compute == "fast" else 0)
        for has_lora in (True, False):
            check = f"{mode.value}, {compute}, {'with' if has_lora else 'without'} a LoRA"
            patcher = model.with_lora(plain) if has_lora else plain
            yield _compared(check, _outputs(model, patcher, mode), expected[has_lora], tolerance, mode)


def _why_impossible(mode: Stage) -> str | None:
    if mode is Stage.RESIDENT:
        return None
    device = comfy.model_management.get_torch_device()
    if comfy.model_management.is_device_cpu(device):
        return "the CPU uses the weights where they lie"
    if mode is Stage.STREAMED:
        return None if storages.streams_from_files() else "DynamicVRAM is off"
    return "ComfyUI keeps models on the device" if comfy.model_management.unet_offload_device() == device else None


def _outputs(model: SmallModel, patcher: ModelPatcher, mode: Stage) -> list[Tensor]:
    """Of two steps, since the second finds what the first left. Empty if the model is not in that mode."""
    with trial_steps.loaded(patcher, _NO_ROOM if mode is Stage.OFFLOADED else trial_steps.ALL_BYTES):
        if not any(layer.placement in _PLACEMENTS[mode] for layer in packed_layers(patcher.model).values()):
            return []
        outputs = [model.step(patcher), model.step(patcher)]
        if mode is Stage.STREAMED:  # so small a model would otherwise stay in its pages
            trial_steps.evict(patcher)
            outputs.append(model.step(patcher))
        return outputs


def _compared(check: str, outputs: list[Tensor], expected: Tensor, tolerance: float, mode: Stage) -> Finding:
    advice = TRY_SAFE_MODE
    if mode is Stage.STREAMED:
        advice = f"Start ComfyUI with --disable-dynamic-vram. {advice}"
    if not outputs:
        return Finding(check, Outcome.FAILED, "ComfyUI did not put the layers where it was asked to", advice)
    error = max(relative_error(output, expected) for output in outputs)
    if error > tolerance:
        return Finding(check, Outcome.FAILED, f"error {error:.1e}, where {tolerance:.0e} is allowed", advice)
    return Finding(check, Outcome.PASSED, f"error {error:.1e}")
