"""Lend this machine's GPU to the Parallel node of a ComfyUI on another machine."""

import argparse
import sys
from pathlib import Path

from comfy_nibble.commands import comfyui
from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel import messages, relay, worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    way = parser.add_mutually_exclusive_group(required=True)
    way.add_argument("--connect", metavar="HOST:PORT", help="the NIBBLE_LISTEN address of that ComfyUI")
    way.add_argument("--pipe", action="store_true", help="take commands on stdin, as the node's own workers do")
    models = "the folder with this machine's copies of the model files (default: ComfyUI's models folder)"
    parser.add_argument("--models", type=Path, metavar="DIR", help=models)
    comfyui.add_argument(parser)


def run(args: argparse.Namespace) -> None:
    folder = comfyui.find(args.comfyui)
    if args.pipe:
        sys.path.insert(0, str(folder))
        worker.serve(worker.line_to_parent(), args.models)
    models = args.models or folder / "models"
    if not models.is_dir():
        raise NibbleError(f"{models} is not a folder. Give --models the folder that holds the model files.")
    command = [*worker.WORKER, "--pipe", f"--comfyui={folder}", f"--models={models}"]
    sys.exit(relay.serve(messages.address(args.connect, "--connect"), command))
