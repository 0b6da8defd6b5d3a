"""Time dense, decode-then-matmul and our routes on this machine."""

import argparse
import json
from pathlib import Path

from comfy_nibble.errors import NibbleError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="time this model's main layers")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as in ComfyUI")
    parser.add_argument("--tokens", type=positive, action="append", help="rows of the input; may be repeated")


def run(args: argparse.Namespace) -> None:
    import torch

    from comfy_nibble.commands.layer_bench import results
    from comfy_nibble.kernels import meters
    from comfy_nibble.loaders.files import open_model_file

    file = open_model_file(args.file) if args.file else None
    try:
        device = torch.empty(0, device=args.device or meters.default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise NibbleError(f"torch cannot use the device {args.device!r}. Try --device cpu. ({error})") from error
    dtype = getattr(torch, args.dtype) if args.dtype else results.usual_dtype(device)
    usual_tokens = [1, 77, 1024] if device.type == "cpu" else [1, 77, 1536, 4608]
    found = results.measure(file, device, dtype, args.tokens or usual_tokens)
    print(json.dumps(found, indent=2) if args.json else results.as_text(found))
