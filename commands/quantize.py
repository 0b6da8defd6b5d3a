"""Quantize a model to a GGUF, or to one of ComfyUI's own formats."""

import argparse
import contextlib
import math
import sys
from pathlib import Path

from comfy_nibble.commands import comfyui
from comfy_nibble.errors import NibbleError
from comfy_nibble.quantize import digests, presets


def lora(text: str) -> tuple[Path, float]:
    """FILE[:STRENGTH]. A path may have colons of its own."""
    name, _, strength = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if name and math.isfinite(float(strength)):
            return Path(name), float(strength)
    return Path(text), 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a safetensors or GGUF file, or a folder of shards")
    add("--to", required=True, metavar="PRESET", help=", ".join(presets.presets()))
    add("-o", "--output", type=Path, metavar="FILE", help="default: SOURCE-PRESET, beside the source")
    add("--recipe", type=Path, metavar="FILE", help="`pattern = type` rules, one a line; the first match wins")
    add("--lora", type=lora, action="append", default=[], metavar="FILE[:STRENGTH]", help="bake it in; needs ComfyUI")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--dry-run", action="store_true", help="print each tensor's type, and write nothing")
    comfyui.add_argument(parser)


def _preset(args: argparse.Namespace) -> presets.Preset:
    with contextlib.suppress(NibbleError):
        return presets.preset_named(args.to)
    if args.to[:1].upper() not in "QI":  # it may be a format that this ComfyUI has added
        with contextlib.suppress(NibbleError):
            comfyui.make_importable(args.comfyui)
            import comfy.quant_ops  # noqa: F401
    return presets.preset_named(args.to)


def run(args: argparse.Namespace) -> None:
    preset = _preset(args)
    # Importing torch keeps one core busy for seconds. This runs on another, for as long as we keep the result.
    _early = digests.begin(args.source) if args.source.is_file() and not args.dry_run else None
    from tqdm import tqdm

    from comfy_nibble.loaders.files import open_model_file
    from comfy_nibble.quantize import convert, plans, recipes, report, sources

    recipe = args.recipe and recipes.parse(args.recipe.read_text(encoding="utf-8-sig", errors="replace"))
    file, name = open_model_file(args.source), f"{convert.stem(args.source)}-{preset.name}{convert.suffix(preset)}"
    target = args.output or args.source.absolute().with_name(name)
    target = target / name if target.is_dir() else target
    container, source = convert.container_for(target, preset), sources.of_file(file)
    if args.lora or (source.family.foreign and _has_comfyui(args)):
        comfyui.make_importable(args.comfyui)
        from comfy_nibble.quantize import live

        if args.overwrite and target.exists() and any(path.exists() and target.samefile(path) for path, _ in args.lora):
            raise NibbleError(f"{target} is one of the LoRAs, which are never replaced. Choose another name.")
        source = sources.of_file(file)
        source = live.with_loras(source, args.lora) if args.lora else source
    plan = plans.make(source, preset, recipe, container)
    if args.dry_run:
        print(report.preview(plan))
        return
    with tqdm(unit="B", unit_scale=True, leave=False, delay=0.5, mininterval=0.2 if sys.stderr.isatty() else 5) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        done = convert.write(plan, target, progress, args.overwrite)
    print(f"{done}\n{target}")


def _has_comfyui(args: argparse.Namespace) -> bool:
    with contextlib.suppress(NibbleError):
        return bool(args.comfyui or comfyui.find())
    return False
