"""The peer: decode the whole weight in torch operations, then multiply, as ComfyUI-GGUF does."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from comfy_nibble.kernels import portable
from comfy_nibble.kernels.formats import Format, Packed
from comfy_nibble.kernels.meters import seconds

Decoder = Callable[[Packed, torch.dtype], Tensor]
_fastest: dict[tuple[Format, torch.dtype, torch.device], Decoder] = {}


@cache
def ported_decoders() -> dict[str, Callable[..., Tensor]]:
    """ComfyUI-GGUF's decoders by type, as diffusers ships them. Empty without diffusers."""
    if importlib.util.find_spec("diffusers") is None:
        return {}
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return {kind.name: decoder for kind, decoder in dequantize_functions.items()}


def ported(weight: Packed, dtype: torch.dtype, in_float16: bool) -> Tensor:
    fmt = weight.format
    blocks = weight.blocks.view(-1, fmt.block_bytes)
    working_dtype = None if in_float16 else dtype
    values = ported_decoders()[fmt.name](blocks, fmt.block_weights, fmt.block_bytes, working_dtype)
    return values.view(weight.shape).to(dtype)


def decode(weight: Packed, dtype: torch.dtype) -> Tensor:
    """With the faster of the peer's two `dequant_dtype` settings; without the peer, by our portable decoder."""
    if weight.format.name not in ported_decoders():
        return portable.decoded(weight, dtype)
    key = (weight.format, dtype, weight.blocks.device)
    if key not in _fastest:
        settings = {"default": partial(ported, in_float16=True), "target": partial(ported, in_float16=False)}
        times = seconds({name: partial(run, weight, dtype) for name, run in settings.items()}, weight.blocks.device, 3)
        _fastest[key] = settings[min(times, key=times.__getitem__)]
    return _fastest[key](weight, dtype)
