"""Check the pack on this machine and this ComfyUI, and print a report to paste into a bug report."""

import argparse
import dataclasses
import json

from comfy_nibble.commands import comfyui
from comfy_nibble.errors import NibbleError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    comfyui.add_argument(parser)
    parser.set_defaults(comfyui_flags=[])
    parser.epilog = "Any other flag goes to ComfyUI: give it those that you start ComfyUI with."


def run(args: argparse.Namespace) -> None:
    from comfy_nibble.commands.examination import attending, findings

    report = attending.examine(comfyui.find(args.comfyui), args.comfyui_flags)
    if args.json:
        print(json.dumps({"passed": not report.failures, **dataclasses.asdict(report)}, indent=2))
    else:
        print(findings.as_text(report))
    if report.failures:
        raise NibbleError(f"{len(report.failures)} of the checks failed. The report says what to do.")
