"""The cache's folder: its entries, their order of use, and their removal. Imports no torch."""

import contextlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comfy_nibble.errors import NibbleError
from comfy_nibble.quantize import disk

FOLDER = "nibble_cache"  # in ComfyUI's models folder
LAYOUT = "v1"  # a subfolder, so that another layout can stand beside this one
SOURCES = "sources"  # in that: the sha256 of each source, for as long as its file stays the same
LIMIT = "NIBBLE_CACHE_GB"

_ENTRY = re.compile(r".+\.([0-9a-f]{32})\.(gguf|safetensors)", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    path: Path
    key: str
    size: int
    used: float

    def remove(self) -> bool:
        """Unless a process is using it."""
        if removed := disk.remove_unless_held(self.path):
            record_of(self.path.parent, self.key).unlink(missing_ok=True)
        return removed


def limit() -> float:
    text = os.environ.get(LIMIT) or "100"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise NibbleError(f"{LIMIT} is {text!r}. Set it to a number of gigabytes, such as 100.")


def record_of(folder: Path, key: str) -> Path:
    """It vouches for the entry's size and time. Its own time is the last use: a loaded entry's must not change."""
    return folder / f"{key}.json"


def read_record(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    return {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    with disk.publishing(path, 0, overwrite=True) as file:
        file.write(json.dumps(record).encode())


def entries(folder: Path) -> list[Entry]:
    """The least recently used first. A file that we did not name is not an entry."""
    found = []
    for path in folder.glob("*"):
        if (match := _ENTRY.fullmatch(path.name)) and path.is_file() and not path.is_symlink():
            record = record_of(folder, match[1])
            with contextlib.suppress(FileNotFoundError):  # another process is removing it
                found.append(
                    Entry(path, match[1], path.stat().st_size, record.stat().st_mtime if record.exists() else 0)
                )
    return sorted(found, key=lambda entry: entry.used)


def evict(folder: Path, room: float) -> None:
    """Until the entries take no more than `room` bytes, or all that are left are in use."""
    found = entries(folder)
    size = sum(entry.size for entry in found)
    for entry in found:
        if size > room and entry.remove():
            size -= entry.size


def clear(folder: Path) -> tuple[list[Entry], list[Entry]]:
    """The entries that were removed, and those in use."""
    disk.sweep(folder)
    for memo in (folder / SOURCES).glob("[0-9a-f]" * 32 + ".json"):
        memo.unlink(missing_ok=True)
    found = entries(folder)
    removed = [entry for entry in found if entry.remove()]
    return removed, [entry for entry in found if entry not in removed]
