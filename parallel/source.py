"""Where a MODEL came from, so that every rank can load it for itself. No weight crosses the wire."""

import dataclasses
import functools
import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import checkpoint as pipelines
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.host import reload_same, require_same
from comfy_nibble.loaders.model import load_model
from comfy_nibble.parallel import shards, wire
from comfy_nibble.quantize import digests

_LOADERS: tuple[Any, ...] = (load_model, pipelines._patcher)  # each takes a path, and then `compute`


@dataclasses.dataclass(frozen=True)
class Source:
    files: dict[Path, Any]  # the model's, then its add-on's, with their fingerprints
    compute: str
    dtype: Any
    reload: Callable[..., Any]
    ranks: int = 0  # to shard over; 0 for none
    checkpoint: Path | None = None  # whose values replace the files'


def source_of(patcher: Any) -> Source:
    init: Any = patcher.cached_patcher_init or (None, None)
    factory, arguments = init[:2]
    if factory is load:
        source: Source = arguments[0]
        return source
    if factory is reload_same and getattr(arguments[0], "func", None) in _LOADERS:
        reload, files = arguments
        return Source(files, reload.args[1], patcher.model.get_dtype(), reload)
    raise NibbleError(
        "Each rank reads the model from its file, so Parallel needs a model from Load Diffusion Model (Nibble) or "
        "Load Checkpoint (Nibble). To run a model that was quantized in the workflow, use the loader's `quantize` "
        "input, or save the model and load that file."
    )


def load(source: Source, disable_dynamic: bool = False) -> Any:
    """A fresh patcher. A sharded model is never streamed as well."""
    patcher = reload_same(source.reload, source.files, disable_dynamic or bool(source.ranks))
    if source.ranks:
        if source.checkpoint:
            from comfy_nibble.parallel import checkpoint

            checkpoint.restore_unsharded(patcher.model, source.checkpoint)
        shards.mark(patcher.model, source.ranks)
    patcher.cached_patcher_init = load, (source,)
    return patcher


def _digest(path: Path, waiting: Callable[[], object] = lambda: None) -> str:
    return digests.finish([digests.begin(part.path) for part in open_model_file(path).parts], waiting)


def as_json(source: Source, for_other_machines: bool, waiting: Callable[[], object]) -> dict[str, Any]:
    require_same(source.files)
    return {
        "files": [
            [str(path.absolute()), mark, path.name, _digest(path, waiting) if for_other_machines else None]
            for path, mark in source.files.items()
        ],
        "compute": source.compute,
        "dtype": str(source.dtype),
        "ranks": source.ranks,
        "checkpoint": source.checkpoint and str(source.checkpoint),
    }


def _find(folder: Path, name: str, digest: str) -> Path:
    """Two models of one family have the same header and size, so only the contents tell them apart."""
    name = Path(name).name
    found = sorted(folder.rglob(glob.escape(name)))
    for path in found:
        if _digest(path) == digest:
            return path
    problem = f"in {folder} is not the same file as ComfyUI's" if found else f"is not in {folder}"
    raise ModelFileError(Path(name), f"{problem}. Copy it there from the machine that runs ComfyUI.")


def from_json(data: dict[str, Any], models: Path | None) -> Source:
    """A rank on another machine opens nothing outside `models`."""
    if models:
        paths, files = [_find(models, name, digest) for *_, name, digest in data["files"]], {}
    else:
        files = {Path(path): tuple(map(tuple, mark)) for path, mark, *_ in data["files"]}
        paths = list(files)
    dtype, add_on = wire.DTYPES[data["dtype"]], paths[1] if len(paths) > 1 else None
    reload = functools.partial(load_model, paths[0], data["compute"], {"dtype": dtype}, add_on=add_on)
    checkpoint = data["checkpoint"] and local_folder(data["checkpoint"], models)
    return Source(files, data["compute"], dtype, reload, data["ranks"], checkpoint)


def local_folder(name: str, models: Path | None) -> Path:
    if models:
        raise NibbleError("A checkpoint can be saved and loaded by the ranks of one machine only.")
    return Path(name)
