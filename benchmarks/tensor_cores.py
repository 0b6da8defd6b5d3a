"""Every GPU route on Flux's layers, whether or not this card's rule picks it, and FP8's matmul beside them.

These are the figures against which the rules in docs/gpu.md are to be checked.
"""

from functools import partial

import torch
from torch import Tensor

from comfy_nibble.kernels import gpu
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.kernels.gpu.device import GPUS, Gpu, gpu_for
from comfy_nibble.measure import layers, meters

LAYERS = [(12288, 3072), (3072, 12288), (3072, 3072)]
TOKENS = [1, 8, 77, 1536, 4608]


def _linear(state: Gpu, x: Tensor, weight: Packed) -> Tensor:
    GPUS[state.device] = state
    return gpu.linear(x, weight, None, bool(state.matmuls))


def _states(card: Gpu) -> dict[str, Gpu]:
    states = {}
    for name, compiler in card.compilers.items():
        for route, matmuls in {"exact": (), "kitchen INT8": ("kitchen",), "torch INT8": ("torch",)}.items():
            state = GPUS[card.device] = Gpu(card.device, {name: compiler}, matmuls)
            if not matmuls or gpu.has_fast(card.device, torch.bfloat16):
                states[f"{name} {route}"] = state
    return states


def main() -> None:
    if not torch.cuda.is_available():
        print("Not measured: there is no GPU.")
        return
    device = torch.device("cuda", torch.cuda.current_device())
    card, one = gpu_for(device), torch.ones((), device=device)
    print(f"{meters.describe(device)}; the rule picks {list(card.compilers)} and {list(card.matmuls)}")
    print("Q4_K against the dense bf16 layer (above 1 is faster). FP8 is its matmul alone, so a ceiling.")
    states = _states(card)
    for outputs, columns in LAYERS:
        weight = layers.random_weight(FORMATS["Q4_K"], outputs, columns, device)
        dense = layers.noise(outputs, columns).to(device, torch.bfloat16)
        for tokens in TOKENS:
            x = layers.noise(tokens, columns).to(dense)
            runs = {name: partial(_linear, state, x, weight) for name, state in states.items()}
            if torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 9):
                x8, dense8 = x.to(torch.float8_e4m3fn), dense.to(torch.float8_e4m3fn)
                runs["FP8"] = partial(torch._scaled_mm, x8, dense8.t(), one, one, out_dtype=x.dtype)
            times = meters.seconds({"dense": partial(torch.nn.functional.linear, x, dense), **runs}, device)
            ratios = ", ".join(f"{name} {times['dense'] / times[name]:.2f}" for name in runs)
            print(f"{outputs} x {columns}, {tokens} tokens: dense {times['dense'] * 1e6:.0f} us; {ratios}", flush=True)


if __name__ == "__main__":
    main()
