"""What `nibble bench` measures, and its table."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from comfy_nibble.commands.layer_bench import contestants, peer
from comfy_nibble.errors import ModelFileError
from comfy_nibble.kernels import meters, routes
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.loaders.files.model_file import ModelFile

LAYERS_OF_A_FILE = 3


def usual_dtype(device: torch.device) -> torch.dtype:
    """What ComfyUI runs most models in."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32 if device.type == "cpu" else torch.float16


def _weights(file: ModelFile | None, device: torch.device) -> Iterator[tuple[str, Packed]]:
    """One layer of each type and shape that holds most of the file; without a file, one of Flux's MLP layers."""
    if file is None:
        yield "random weights", contestants.random_weight(FORMATS["Q4_K"], 3072, 12288, device)
        return
    kinds = collections.defaultdict(list)
    for tensor in file.tensors.values():
        is_matrix = tensor.size > 0 and len(tensor.shape) == 2
        if is_matrix and tensor.format and tensor.shape[1] % tensor.format.block_weights == 0:
            kinds[tensor.format, tensor.shape].append(tensor)
    if not kinds:
        raise ModelFileError(file.path, "has no matrix of a type that we multiply. Choose a GGUF model.")
    commonest = sorted(kinds, key=lambda kind: -sum(tensor.numel for tensor in kinds[kind]))
    for fmt, shape in commonest[:LAYERS_OF_A_FILE]:
        tensor = kinds[fmt, shape][0]
        yield tensor.name, Packed(fmt, tensor.raw().view(shape[0], -1).to(device, copy=True))


def _row(name: str, weight: Packed, tokens: int, dtype: torch.dtype) -> dict[str, object]:
    has_ported_decoder = weight.format.name in peer.ported_decoders()
    results = contestants.compare(weight, tokens, dtype, rounds=4)
    return {
        "layer": name,
        "type": weight.format.name,
        "shape": weight.shape,
        "tokens": tokens,
        "peer": "ComfyUI-GGUF's decoder" if has_ported_decoder else "our portable decoder",
        "routes": {route: dataclasses.asdict(result) for route, result in results.items()},
    }


def measure(file: ModelFile | None, device: torch.device, dtype: torch.dtype, tokens: Sequence[int]) -> dict[str, Any]:
    meters.warm_heap()
    rows = []
    for name, weight in _weights(file, device):
        for count in tqdm(tokens, weight.format.name, leave=False, disable=None):
            rows.append(_row(name, weight, count, dtype))
    has_fast = routes.backend(device).has_fast(device, dtype)
    return {
        "device": meters.describe(device),
        "dtype": str(dtype).removeprefix("torch."),
        "has_fast": has_fast,
        "layers": rows,
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [f"{report['device']}, {report['dtype']}"]
    for row in report["layers"]:
        outputs, columns = row["shape"]
        lines += ["", f"{row['layer']!a}: {row['type']} {outputs} x {columns}, tokens: {row['tokens']}"]
        lines.append(f"  {'':20}{'ms':>10}{'speed':>9}{'weight MiB':>12}{'scratch MiB':>13}{'error':>10}")
        for route, result in row["routes"].items():
            speed = row["routes"]["dense"]["seconds"] / result["seconds"]
            time = f"{result['seconds'] * 1e3:10.3f}{speed:8.2f}x"
            memory = f"{result['weight_bytes'] / 2**20:12.1f}{result['scratch_bytes'] / 2**20:13.1f}"
            lines.append(f"  {route:20}{time}{memory}{result['error']:10.1e}")
    peers = " and ".join(sorted({row["peer"] for row in report["layers"]}))
    lines += ["", "Speed is against dense. Error is relative RMS, against the decoded weight in float32."]
    lines.append(f"{contestants.PEER} used {peers}. ComfyUI-GGUF's comes with the diffusers package.")
    if not report["has_fast"]:
        lines.append("This device has no 8-bit route, so fast is the same as exact.")
    return "\n".join(lines)
