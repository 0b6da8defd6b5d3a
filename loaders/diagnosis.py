"""Why a sound file does not make a diffusion model, in words that say what to do."""

from collections.abc import Sequence

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import dialects, files, kinds, stored
from comfy_nibble.loaders.stored import ModelFile

_DIFFUSERS_ONLY = ("condition_embedder.", "time_guidance_embed.", "time_text_embed.", "conv_in.")


def undetected(file: ModelFile, error: Exception | None = None) -> ModelFileError:
    """`error` is what ComfyUI raised while it detected or built the model."""
    names = dialects.diffusion_tensors(file)
    absent = dialects.missing_parts(names)
    if isinstance(error, KeyError) and "." in str(error):  # detection asked for a tensor
        absent.append(str(error.args[0]))
    if any(name.startswith(_DIFFUSERS_ONLY) for name in names) and not dialects.missing_parts(names):
        problem = "has diffusers' tensor names, which this ComfyUI cannot translate for its family."
        return refusal(file, problem, "Download the version of this model that was made for ComfyUI.")
    if absent:
        return missing(file, absent)
    architecture = file.strings.get("general.architecture")
    called = f" (it calls itself {architecture[:64]!r})" if architecture else ""
    reason = f": {type(error).__name__}: {str(error)[:300]}" if error else ""
    return refusal(
        file,
        f"is not a diffusion model that this ComfyUI knows{called}{reason}.",
        "A new model needs a newer ComfyUI: update it. If it is up to date, the file may lack tensors.",
    )


def missing(file: ModelFile, names: Sequence[str]) -> ModelFileError:
    return refusal(
        file,
        f"is missing tensors that its model needs: {stored.listed(names)}.",
        "It was converted badly, or is a newer variant: download another file of this model, or update ComfyUI.",
    )


def refusal(file: ModelFile, problem: str, advice: str) -> ModelFileError:
    """The error for a model that does not add up. A file of another kind, or a lost config, is the likelier cause."""
    kind = kinds.kind_of(file)
    if kind is kinds.ADD_ON:
        return ModelFileError(file.path, f"is a {kind.name}. Choose that as model_name, and this file as add_on.")
    if kind not in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.UNKNOWN):
        return ModelFileError(file.path, f"is a {kind.name}, not a diffusion model. {kind.advice}")
    if _lacks_config(file, "patchify_proj.weight"):
        advice = (
            "LTX models are built from the `config` in their metadata, which this file's converter dropped. Download "
            f"a file that has it, or save the original's config beside this one as {files.config_path(file.path).name}."
        )
    return ModelFileError(file.path, f"{problem} {advice}")


def require_config(file: ModelFile) -> None:
    """Without its config, LTX-2 gets the right shapes and the wrong positions and timestep scales."""
    if _lacks_config(file, "audio_patchify_proj.weight"):
        raise refusal(file, "is an LTX-2 model that is missing its config.", "")


def _lacks_config(file: ModelFile, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.tensors) and "config" not in dialects.metadata(file)
