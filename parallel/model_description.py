"""A `ReplicaOrigin` as JSON, for a worker. Its `weights` travel apart, as tensors."""

import functools
import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders.building.replacement_layers import NewWeight
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.identity import Identity, Stamp
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.origin import Loader
from comfy_nibble.parallel import wire
from comfy_nibble.parallel.replica_origin import ReplicaOrigin
from comfy_nibble.quantize import digests


class FileDescription(TypedDict):
    path: str  # on ComfyUI's machine
    stamps: list[list[int]]
    name: str  # apart from the path, which another system may not be able to split
    digest: str | None  # for other machines


class ModelDescription(TypedDict):
    files: list[FileDescription]  # the model's, then its add-on's
    compute: str
    dtype: str
    error_share: float
    shard_count: int
    checkpoint: str | None


def as_json(origin: ReplicaOrigin, for_other_machines: bool, waiting: Callable[[], object]) -> ModelDescription:
    """`waiting` is called now and then while a file is hashed, and may raise."""
    origin.require_current()
    files = [
        FileDescription(
            path=str(file.path.absolute()),
            stamps=[list(stamp) for stamp in file.stamps],
            name=file.path.name,
            digest=_digest(file.path, waiting) if for_other_machines else None,
        )
        for file in origin.files
    ]
    return ModelDescription(
        files=files,
        compute=origin.compute,
        dtype=str(origin.dtype),
        error_share=origin.error_share,
        shard_count=origin.shard_count,
        checkpoint=str(origin.checkpoint) if origin.checkpoint else None,
    )


def from_json(data: ModelDescription, weights: Mapping[str, NewWeight] | None, models: Path | None) -> ReplicaOrigin:
    """A rank on another machine opens nothing outside `models`."""
    files = tuple(_copy_in(models, file) if models else _identity(file) for file in data["files"])
    add_on = files[1].path if len(files) > 1 else None
    dtype = wire.DTYPES[data["dtype"]]
    return ReplicaOrigin(
        loader=Loader.MODEL,
        files=files,
        load=functools.partial(load_model, files[0].path, data["compute"], {"dtype": dtype}, add_on=add_on),
        compute=data["compute"],
        dtype=dtype,
        weights=weights,
        error_share=data["error_share"],
        shard_count=data["shard_count"],
        checkpoint=local_folder(data["checkpoint"], models) if data["checkpoint"] else None,
    )


def local_folder(name: str, models: Path | None) -> Path:
    if models:
        raise NibbleError("A checkpoint can be saved and loaded by the ranks of one machine only.")
    return Path(name)


def _identity(file: FileDescription) -> Identity:
    return Identity(Path(file["path"]), tuple(Stamp(*stamp) for stamp in file["stamps"]))


def _copy_in(folder: Path, file: FileDescription) -> Identity:
    """Two models of one family have the same header and size, so only the contents tell them apart."""
    name = Path(file["name"]).name
    found = sorted(folder.rglob(glob.escape(name)))
    for path in found:
        if _digest(path) == file["digest"]:
            return Identity.of(path)
    problem = f"in {folder} is not the same file as ComfyUI's" if found else f"is not in {folder}"
    raise ModelFileError(Path(name), f"{problem}. Copy it there from the machine that runs ComfyUI.")


def _digest(path: Path, waiting: Callable[[], object] = lambda: None) -> str:
    return digests.of_model(open_model_file(path), waiting)
