"""The `nibble` command. Exit status: 0 done, 1 bad input, 2 wrong call."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from comfy_nibble.errors import NibbleError

# Each is a module in commands/ with `add_arguments(parser)` and `run(args)`. Its docstring is its help.
COMMANDS = [
    "run",
    "quantize",
    "cache",
    "inspect",
    "bench",
]
INTERRUPTED = 130  # what shells report after Ctrl+C


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nibble", description="Fast GGUF and FP8 models for ComfyUI.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"comfy_nibble.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)  # a Windows pipe lacks most letters otherwise
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if "comfyui_flags" in args:
        args.comfyui_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        args.run(args)
    except (NibbleError, OSError) as error:
        print(f"nibble: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
