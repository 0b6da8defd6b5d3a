"""One Linear layer on each route."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_nibble.commands.layer_bench import peer
from comfy_nibble.kernels import meters, routes
from comfy_nibble.kernels.encode import ENCODABLE, encode
from comfy_nibble.kernels.formats import Format, Packed
from comfy_nibble.kernels.gpu import samples

PEER = "decode-then-matmul"


@dataclass(frozen=True)
class Result:
    seconds: float
    weight_bytes: int
    scratch_bytes: int  # the peak beside the weight, the input and the output
    error: float  # relative RMS, against the decoded weight in float32


def noise(*shape: int, seed: int = 1) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_weight(fmt: Format, outputs: int, columns: int, device: torch.device) -> Packed:
    """Some hundreds of rows, repeated: speed does not depend on the values. Gaussian, if the type has an encoder."""
    if fmt.name in ENCODABLE:
        rows = encode(noise(min(outputs, 509), columns) * columns**-0.5, fmt).to(device)
    else:
        rows = samples.weight(fmt, min(outputs, 509), columns).blocks.to(device)
    return Packed(fmt, rows[torch.arange(outputs, device=device) % len(rows)])


def compare(weight: Packed, tokens: int, dtype: torch.dtype, rounds: int = 5) -> dict[str, Result]:
    device = weight.blocks.device
    x = noise(tokens, weight.shape[1], seed=2).to(device, dtype)
    dense = routes.decode(weight, dtype)
    runs: dict[str, Callable[[], Tensor]] = {
        "dense": lambda: F.linear(x, dense),
        PEER: lambda: F.linear(x, peer.decode(weight, dtype)),
        "exact": lambda: routes.linear(x, weight),
        "fast": lambda: routes.linear(x, weight, fast=True),
    }
    expected = F.linear(x[:64].float(), routes.decode(weight, torch.float32))
    errors = {name: float((run()[:64] - expected).norm() / expected.norm()) for name, run in runs.items()}
    times = meters.seconds(runs, device, rounds)
    results = {}
    for name, run in runs.items():
        scratch = meters.peak_bytes(run, device) - tokens * len(dense) * dtype.itemsize
        held = dense if name == "dense" else weight.blocks
        results[name] = Result(times[name], held.nbytes, scratch, errors[name])
    return results
