"""List or clear the files that the loaders' `quantize` input has made."""

import argparse
import sys
import time
from pathlib import Path

from comfy_nibble.commands import comfyui
from comfy_nibble.errors import NibbleError
from comfy_nibble.quantize import cache_folder
from comfy_nibble.units import as_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "clear"], default="list")
    comfyui.add_argument(parser)
    add("--base-directory", type=Path, metavar="DIR", help="holds models, if ComfyUI's folder does not")
    add("--models-directory", type=Path, metavar="DIR", help="the models folder, as given to ComfyUI")
    add(
        "--extra-model-paths-config",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="as given to ComfyUI; its own extra_model_paths.yaml is always read",
    )


def run(args: argparse.Namespace) -> None:
    root = _root(args)
    lines = _clear(root) if args.action == "clear" else _list(root)
    print(*lines, sep="\n")


def _list(root: Path) -> list[str]:
    folder = root / cache_folder.LAYOUT
    entries = cache_folder.entries(folder)
    partials = cache_folder.partials(folder)
    lines = []
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        lines.append(f"{used}  {as_size(entry.size):>10}  {entry.path.name}")
    lines += [f"{'unfinished':16}  {as_size(size):>10}  {path.name}" for path, size in partials.items()]
    size = sum(entry.size for entry in entries) + sum(partials.values())
    counts = _counted(len(entries), len(partials))
    return [*lines, f"{counts}, {as_size(size)} of {as_size(cache_folder.limit())}, in {root}"]


def _clear(root: Path) -> list[str]:
    folder = root / cache_folder.LAYOUT
    partials = cache_folder.partials(folder)
    removed, kept = cache_folder.clear(folder)
    swept = [size for path, size in partials.items() if not path.exists()]
    left = [*(entry.path for entry in kept), *cache_folder.partials(folder)]
    if left:
        cache_folder.require_writable(folder)
    lines = [f"In use, so not removed: {path.name}" for path in left]
    size = sum(entry.size for entry in removed) + sum(swept)
    return [*lines, f"Removed {_counted(len(removed), len(swept))}, {as_size(size)}, from {root}"]


def _counted(entries: int, partials: int) -> str:
    return f"{entries} entries and {partials} unfinished" if partials else f"{entries} entries"


def _root(args: argparse.Namespace) -> Path:
    """Where a ComfyUI with the same flags keeps the cache."""
    given = args.models_directory or args.base_directory
    if given and not given.is_dir():
        raise NibbleError(f"{given} is not a folder. Give the folder that ComfyUI was started with.")
    configs = args.extra_model_paths_config
    if given and not configs and not comfyui.is_available(args.comfyui):
        return cache_folder.root(args.models_directory or given / "models", [])
    host = comfyui.find(args.comfyui)
    if (host / "extra_model_paths.yaml").is_file():
        configs = [host / "extra_model_paths.yaml", *configs]
    models = args.models_directory or (args.base_directory or host) / "models"
    return cache_folder.root(models, _configured(host, configs) if configs else [])


def _configured(host: Path, configs: list[Path]) -> list[str]:
    """The folders that these files name for the cache. ComfyUI's own code reads them, and needs no torch for it."""
    sys.path.insert(0, str(host))
    import yaml  # type: ignore[import-untyped]
    from utils.extra_config import load_extra_path_config  # type: ignore[import-not-found]

    from comfy_nibble.ops.host import model_paths

    for config in configs:
        try:
            load_extra_path_config(config)
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise NibbleError(f"ComfyUI cannot read model paths from {config}: {error}. Correct it.") from error
    return model_paths.directories_of(cache_folder.FOLDER)
