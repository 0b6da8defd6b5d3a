"""Why a sound file does not make a diffusion model, in words that say what to do."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from torch.nn import Module

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import dialects, files, kinds, stored
from comfy_nibble.loaders.stored import ModelFile

_DIFFUSERS_ONLY = ("condition_embedder.", "time_guidance_embed.", "time_text_embed.", "conv_in.")
_CONNECTORS = ("audio_embeddings_connector", "video_embeddings_connector")


@contextlib.contextmanager
def explaining(file: ModelFile) -> Iterator[None]:
    """When a model does not add up, a file of another kind, or a lost config, is the likelier cause."""
    try:
        yield
    except ModelFileError as error:
        kind = kinds.kind_of(file)
        if kind is kinds.ADD_ON:
            problem = f"is a {kind.name}. Choose that model as model_name, and this file as add_on."
        elif kind not in (kinds.DIFFUSION_MODEL, kinds.CHECKPOINT, kinds.UNKNOWN):
            problem = f"is a {kind.name}, not a diffusion model. {kind.advice}"
        elif _lacks_config(file, "patchify_proj.weight"):
            problem = (
                f"{str(error).removeprefix(f'{file.path.name} ')} LTX models are built from the `config` in their "
                "metadata, which this file's converter dropped. Use a file that has it, or save the original's "
                f"config beside this one as {files.config_path(file.path).name}."
            )
        else:
            raise
        raise ModelFileError(file.path, problem) from error


def require_config(file: ModelFile) -> None:
    """Without its config, LTX-2 can get the right shapes and the wrong positions and timestep scales."""
    if _lacks_config(file, "audio_patchify_proj.weight"):
        raise ModelFileError(file.path, "is an LTX-2 model that is missing its config.")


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


def _lacks_config(file: ModelFile, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.tensors) and "config" not in dialects.metadata(file)


def undetected(file: ModelFile, error: Exception | None = None) -> ModelFileError:
    """`error` is what ComfyUI raised while it detected or built the model."""
    names = dialects.diffusion_tensors(file)
    if absent := dialects.missing_parts(names):
        return missing(file, absent)
    if any(name.startswith(_DIFFUSERS_ONLY) for name in names):
        return ModelFileError(
            file.path,
            "has diffusers' tensor names, which this ComfyUI cannot translate for its family. "
            "Download the version of this model that was made for ComfyUI, or update ComfyUI.",
        )
    if isinstance(error, KeyError) and "." in str(error):  # detection asked for a tensor
        return missing(file, [str(error.args[0])])
    architecture = file.strings.get("general.architecture")
    called = f" (it calls itself {architecture[:64]!r})" if architecture else ""
    reason = f": {type(error).__name__}: {str(error)[:300]}" if error else ""
    return ModelFileError(
        file.path,
        f"is not a diffusion model that this ComfyUI knows{called}{reason}. "
        "A new model needs a newer ComfyUI: update it. If that does not help, use another file of this model.",
    )


def missing(file: ModelFile, names: Sequence[str]) -> ModelFileError:
    return ModelFileError(
        file.path,
        f"is missing tensors that its model needs: {stored.listed(names)}. "
        "It was converted badly, or is a newer variant: use another file of this model, or update ComfyUI.",
    )


def require_all_of(file: ModelFile, given: Collection[str], model: Module, add_on: ModelFile | None = None) -> None:
    """Raise if ComfyUI built a smaller model than the tensors named in `given` are for."""
    used = model.state_dict().keys()
    if absent := [name for name in dialects.missing_parts(given, used) if hasattr(model, name.partition(".")[0])]:
        raise missing(file, absent)
    if add_on and not used & (dialects.diffusion_tensors(add_on).keys() - dialects.diffusion_tensors(file).keys()):
        raise ModelFileError(
            add_on.path, f"adds nothing that {file.path.name} can use. Choose a module made for it, or none."
        )
