"""The loaders' `quantize` input, and the progress bar that every quantizing node shows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
from comfy_api.latest import io

from comfy_nibble.nodes import folders
from comfy_nibble.quantize import presets
from comfy_nibble.quantize.progress_bar import terminal_bar

NONE = "none"


def quantize_input() -> Any:
    return io.Combo.Input(
        "quantize",
        options=[NONE, *presets.presets()],
        default=NONE,
        optional=True,
        tooltip="Quantizes the file the first time it is loaded, and keeps the result in models/nibble_cache. "
        "Q8_0 is close to lossless at half the size; Q4_K_M is under a third.",
    )


def progress() -> Callable[[int, int], None]:
    """Moves the node's bar and the terminal's, and raises once the user cancels."""
    bar, in_terminal = comfy.utils.ProgressBar(1), terminal_bar()

    def report(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, max(total, 1))
        in_terminal(done, total)

    return report


def quantized(path: Path, quantize: str) -> Path:
    """The file to load. Pass this very object on: the cache keeps the file for as long as it lives."""
    if quantize.lower() == NONE:
        return path
    from comfy_nibble.quantize import cache

    return cache.quantized(path, quantize, folders.cache_root(), progress())
