"""Every GPU route on Flux's layers, whether or not this card's rule picks it, and FP8's matmul beside them.

These are the figures against which the rules in docs/internals/gpu.md are to be checked.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfy_nibble.commands.layer_bench import contestants
from comfy_nibble.kernels import gpu, meters, portable
from comfy_nibble.kernels.encode import encode
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.kernels.gpu import samples
from comfy_nibble.kernels.gpu.device import GPUS, Gpu, gpu_for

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


def _by_rows(values: Tensor, largest: int, rounded: Callable[[Tensor], Tensor]) -> Tensor:
    step = values.abs().amax(1, keepdim=True) / largest
    return rounded(values / step).float() * step.float()


def print_errors() -> None:
    """Arithmetic alone, so it needs no GPU."""
    kinds: dict[str, Callable[[Tensor], Tensor]] = {
        "rotated INT8": lambda t: _by_rows(samples.rotated(t), 127, torch.round),
        "FP8": lambda t: _by_rows(t, 448, lambda scaled: scaled.to(torch.float8_e4m3fn)),
    }
    x, dense = contestants.noise(1152, 3072).split([128, 1024])
    print("Output error as a multiple of the format's own; auto allows 1.05.")
    for name in ("Q3_K", "Q4_0", "Q4_K", "Q5_K", "Q6_K"):
        weight = portable.decoded(Packed(FORMATS[name], encode(dense, FORMATS[name])))
        own = (x @ (weight - dense).T).norm()
        errors = {kind: (cast(x) @ cast(weight).T - x @ dense.T).norm() / own for kind, cast in kinds.items()}
        print(name, ", ".join(f"{kind} {error:.2f}" for kind, error in errors.items()))


def main() -> None:
    print_errors()
    if not torch.cuda.is_available():
        print("Speeds are not measured: there is no GPU.")
        return
    device = torch.device("cuda", torch.cuda.current_device())
    card = gpu_for(device)
    one = torch.ones((), device=device)
    print(f"{meters.describe(device)}; the rule picks {list(card.compilers)} and {list(card.matmuls)}")
    print("Q4_K against the dense bf16 layer (above 1 is faster). FP8 is its matmul alone, so a ceiling.")
    states = _states(card)
    for outputs, columns in LAYERS:
        weight = contestants.random_weight(FORMATS["Q4_K"], outputs, columns, device)
        dense = contestants.noise(outputs, columns).to(device, torch.bfloat16)
        for tokens in TOKENS:
            x = contestants.noise(tokens, columns).to(dense)
            runs = {name: partial(_linear, state, x, weight) for name, state in states.items()}
            if torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 9):
                x8 = x.to(torch.float8_e4m3fn)
                dense8 = dense.to(torch.float8_e4m3fn)
                runs["FP8"] = partial(torch._scaled_mm, x8, dense8.t(), one, one, out_dtype=x.dtype)
            times = meters.seconds({"dense": partial(torch.nn.functional.linear, x, dense), **runs}, device)
            ratios = ", ".join(f"{name} {times['dense'] / times[name]:.2f}" for name in runs)
            print(f"{outputs} x {columns}, {tokens} tokens: dense {times['dense'] * 1e6:.0f} us; {ratios}", flush=True)


if __name__ == "__main__":
    main()
