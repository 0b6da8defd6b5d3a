"""Why loading failed, in words that say what to do. Every loader's errors pass through `explaining`."""

import contextlib
import errno
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import comfy.model_management
import comfy.quant_ops
from torch.nn import Module

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.files import dialects, kinds
from comfy_nibble.loaders.files.kinds import Kind
from comfy_nibble.loaders.files.model_file import ModelFile

_DIFFUSERS_ONLY = ("condition_embedder.", "time_guidance_embed.", "time_text_embed.", "conv_in.")
_CONNECTORS = ("audio_embeddings_connector", "video_embeddings_connector")
# As torch's allocators, C++, Rust and Windows say it.
_NO_MEMORY = re.compile(r"(can't|cannot) allocate memory|not enough memory|out of memory|bad.alloc|paging file", re.I)


class UnrecognisedError(Exception):
    """ComfyUI's loader returned nothing. `explaining` says why."""


@contextlib.contextmanager
def loading(file: ModelFile, wanted: Kind) -> Iterator[None]:
    """Refuses what the header shows, then explains what goes wrong."""
    with explaining(file.path, wanted, file):
        verdict.require_readable(file, comfy.quant_ops.QUANT_ALGOS, wanted)
        yield


@contextlib.contextmanager
def explaining(path: Path, wanted: Kind, file: ModelFile | None = None) -> Iterator[None]:
    """ComfyUI's loaders trust the names and shapes that they meet, and fail in any way if those are wrong."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, NibbleError)
        if comfy.model_management.is_oom(error):  # ComfyUI unloads its models when it sees this one
            raise
        if not is_explained and (problem := _fault_of_the_machine(error)):
            raise NibbleError(f"{path.name} could not be loaded: {problem}") from error
        if is_explained and not isinstance(error, ModelFileError):
            raise
        if file:  # when a model does not add up, a file of another kind is the likelier cause
            verdict.require_kind(file, wanted)
        refusal = error if is_explained else _fault_of_the_model(path, wanted, file, error)
        if file and _may_need_a_config(file, wanted) and verdict.config_advice(file) not in str(refusal):
            problem = str(refusal).removeprefix(f"{path.name} ")
            raise ModelFileError(path, f"{problem} {verdict.config_advice(file)}") from error
        if is_explained:
            raise
        raise refusal from error


def is_out_of_memory(error: Exception) -> bool:
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_enomem or isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _fault_of_the_machine(error: Exception) -> str | None:
    if is_out_of_memory(error):
        return (
            "the machine ran out of memory. Close other programs, unload other models, enlarge the swap or paging "
            "file, or use a smaller quantization."
        )
    if isinstance(error, OSError) and error.errno:
        return f"{error}. The model is not at fault: check the disk's free space and permissions, and run again."
    if isinstance(error, ImportError):
        return f"a package is missing or broken ({_short(error)}). Install ComfyUI's requirements again."
    return None


def _fault_of_the_model(path: Path, wanted: Kind, file: ModelFile | None, error: Exception) -> ModelFileError:
    if file and wanted in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT):
        names = dialects.diffusion_tensors(file)
        if absent := dialects.missing_parts(names):
            return verdict.missing(file, absent)
        if any(name.startswith(_DIFFUSERS_ONLY) for name in names):
            return ModelFileError(
                path,
                "has diffusers' tensor names, which this ComfyUI cannot translate for its family. "
                "Download the version of this model that was made for ComfyUI.",
            )
    if isinstance(error, KeyError) and "." in str(error):  # detection asked for a tensor
        return ModelFileError(path, f"is missing the tensor {error}, which its model needs. Download a complete file.")
    architecture = file.strings.get("general.architecture") if file else None
    called = f" (it calls itself {architecture[:64]!r})" if architecture else ""
    reason = "" if isinstance(error, UnrecognisedError) else f": {_short(error)}"
    return ModelFileError(
        path,
        f"is not {wanted.with_article} that this ComfyUI knows{called}{reason}. "
        "If it is a new model, it needs a newer ComfyUI. Otherwise use another file of this model.",
    )


def _short(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def _may_need_a_config(file: ModelFile, wanted: Kind) -> bool:
    return wanted in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT) and verdict.lacks_config(file, "patchify_proj.weight")


class _AbsentConnector(Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def forward(self, *_: object) -> None:
        raise ModelFileError(
            self.path,
            "has no embeddings connectors, and the text encoder brought none. Give the text encoder loader the "
            "connectors' file that was published with this model, or use a file of the model that has them.",
        )


def remove_absent_connectors(file: ModelFile, given: Collection[str], model: Module) -> None:
    """LTX-2's are often published in the text encoder's second file, and ComfyUI then runs them there."""
    if not any(name.startswith(_CONNECTORS) for name in given):
        for name in model._modules.keys() & _CONNECTORS:
            setattr(model, name, _AbsentConnector(file.path))


def require_all_of(file: ModelFile, given: Collection[str], model: Module, add_on: ModelFile | None = None) -> None:
    """Raise if ComfyUI built a smaller model than the tensors named in `given` are for."""
    used = model.state_dict().keys()
    if absent := [name for name in dialects.missing_parts(given, used) if hasattr(model, name.partition(".")[0])]:
        raise verdict.missing(file, absent)
    if add_on and not used & (dialects.diffusion_tensors(add_on).keys() - dialects.diffusion_tensors(file).keys()):
        raise ModelFileError(
            add_on.path, f"adds nothing that {file.path.name} can use. Choose a module made for it, or none."
        )
