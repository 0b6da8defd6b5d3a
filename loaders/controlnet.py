"""A GGUF or safetensors file becomes a CONTROL_NET."""

import functools
import os
from pathlib import Path
from typing import Any

import comfy.controlnet
import comfy.model_detection
import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.building import diagnosis, diffusers_names, tracking
from comfy_nibble.loaders.building.loading import OPTIONAL
from comfy_nibble.loaders.files import dialects, kinds, open_model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.ops import weights

_BORROWED = r"^(x_embedder|orig_y_embedder)\."  # SD 3.5's take these from the diffusion model before each run


def load_controlnet(path: str | os.PathLike[str], compute: str = "auto", name: str | None = None) -> Any:
    """`name` is the file's original name, by which ComfyUI tells a shuffle ControlNet."""
    file = open_model_file(path)
    if "difference" in file.tensors:  # ComfyUI would load it without the model that it differs from
        verdict.require_kind(file, kinds.CONTROLNET)
    with diagnosis.loading(file, kinds.CONTROLNET):
        with tracking.Tracking(file, compute) as loading:
            tensors = loading.read(file, file.tensors)
            if "lora_controlnet" in tensors:  # ComfyUI builds it from plain tensors before each run
                return comfy.controlnet.load_controlnet_state_dict(_plain(file, tensors))
            tensors = loading.offer(_with_joined_layers(file, tensors))
            options = loading.options() | _options(Path(name or file.path), tensors)
            net = comfy.controlnet.load_controlnet_state_dict(dict(tensors), model_options=options)
        if net is None:
            raise diagnosis.UnrecognisedError
        if not isinstance(net, comfy.controlnet.T2IAdapter):  # which is small, dense, and checks its own tensors
            optional = f"{OPTIONAL}|{_BORROWED}" if isinstance(net, comfy.controlnet.ControlNetSD35) else OPTIONAL
            loading.finish(net.control_model_wrapped, functools.partial(_patcher, file.path, compute), optional)
            taken = [key for key, tensor in tensors.items() if loading.took(tensor)]
            if absent := dialects.missing_parts(tensors, taken):
                raise verdict.missing(file, absent)
            loading.watch(net.control_model)
    return net


def _patcher(path: Path, compute: str, disable_dynamic: bool = False) -> Any:
    return load_controlnet(path, compute).control_model_wrapped


def _options(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    options: dict[str, Any] = {"global_average_pooling": path.stem.endswith(("_shuffle", "_shuffle_fp16"))}
    # ComfyUI would round norms to the weights' FP8, and run Qwen's Fun ControlNet in the float32 that blocks claim.
    dtype = comfy.utils.weight_dtype(tensors)
    if dtype.itemsize == 1 or (dtype is torch.float32 and "control_img_in.weight" in tensors):
        options["dtype"] = comfy.model_management.unet_dtype(-1, supported_dtypes=[torch.bfloat16, torch.float32])
    return options


def _plain(file: ModelFile, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    scales.widen_all(file, tensors)
    return {name: weights.decoded(tensor, tensor.dtype).clone() for name, tensor in tensors.items()}


def _with_joined_layers(file: ModelFile, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """ComfyUI would decode diffusers' q, k and v to join them. It gets stand-ins for those, and our joined blocks."""
    translated = diffusers_names.translated(file, tensors) if "controlnet_blocks.0.weight" in tensors else None
    if not translated:
        return tensors
    stand_ins = {name: tracking.stand_in(*tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    left = dict(stand_ins)
    comfy.model_detection.convert_diffusers_mmdit(left, "")
    return stand_ins | {name: tensors[name] for name in left} | translated
