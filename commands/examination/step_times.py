"""A step of a small Q4_0 model, beside the dense model's and the peer's."""

import contextlib
import functools
from pathlib import Path

import comfy.model_management
import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_nibble.commands.layer_bench import contestants, peer
from comfy_nibble.kernels import meters
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.trial.small_model import SmallModel
from comfy_nibble.ops.host import trial_steps
from comfy_nibble.ops.host.types import ModelPatcher

_QTYPE = "Q4_0"
# The width and the image's tokens. A GPU needs more work than Python takes to hand out.
_ON_A_CPU = 512, 64
_ON_A_GPU = 1024, 4096


@torch.inference_mode()
def measure(folder: Path) -> dict[str, float]:
    is_cpu = comfy.model_management.is_device_cpu(comfy.model_management.get_torch_device())
    width, tokens = _ON_A_CPU if is_cpu else _ON_A_GPU
    model = SmallModel(folder, width, tokens, _QTYPE)
    patchers = {
        "dense": model.dense(),
        contestants.PEER: _as_the_peer_runs_it(model),
        "exact": model.packed("exact", disable_dynamic=True),
        "fast": model.packed("fast", disable_dynamic=True),
    }
    meters.warm_heap()
    with contextlib.ExitStack() as stack:
        for patcher in patchers.values():
            stack.enter_context(trial_steps.loaded(patcher))
        steps = {name: functools.partial(model.step, patcher) for name, patcher in patchers.items()}
        return meters.seconds(steps, model.device, rounds=4)


def _as_the_peer_runs_it(model: SmallModel) -> ModelPatcher:
    """The dense model, with Linears that decode the file's whole weight at each call."""
    patcher = model.dense()
    tensors = open_model_file(model.path).tensors
    for name, layer in patcher.model.diffusion_model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            blocks = tensors[f"{name}.weight"].raw().view(layer.out_features, -1).to(model.device, copy=True)
            bias = model.values[f"{name}.bias"].to(model.device, model.dtype)
            vars(layer)["forward"] = functools.partial(_decode_then_multiply, Packed(FORMATS[_QTYPE], blocks), bias)
    return patcher


def _decode_then_multiply(weight: Packed, bias: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, peer.decode(weight, x.dtype), bias)
