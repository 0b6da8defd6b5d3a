"""Run an API-format workflow in ComfyUI, without a server, and print the paths of what it saved."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comfy_nibble.commands import comfyui, headless, terminal, workflow
from comfy_nibble.errors import NibbleError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workflow", type=Path, metavar="WORKFLOW.json", help="saved with File > Export (API)")
    comfyui.add_argument(parser)
    parser.add_argument("--base-directory", type=Path, metavar="DIR", help="holds models, custom_nodes and output")
    parser.add_argument(
        "--set",
        type=workflow.parse_setting,
        action="append",
        default=[],
        metavar="NODE.INPUT=VALUE",
        help="change an input; NODE is an id, a title or a class",
    )
    parser.set_defaults(comfyui_flags=[])
    parser.epilog = "Any other flag after the workflow goes to ComfyUI: --cpu, --lowvram, --verbose and so on."


def results(shown: dict[str, dict[str, Any]]) -> Iterator[str]:
    """The path of each saved file, and each text that an output node showed."""
    import folder_paths

    for node_output in shown.values():
        for kind, items in node_output.items():
            for item in items:
                if isinstance(item, dict) and item.get("type") == "output" and "filename" in item:
                    yield str(Path(folder_paths.get_output_directory(), item.get("subfolder", ""), item["filename"]))
                elif kind == "text":
                    yield str(item)


def run(args: argparse.Namespace) -> None:
    graph = workflow.read(args.workflow)
    folder = comfyui.find(args.comfyui)
    flags = args.comfyui_flags
    for setting in args.set:
        workflow.find_node(graph, setting.node)  # before ComfyUI's slow start
    if base := args.base_directory:
        if not base.is_dir():
            raise NibbleError(f"{base} is not a folder. Give --base-directory the folder that holds models/.")
        (base / "custom_nodes").mkdir(exist_ok=True)  # ComfyUI does not start without it
        flags = [f"--base-directory={base}", *flags]
    # Under the default handler, asyncio holds Ctrl+C back until the running node ends.
    signal.signal(signal.SIGINT, lambda number, frame: signal.default_int_handler(number, frame))
    with (
        tempfile.TemporaryDirectory(prefix="nibble-", ignore_cleanup_errors=True) as scratch,
        terminal.without_decoration(),
    ):
        main = headless.start(folder, Path(scratch), flags)
        import nodes

        for setting in args.set:
            workflow.apply(graph, setting, nodes.NODE_CLASS_MAPPINGS)
        lines = list(results(headless.execute(main, graph)))
    if lines:
        print(*lines, sep="\n")
    else:
        print("The workflow ran, and named no saved file. Previews are not kept.", file=sys.stderr)
