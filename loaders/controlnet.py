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

from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.building import diagnosis, diffusers_names
from comfy_nibble.loaders.building.lazy_decoding import stand_in
from comfy_nibble.loaders.building.ledger import OPTIONAL
from comfy_nibble.loaders.building.loading import Loading, StateDict
from comfy_nibble.loaders.files import dialects, kinds, open_model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile, lacks_tensors
from comfy_nibble.loaders.origin import Loader, Origin
from comfy_nibble.ops import weights
from comfy_nibble.ops.host.types import ModelPatcher

_BORROWED = r"^(x_embedder|orig_y_embedder)\."  # SD 3.5's take these from the diffusion model before each run


def load_controlnet(
    path: str | os.PathLike[str], compute: str = "auto", name: str | None = None
) -> comfy.controlnet.ControlBase:
    """`name` is the file's original name, by which ComfyUI tells a shuffle ControlNet."""
    file = open_model_file(path)
    if "difference" in file.tensors:  # ComfyUI would load it without the model that it differs from
        verdict.require_kind(file, kinds.CONTROLNET)
    with diagnosis.examining(file, kinds.CONTROLNET):
        with Loading([file], compute) as loading:
            tensors = loading.read(file, file.tensors)
            if "lora_controlnet" in tensors:  # ComfyUI builds it from plain tensors before each run
                return comfy.controlnet.load_controlnet_state_dict(_plain(file, tensors))
            tensors = loading.offer(_with_joined_layers(file, tensors))
            options = loading.options() | _options(Path(name or file.path), tensors)
            net = comfy.controlnet.load_controlnet_state_dict(dict(tensors), model_options=options)
        if net is None:
            raise diagnosis.UnrecognisedError
        if not isinstance(net, comfy.controlnet.T2IAdapter):  # which is small, dense, and checks its own tensors
            load_again = functools.partial(_load_patcher, file.path, compute)
            _finish(loading, net, tensors, loading.origin(Loader.COMPONENT, load_again))
    return net


def _load_patcher(path: Path, compute: str, disable_dynamic: bool = False) -> ModelPatcher:
    patcher: ModelPatcher = load_controlnet(path, compute).control_model_wrapped
    return patcher


def _finish(loading: Loading, net: comfy.controlnet.ControlNet, offered: StateDict, net_origin: Origin) -> None:
    optional = f"{OPTIONAL}|{_BORROWED}" if isinstance(net, comfy.controlnet.ControlNetSD35) else OPTIONAL
    loading.finish(net.control_model_wrapped, net_origin, optional)
    taken = [key for key, tensor in offered.items() if loading.ledger.was_taken(tensor)]
    if absent := dialects.missing_parts(offered, taken):
        raise lacks_tensors(loading.path, absent)
    loading.nan_guard.watch_outputs(net.control_model)


def _options(path: Path, tensors: StateDict) -> dict[str, Any]:
    options: dict[str, Any] = {"global_average_pooling": path.stem.endswith(("_shuffle", "_shuffle_fp16"))}
    # ComfyUI would round norms to the weights' FP8, and run Qwen's Fun ControlNet in the float32 that blocks claim.
    dtype = comfy.utils.weight_dtype(tensors)
    if dtype.itemsize == 1 or (dtype is torch.float32 and "control_img_in.weight" in tensors):
        options["dtype"] = comfy.model_management.unet_dtype(-1, supported_dtypes=[torch.bfloat16, torch.float32])
    return options


def _plain(file: ModelFile, tensors: StateDict) -> StateDict:
    scales.widen_all(file, tensors)
    return {name: weights.decoded(tensor).clone() for name, tensor in tensors.items()}


def _with_joined_layers(file: ModelFile, tensors: StateDict) -> StateDict:
    """ComfyUI would decode diffusers' q, k and v to join them. It gets stand-ins for those, and our joined blocks."""
    if "controlnet_blocks.0.weight" not in tensors:
        return tensors
    translated = diffusers_names.translated(file, tensors)
    if not translated:
        return tensors
    stand_ins = {name: stand_in(*tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    unconverted = dict(stand_ins)
    comfy.model_detection.convert_diffusers_mmdit(unconverted, "")  # it removes those that it converts
    return stand_ins | {name: tensors[name] for name in unconverted} | translated
