"""Which ComfyUI this is, whether we have tested it, and what an earlier start found out about it."""

import contextlib
import functools
import hashlib
import inspect
import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import comfy.sd
import comfyui_version
import torch

from comfy_nibble import safety
from comfy_nibble.ops.host import storages
from comfy_nibble.safety import Feature

_PACK = Path(__file__).parents[2]


class HostBuild(NamedTuple):
    comfyui: str
    source: str  # a digest, since many commits and forks share a version
    kitchen: str
    aimdo: str


# Those that the tests have passed on. `nibble doctor` prints these four fields.
TESTED = (
    HostBuild("0.30.0", "ad43de3d8e48", "0.2.26", "0.4.11"),
    HostBuild("0.33.0", "2b33f9652d8f", "0.2.45", "0.6.2"),
)


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def _digest(contents: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content.replace(b"\r\n", b"\n"))  # as git checks files out on Windows
    return digest.hexdigest()[:12]


def _source_digest(folder: Path, *patterns: str) -> str:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern), key=str)]
    return _digest(path.read_bytes() for path in paths)


@functools.cache
def installed() -> HostBuild:
    """The digest covers the files in which ComfyUI loads, moves and patches a model."""
    source = _source_digest(Path(inspect.getfile(comfy.sd)).parent, "*.py", "weight_adapter/*.py")
    return HostBuild(comfyui_version.__version__, source, version_of("comfy-kitchen"), version_of("comfy-aimdo"))


def _record() -> Path:
    """One for each ComfyUI, version of the pack, and way of running."""
    ours = _source_digest(_PACK, "ops/**/*.py", "loaders/trial/*.py")
    device = comfy.model_management.get_torch_device()
    already_off = [feature.name for feature in (Feature.PREFETCH, Feature.BRANCHES) if safety.is_off(feature)]
    facts = [*installed(), ours, torch.__version__, device.type, storages.streams_from_files(), already_off]
    return safety.state_folder() / "hosts" / f"{_digest([json.dumps(facts).encode()])}.json"


class HostRecord:
    """The features that the first load switched off, with the reasons."""

    def __init__(self) -> None:
        self._path = _record()

    def read(self) -> dict[Feature, str] | None:
        """None if there is no record, or a damaged one."""
        try:
            return {Feature[name]: str(reason) for name, reason in json.loads(self._path.read_bytes()).items()}
        except (OSError, ValueError, KeyError, AttributeError):
            return None

    def write(self, switched_off: dict[Feature, str]) -> None:
        with contextlib.suppress(OSError):  # then the next start checks again
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps({each.name: why for each, why in switched_off.items()}), encoding="utf-8")

    def erase(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
