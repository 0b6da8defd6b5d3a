"""List or clear the files that the loaders' `quantize` input has made."""

import argparse
import time
from pathlib import Path

from comfy_nibble.commands import comfyui
from comfy_nibble.loaders.units import as_size
from comfy_nibble.quantize import store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    comfyui.add_argument(parser)
    parser.add_argument("--base-directory", type=Path, metavar="DIR", help="holds models, if ComfyUI's folder does not")


def run(args: argparse.Namespace) -> None:
    root = (args.base_directory or comfyui.find(args.comfyui)) / "models" / store.FOLDER
    if args.action == "clear":
        removed, held = store.clear(root / store.LAYOUT)
        lines = [f"In use, so not removed: {entry.path.name}" for entry in held]
        lines.append(f"Removed {len(removed)} entries, {as_size(sum(entry.size for entry in removed))}, from {root}")
    else:
        found = store.entries(root / store.LAYOUT)[::-1]
        when = [time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used)) for entry in found]
        lines = [f"{at}  {as_size(entry.size):>10}  {entry.path.name}" for at, entry in zip(when, found, strict=True)]
        size = as_size(sum(entry.size for entry in found))
        lines.append(f"{len(found)} entries, {size} of {as_size(store.limit())}, in {root}")
    print("\n".join(lines))
