"""Why loading failed, in words that say what to do. Every loader's errors pass through `explaining`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import comfy.model_management

from comfy_nibble.errors import ModelFileError, NibbleError, is_out_of_memory
from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.files import dialects
from comfy_nibble.loaders.files.kinds import Kind
from comfy_nibble.loaders.files.model_file import ModelFile, lacks_tensors
from comfy_nibble.ops.host.native_formats import registered_formats

_DIFFUSERS_ONLY = ("condition_embedder.", "time_guidance_embed.", "time_text_embed.", "conv_in.")


class UnrecognisedError(Exception):
    """ComfyUI's loader returned nothing. `explaining` says why."""


@contextlib.contextmanager
def examining(file: ModelFile, wanted: Kind) -> Iterator[None]:
    """Refuses what the header shows, then explains what goes wrong."""
    with explaining(file.path, wanted, file):
        verdict.require_readable(file, registered_formats(), wanted)
        yield


@contextlib.contextmanager
def explaining(path: Path, wanted: Kind, file: ModelFile | None = None) -> Iterator[None]:
    """ComfyUI's loaders trust the names and shapes that they meet, and fail in any way if those are wrong."""
    try:
        yield
    except Exception as error:
        explanation = _explained(error, path, wanted, file)
        if explanation is error:
            raise
        raise explanation from error


def _explained(error: Exception, path: Path, wanted: Kind, file: ModelFile | None) -> Exception:
    if comfy.model_management.is_oom(error):  # ComfyUI unloads its models when it sees this one
        return error
    if isinstance(error, ModelFileError):
        refusal = error
    elif isinstance(error, NibbleError):
        return error
    elif problem := _fault_of_the_machine(error):
        return NibbleError(f"{path.name} could not be loaded: {problem}")
    else:
        refusal = _fault_of_the_model(path, wanted, file, error)
    if file is None:
        return refusal
    verdict.require_kind(file, wanted)  # when a model does not add up, a file of another kind is the likelier cause
    advice = verdict.config_advice(file)
    if _may_need_a_config(file, wanted) and advice not in str(refusal):
        problem = str(refusal).removeprefix(f"{path.name} ")
        return ModelFileError(path, f"{problem} {advice}")
    return refusal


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
    if file and wanted in verdict.DENOISERS:
        names = dialects.diffusion_tensors(file)
        if absent := dialects.missing_parts(names):
            return lacks_tensors(path, absent)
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
    return wanted in verdict.DENOISERS and verdict.lacks_config(file, "patchify_proj.weight")
