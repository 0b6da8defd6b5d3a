"""One to four GGUF and safetensors files become a CLIP."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.sd
from torch import Tensor

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import kinds, scales, tracking
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.stored import ModelFile, StoredTensor, listed
from comfy_nibble.loaders.text import llama_cpp, tokenizers, towers
from comfy_nibble.loaders.text.loading import TextLoading

PathLike = str | os.PathLike[str]

# By the start of ComfyUI's name for the encoder, the tokenizer that it takes from the file.
_TOKENIZERS = {
    "spiece_model": ("GEMMA_2", "GEMMA_3", "T5_GEMMA", "JINA"),
    "tekken_model": ("MISTRAL", "MINISTRAL"),
    "tokenizer_json": ("GEMMA_4", "GPT_OSS"),
}
_UMT5 = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
# These take no image, and with a tower ComfyUI would build Gemma 3 4B for writing text only.
_TEXT_ONLY_TYPES = ("lumina2", "newbie", "flux", "flux2")
_WRAPPED = re.compile(r"^(text_encoders\.)?\w+\.transformer\.")  # as stable-diffusion.cpp and CLIPSave write it
_LTX_PROJECTION = re.compile(r"text_embedding_projection\.|_embeddings_connector\.")
_BLOCK = re.compile(r"(.*?(?:layers|blocks?|layer)\.)\d+\.")
_FINAL_NORM = re.compile(r"^(model\.|model\.language_model\.)?norm\.weight$|final_layer_norm\.weight$")
# Published files carry these, and ComfyUI's encoders, or some of them, have no use for them.
_SPARE = re.compile(
    r"(^|\.)(lm_head|decoder|mtp|pooler|visual|vision_model|vision_tower|multi_modal_projector|visual_projection)\."
    r"|^encoder\.embed_tokens\.|_embeddings_connector\.|\.in_proj_(weight|bias)$"
    rf"|(position_ids|inv_freq|logit_scale|text_projection(\.weight)?|{'|'.join(scales.COMPANIONS + tokenizers.KEYS)})$"
)


def clip_types() -> list[str]:
    return [member.name.lower() for member in comfy.sd.CLIPType]


def load_text_encoder(
    paths: Sequence[PathLike],
    clip_type: str = "stable_diffusion",
    mmproj: PathLike | None = "auto",
    compute: str = "auto",
    embedding_directory: Any = None,
    model_options: dict[str, Any] | None = None,
    disable_dynamic: bool = False,
    originals: Sequence[PathLike] = (),
) -> Any:
    """`mmproj` is a file, None, or "auto" to look beside the files, or beside the `originals` of converted ones."""
    clip_type = "stable_diffusion" if clip_type == "sdxl" else clip_type  # ComfyUI's nodes offer it under both names
    if clip_type not in clip_types() or not 1 <= len(paths) <= 4:
        raise NibbleError(f"Choose one to four text encoders, and one of the types {', '.join(clip_types())}.")
    files = [open_model_file(path) for path in paths]
    for file in files:
        _require_encoder(file)
    folders = [Path(path).parent for path in originals or paths]
    owner, tower, about_towers = _tower(files, folders, clip_type, mmproj)
    loading = TextLoading([*files, tower] if tower else files, compute)
    with loading, tracking.building(loading.path, kinds.TEXT_ENCODER):
        offered = [loading.offer(_read(f, tower if f is owner else None, clip_type, loading)) for f in files]
        detected = [comfy.sd.detect_te_model(tensors) for tensors in offered]
        if detected == [None] and "transformer.resblocks.0.ln_1.weight" not in offered[0]:
            raise _unused(files[0], clip_type)  # ComfyUI would take it for CLIP-L
        # ComfyUI reads LTX-2's tokenizer from the first file.
        in_order = sorted(map(dict, offered), key=lambda tensors: "spiece_model" not in tensors)
        options, member = loading.text_options() | (model_options or {}), comfy.sd.CLIPType[clip_type.upper()]
        try:
            clip = comfy.sd.load_text_encoder_state_dicts(
                in_order, embedding_directory, member, options, disable_dynamic
            )
            for file, tensors in zip(files, offered, strict=True):
                _require_used(file, tensors, loading, clip_type)
            arguments = [file.path for file in files], clip_type, tower and tower.path, compute, embedding_directory
            loading.finish_clip(clip, functools.partial(_patcher, *arguments, model_options), about_towers)
        except ModelFileError as error:
            seen = " and ".join(model.name if model else "an unknown model" for model in detected)
            raise NibbleError(f"{error} (ComfyUI detected {seen}. Check that the type, {clip_type}, suits.)") from error
    return clip


def _patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    return load_text_encoder(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]


def _require_encoder(file: ModelFile) -> None:
    if towers.projector(file):
        raise ModelFileError(file.path, "is a vision tower. Choose it as mmproj, and its text encoder as name1.")
    usable = kinds.kind_of(file) in (kinds.TEXT_ENCODER, kinds.UNKNOWN)
    if not usable and not any("text_embedding_projection." in name for name in file.tensors):
        raise tracking.wrong_kind(file, kinds.TEXT_ENCODER)


def _tower(
    files: list[ModelFile], folders: list[Path], clip_type: str, mmproj: PathLike | None
) -> tuple[ModelFile | None, ModelFile | None, str]:
    """The encoder that gets a tower, the tower, and what is wrong with files that might have been it."""
    if mmproj not in ("auto", None):
        tower = open_model_file(mmproj)
        if not towers.projector(tower):
            raise ModelFileError(tower.path, "is not a vision tower. Choose a file that llama.cpp calls an mmproj.")
        for file in files:
            if towers.fits(tower, file):
                return file, tower, ""
        raise ModelFileError(
            tower.path,
            f"is the vision tower of another model than {listed([file.path.name for file in files])}: it is a "
            f"{towers.projector(tower)[:64]!r} for a width of {tower.metadata.get('clip.vision.projection_dim')}. "
            "Choose the mmproj that was published with the text encoder.",
        )
    faults = []
    for file, folder in zip(files, folders, strict=True) if mmproj and clip_type not in _TEXT_ONLY_TYPES else ():
        found, unreadable = towers.beside(file, folder)
        if found:
            return file, found, ""
        faults += unreadable
    return None, None, " ".join(map(str, faults))


def _read(file: ModelFile, tower: ModelFile | None, clip_type: str, loading: TextLoading) -> dict[str, Tensor]:
    if llama_cpp.wrote(file):
        tensors = llama_cpp.read(file, llama_cpp.convention_of(file), loading.view)
    else:
        tensors = tokenizers.as_bytes(loading.read(file, _under_comfyuis_names(file.tensors)))
    if tower:
        tensors |= towers.read(tower, file, loading.view)
    if not any("visual." in name for name in tensors):
        tensors |= {name: tracking.stand_in(*shape) for name, shape in towers.signs(file).items()}
    model = getattr(comfy.sd.detect_te_model(tensors), "name", "")
    key = next((key for key, starts in _TOKENIZERS.items() if model.startswith(starts)), None)
    if model in ("T5_XXL", "T5_BASE") and (clip_type in ("wan", "ace") or _UMT5 in tensors):
        key = "spiece_model"
    return tensors | ({key: loading.tokenizer(file, key)} if key and key not in tensors else {})


def _under_comfyuis_names(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    if any("text_embedding_projection." in name for name in tensors):  # LTX-2 keeps it in the diffusion model's file
        tensors = {name: tensor for name, tensor in tensors.items() if _LTX_PROJECTION.search(name)}
    tensors = {_WRAPPED.sub("", name): tensor for name, tensor in tensors.items()}
    if "embed_tokens.weight" in tensors and "layers.0.self_attn.sinks" not in tensors:  # saved without its head
        return {name if name in tokenizers.KEYS else f"model.{name}": tensor for name, tensor in tensors.items()}
    if "shared.weight" not in tensors:
        return {
            name.replace("encoder.embed_tokens.", "shared.", name.startswith("encoder.")): t
            for name, t in tensors.items()
        }
    return tensors


def _unused(file: ModelFile, clip_type: str) -> ModelFileError:
    return ModelFileError(
        file.path,
        f"is not a text encoder that this ComfyUI knows for the type {clip_type} and this number of files. "
        "Choose the files and the type that your diffusion model uses; for a new model, update ComfyUI.",
    )


def _require_used(file: ModelFile, tensors: dict[str, Tensor], loading: TextLoading, clip_type: str) -> None:
    """Left-over layers in a stack of blocks mean that ComfyUI built another model. Anything else is reported."""
    taken = {name for name, tensor in tensors.items() if loading.took(tensor)}
    if not taken:
        raise _unused(file, clip_type)
    left = [name for name in tensors if name not in taken and not _SPARE.search(name)]
    # An encoder that reads a middle layer is built without the later blocks and the final norm.
    whole = int(any(map(_FINAL_NORM.search, taken)))
    built = {match[whole] for match in map(_BLOCK.match, taken) if match}
    places = {
        name: match[whole] for name in left if name.endswith((".weight", ".bias")) and (match := _BLOCK.match(name))
    }
    if misfits := [name for name, place in places.items() if place in built]:
        problem = f"has tensors that ComfyUI's encoder has no place for: {listed(misfits)}. It is another model."
        raise ModelFileError(file.path, problem)
    if left:
        logging.warning(f"Nibble: ComfyUI's encoder does not use these tensors of {file.path.name}: {listed(left)}.")
