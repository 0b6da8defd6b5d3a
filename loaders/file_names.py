"""Which files make up a model, by their names alone. Imports no torch."""

import glob
import os
import re
from pathlib import Path

CONTAINERS = {".gguf": "GGUF", ".safetensors": "safetensors", ".sft": "safetensors"}

_NUMBERED = re.compile(r"(?P<stem>.*-)\d{5}(?P<ending>-of-(?P<count>\d{5})\..*)", re.IGNORECASE)
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)


def is_index(path: Path) -> bool:
    """Whether it is the JSON that lists the shards of a safetensors model."""
    return _INDEX.fullmatch(path.name) is not None


def config_path(path: Path) -> Path:
    """Where the user may put the `config` that a converter dropped."""
    return path.parent / f"{path.stem}.config.json"


def numbered_part(path: Path, number: int) -> Path:
    """That part of the split model which `path` belongs to; `path` itself if it has no number."""
    match = _NUMBERED.fullmatch(path.name)
    return path.with_name(f"{match['stem']}{number:05}{match['ending']}") if match else path


def numbered_parts(path: Path) -> list[Path]:
    """Symbolic links are not followed: in a download cache only the links have the parts' names."""
    match = _NUMBERED.fullmatch(path.name)
    count = int(match["count"]) if match else 0
    return [numbered_part(path, number) for number in range(1, count + 1)]


def members(path: Path) -> list[Path]:
    """Those of the model's files that exist."""
    parts = [numbered_part(path, 0), *numbered_parts(path)]  # a few publishers count from 0
    candidates = dict.fromkeys([path, config_path(path), *parts, *_shards_of(path)])
    return [candidate for candidate in candidates if os.path.exists(candidate)]


def _shards_of(path: Path) -> list[Path]:
    """The files that a folder stands for, or that lie beside an index and are named as it is."""
    if os.path.isdir(path):
        found = path.glob("*")
    elif is_index(path):
        found = path.parent.glob(glob.escape(path.name.partition(".")[0]) + "*.safetensors")
    else:
        return []
    return sorted(shard for shard in found if shard.suffix.lower() in CONTAINERS)
