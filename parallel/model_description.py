"""Where a MODEL came from, so that every rank can load it for itself.

The only weights that cross the wire are those that were quantized in the workflow, which no file holds.
"""

import dataclasses
import functools
import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.sd

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import checkpoint as pipelines
from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.building.loading import reload_same, require_same
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.files.opening import CONTAINERS, fingerprint
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.compute import share_of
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
    linears: dict[str, Any] | None = None  # weights that replace the files', as `live.rebuilt` takes them
    error_share: float = 1.0  # of those


def _of_comfyuis(factory: Any, arguments: Any, dtype: Any) -> Source:
    """Our loader reads the same file, so that the ranks share one mapping of it, and can shard it."""
    path, is_bare = Path(arguments[0]), factory is comfy.sd.load_diffusion_model
    options = arguments[1 if is_bare else 6]
    if path.suffix.lower() not in CONTAINERS:
        raise ModelFileError(path, "is not a safetensors file, which Parallel needs. Save the model as one.")
    tensors = open_model_file(path).tensors
    inner = [t for name, t in tensors.items() if name.startswith("model.diffusion_model.")] or tensors.values()
    is_rounded = dtype.itemsize == 1 and any(t.dtype != dtype and t.numel > 1 for t in inner)  # its norms, too
    if is_rounded or options.keys() - {"dtype"}:
        raise NibbleError(
            f"Parallel cannot repeat how {path.name} was converted on loading. Load it with Load Diffusion Model "
            "(Nibble) or Load Checkpoint (Nibble), whose `quantize` input makes FP8."
        )
    bare = functools.partial(load_model, path, "exact", options)
    reload = bare if is_bare else functools.partial(pipelines._patcher, path, "exact", None, "model")
    return Source({path: fingerprint(path)}, "exact", dtype, reload)


def _of_loader(init: Any, dtype: Any) -> Source:
    factory, arguments = init[:2] if init else (None, [])
    if factory is load:
        source: Source = arguments[0]
        return source
    if factory is reload_same and getattr(arguments[0], "func", None) in _LOADERS:
        reload, files = arguments
        return Source(files, reload.args[1], dtype, reload)
    if factory in (comfy.sd.load_diffusion_model, comfy.sd.load_checkpoint_guess_config):
        return _of_comfyuis(factory, arguments, dtype)
    raise NibbleError(
        "Each rank reads the model from its file, and this model's loader does not say which that is. Load it with "
        "Load Diffusion Model (Nibble), or save it and load that file."
    )


def source_of(patcher: Any) -> Source:
    init, dtype = patcher.cached_patcher_init, patcher.model.get_dtype()
    if not (made := rebuilding.Rebuilt.of(patcher)):
        return _of_loader(init, dtype)
    if (first := _of_loader(made.first_init, dtype)).checkpoint:
        raise NibbleError("A model that was restored from a checkpoint cannot be quantized. Quantize it before saving.")
    share = share_of(patcher.model)
    return dataclasses.replace(first, ranks=0, compute=made.compute, linears=made.linears(), error_share=share)


def is_as_loaded(patcher: Any) -> bool:
    """Whether `load` would give the very model that the patcher has."""
    return patcher.cached_patcher_init[0] in (load, reload_same)


def require_same_rest(patcher: Any, fresh: Any, source: Source) -> None:
    """ComfyUI's loaders take no fingerprint. The quantized weights must not meet the norms of a newer file."""
    if made := rebuilding.Rebuilt.of(patcher):
        found = dict(fresh.model.named_parameters())
        for name, old in made.template.named_parameters():
            new = found.get(name)
            if new is None or (old.ndim == 1 and old.dtype == new.dtype and not old.cpu().equal(new.cpu())):
                raise ModelFileError(next(iter(source.files)), "was replaced after it was loaded. Load it again.")


def load(source: Source, disable_dynamic: bool = False) -> Any:
    """A fresh patcher. A sharded model is never streamed as well."""
    patcher = reload_same(source.reload, source.files, disable_dynamic or bool(source.ranks))
    source = dataclasses.replace(source, dtype=patcher.model.get_dtype())
    if linears := source.linears:
        patcher = rebuilding.rebuilt(patcher, lambda key, _: linears[key], source.compute, source.error_share)
    if source.ranks:
        if source.checkpoint:
            from comfy_nibble.parallel import sharded_checkpoint

            sharded_checkpoint.restore_unsharded(patcher.model, source.checkpoint)
        shards.mark(patcher.model, source.ranks)
    patcher.cached_patcher_init = load, (source,)
    return patcher


def _digest(path: Path, waiting: Callable[[], object] = lambda: None) -> str:
    return digests.of_model(open_model_file(path), waiting)


def as_json(source: Source, for_other_machines: bool, waiting: Callable[[], object]) -> dict[str, Any]:
    require_same(source.files)
    return {
        "files": [
            [str(path.absolute()), mark, path.name, _digest(path, waiting) if for_other_machines else None]
            for path, mark in source.files.items()
        ],
        "compute": source.compute,
        "dtype": str(source.dtype),
        "error_share": source.error_share,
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


def from_json(data: dict[str, Any], linears: dict[str, Any] | None, models: Path | None) -> Source:
    """A rank on another machine opens nothing outside `models`."""
    if models:
        paths, files = [_find(models, name, digest) for *_, name, digest in data["files"]], {}
    else:
        files = {Path(path): tuple(map(tuple, mark)) for path, mark, *_ in data["files"]}
        paths = list(files)
    dtype, add_on = wire.DTYPES[data["dtype"]], paths[1] if len(paths) > 1 else None
    reload = functools.partial(load_model, paths[0], data["compute"], {"dtype": dtype}, add_on=add_on)
    checkpoint = data["checkpoint"] and local_folder(data["checkpoint"], models)
    return Source(files, data["compute"], dtype, reload, data["ranks"], checkpoint, linears, data["error_share"])


def local_folder(name: str, models: Path | None) -> Path:
    if models:
        raise NibbleError("A checkpoint can be saved and loaded by the ranks of one machine only.")
    return Path(name)
