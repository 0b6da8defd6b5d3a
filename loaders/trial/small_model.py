"""A Flux of two blocks with random weights, as a GGUF file that gguf-py writes, and as the values that it holds."""

import math
from pathlib import Path

import comfy.model_management
import comfy.sd
import gguf
import torch
from torch import Tensor

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.host import trial_steps
from comfy_nibble.ops.host.types import ModelPatcher

_HEAD = 128  # the width of a head, and the least of a model
_CHANNELS = 16
_PATCH = 2
_TEXT_TOKENS = 8
_RANK = 4
_LORA_STRENGTH = 0.75
# Relative error from the dense model, with room for TF32, float16 sums and 8-bit attention. The LoRA adds 0.57.
_TOLERANCES = {torch.float32: 3e-3, torch.float16: 3e-2, torch.bfloat16: 5e-2}


def _linears(width: int) -> dict[str, tuple[int, int]]:
    """By name, the numbers of outputs and inputs."""
    pixels = _CHANNELS * _PATCH**2
    shapes = {
        "img_in": (width, pixels),
        "txt_in": (width, width),
        "time_in.in_layer": (width, 256),
        "time_in.out_layer": (width, width),
        "single_blocks.0.modulation.lin": (3 * width, width),
        "single_blocks.0.linear1": (7 * width, width),
        "single_blocks.0.linear2": (width, 5 * width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "final_layer.linear": (pixels, width),
    }
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        shapes[f"{stream}_mod.lin"] = 6 * width, width
        shapes[f"{stream}_attn.qkv"] = 3 * width, width
        shapes[f"{stream}_attn.proj"] = width, width
        shapes[f"{stream}_mlp.0"] = 4 * width, width
        shapes[f"{stream}_mlp.2"] = width, 4 * width
    return shapes


_NORMS = [
    f"{attention}.norm.{side}_norm.weight"
    for attention in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0")
    for side in ("query", "key")
]


class SmallModel:
    """Make it and use it under one `torch.inference_mode()`, as ComfyUI runs its nodes."""

    def __init__(self, folder: Path, width: int = _HEAD, image_tokens: int = 16, qtype: str = "Q8_0") -> None:
        self._generator = torch.Generator().manual_seed(0)  # torch's own is the user's
        self.path = folder / f"trial-{width}-{qtype}.gguf"
        self.device: torch.device = comfy.model_management.get_torch_device()
        self.dtype = _usual_dtype(self.device)
        self.tolerance = _TOLERANCES[self.dtype]
        self.values = self._write(_linears(width), gguf.GGMLQuantizationType[qtype])
        self.lora = self._random_lora(_linears(width))
        side = _PATCH * math.isqrt(image_tokens)
        self._latent = self._noise(1, _CHANNELS, side, side).to(self.device)
        self._text = self._noise(1, _TEXT_TOKENS, width).to(self.device)
        self._sigma = torch.full((1,), 0.5, device=self.device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _write(self, linears: dict[str, tuple[int, int]], qtype: gguf.GGMLQuantizationType) -> dict[str, Tensor]:
        values = {name: 1 + 0.05 * self._noise(_HEAD) for name in _NORMS}
        values |= {f"{name}.bias": 0.1 * self._noise(outputs) for name, (outputs, _) in linears.items()}
        writer = gguf.GGUFWriter(self.path, "flux")
        for name, vector in values.items():
            writer.add_tensor(name, vector.numpy())
        for name, (outputs, inputs) in linears.items():
            blocks = gguf.quantize((self._noise(outputs, inputs) / math.sqrt(inputs)).numpy(), qtype)
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=qtype)
            values[f"{name}.weight"] = torch.from_numpy(gguf.dequantize(blocks, qtype))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return values

    def _random_lora(self, linears: dict[str, tuple[int, int]]) -> dict[str, Tensor]:
        """No alpha, rank or strength is 1, so that a mistake about any of them shows."""
        lora = {}
        for name, (outputs, inputs) in linears.items():
            lora[f"diffusion_model.{name}.lora_up.weight"] = self._noise(outputs, _RANK) / math.sqrt(_RANK)
            lora[f"diffusion_model.{name}.lora_down.weight"] = self._noise(_RANK, inputs) / math.sqrt(inputs)
            lora[f"diffusion_model.{name}.alpha"] = torch.tensor(_RANK / 2)
        return lora

    def dense(self) -> ModelPatcher:
        """By ComfyUI's own loader, whose layers keep their tensors' dtype while DynamicVRAM is on."""
        tensors = {name: values.to(self.dtype) for name, values in self.values.items()}
        patcher: ModelPatcher = comfy.sd.load_diffusion_model_state_dict(
            tensors, model_options={"dtype": self.dtype}, disable_dynamic=True
        )
        return patcher

    def packed(self, compute: str = "exact", disable_dynamic: bool = False) -> ModelPatcher:
        return load_model(self.path, compute, {"dtype": self.dtype}, disable_dynamic)

    def with_lora(self, patcher: ModelPatcher) -> ModelPatcher:
        patched: ModelPatcher = comfy.sd.load_lora_for_models(patcher, None, self.lora, _LORA_STRENGTH, 0)[0]
        return patched

    def step(self, patcher: ModelPatcher) -> Tensor:
        """The network's own output, for a model that is loaded."""
        return (self._latent - trial_steps.step(patcher, self._latent, self._sigma, self._text)) / self._sigma

    def output(self, patcher: ModelPatcher) -> Tensor:
        with trial_steps.loaded(patcher):
            return self.step(patcher)


def _usual_dtype(device: torch.device) -> torch.dtype:
    if comfy.model_management.should_use_bf16(device):
        return torch.bfloat16
    return torch.float16 if comfy.model_management.should_use_fp16(device) else torch.float32


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite if a value is not a number."""
    error = float((found - expected).norm() / expected.norm())
    return error if math.isfinite(error) else math.inf
