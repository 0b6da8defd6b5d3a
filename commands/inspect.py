"""Say what a GGUF or safetensors file is, where it belongs and what it holds."""

import argparse
import json
from pathlib import Path

from comfy_nibble.errors import NibbleError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a model file, any one of its parts, or its folder")
    parser.add_argument("--json", action="store_true", help="print everything, as one JSON object")
    parser.add_argument("--verify", action="store_true", help="read all data; find unfilled and non-finite values")


def run(args: argparse.Namespace) -> None:
    from comfy_nibble.loaders import files, report

    found = report.describe(files.open_model_file(args.file), args.verify)
    print(json.dumps(found, indent=2) if args.json else report.as_text(found))
    if found["problems"]:
        raise NibbleError("\n".join(found["problems"]))
