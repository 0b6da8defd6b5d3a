"""One to four GGUF and safetensors files become a CLIP."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.quant_ops
import comfy.sd
from torch import Tensor

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import verdict
from comfy_nibble.loaders.building import diagnosis, tracking
from comfy_nibble.loaders.files import kinds, open_model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile, listed
from comfy_nibble.loaders.text import conventions, from_header, llama_cpp, tokenizers, towers
from comfy_nibble.loaders.text.clip_building import TextLoading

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
_Z_IMAGE_WIDTH = 2560  # of Qwen3 4B
_BLOCK = re.compile(r"(.*?(?:layers|blocks?|layer)\.)\d+\.")
_FINAL_NORM = re.compile(r"^(model\.|model\.language_model\.)?norm\.weight$|final_layer_norm\.weight$")
# Published files carry these, and ComfyUI's encoders, or some of them, have no use for them.
_SPARE = re.compile(
    r"(^|\.)(lm_head|decoder|mtp|pooler|visual|vision_model|vision_tower|multi_modal_projector|visual_projection)\."
    r"|^encoder\.embed_tokens\.|_embeddings_connector\.|\.in_proj_(weight|bias)$"
    r"|(position_ids|inv_freq|logit_scale|text_projection(\.weight)?)$"
    rf"|({'|'.join(scales.COMPANIONS + from_header.TOKENIZER_KEYS)})$"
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
        with diagnosis.explaining(file.path, kinds.TEXT_ENCODER):
            verdict.require_loadable(file, comfy.quant_ops.QUANT_ALGOS, kinds.TEXT_ENCODER)
    folders = [Path(path).parent for path in originals or paths]
    owner, tower, about_towers = _tower(files, folders, clip_type, mmproj)
    tower_path = tower.path if tower and owner and tower.path != owner.path else None
    loading = TextLoading([*files, tower] if tower and tower_path else files, compute)
    with loading, diagnosis.explaining(loading.path, kinds.TEXT_ENCODER):
        offered = [
            loading.offer(_read(file, folder, tower if file is owner else None, clip_type, loading))
            for file, folder in zip(files, folders, strict=True)
        ]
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
            arguments = [file.path for file in files], clip_type, tower_path, compute, embedding_directory
            reload = functools.partial(_patcher, *arguments, model_options, originals=originals)
            loading.finish_clip(clip, reload, about_towers)
        except ModelFileError as error:
            seen = " and ".join(model.name if model else "an unknown model" for model in detected)
            raise NibbleError(f"{error} (ComfyUI detected {seen}. Check that the type, {clip_type}, suits.)") from error
    return clip


def _patcher(*arguments: Any, **options: Any) -> Any:
    return load_text_encoder(*arguments, **options).patcher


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
    if clip_type in _TEXT_ONLY_TYPES:
        return None, None, ""
    for file in files:
        if own := towers.inside(file):
            return file, own, ""
    faults = []
    for file, folder in zip(files, folders, strict=True) if mmproj else ():
        found, unreadable = towers.beside(file, folder)
        if found:
            return file, found, ""
        faults += unreadable
    return None, None, " ".join(map(str, faults))


def _read(
    file: ModelFile, folder: Path, tower: ModelFile | None, clip_type: str, loading: TextLoading
) -> dict[str, Tensor]:
    stored = from_header.encoder_tensors(file)
    if from_header.has_llama_cpps_names(file):
        changes = conventions.ENCODERS.get(from_header.encoder_name(file), {})
        tensors = llama_cpp.read(file, stored, changes, loading.view)
    else:
        tensors = tokenizers.as_bytes(loading.read(file, stored))
    if tower:
        tensors |= towers.read(tower, file, loading.view)
    if not any("visual." in name for name in tensors) and not _runs_as_qwen3(file, tensors, clip_type):
        tensors |= {name: tracking.stand_in(*shape) for name, shape in towers.signs(file).items()}
    model = getattr(comfy.sd.detect_te_model(tensors), "name", "")
    key = next((key for key, starts in _TOKENIZERS.items() if model.startswith(starts)), None)
    if model in ("T5_XXL", "T5_BASE") and (clip_type in ("wan", "ace") or _UMT5 in tensors):
        key = "spiece_model"
    if key and key not in tensors:
        is_beside = from_header.architecture(file) == "cat"
        tensors[key] = tokenizers.beside(file, folder, key) if is_beside else loading.tokenizer(file, key)
    return tensors


def _runs_as_qwen3(file: ModelFile, tensors: dict[str, Tensor], clip_type: str) -> bool:
    """Whether a Qwen3-VL without its tower stands in for Qwen3, as it does in ComfyUI-GGUF.

    ComfyUI numbers its types by age. Those after Ideogram 4 are built on Qwen3-VL, and so is the later Qwen-Image.
    """
    detected = comfy.sd.detect_te_model(tensors)
    if detected is None or not detected.name.startswith("QWEN3_"):
        return False
    if clip_type == "qwen_image":  # which many Z-Image workflows have, since ComfyUI ignores the type there
        return towers.width(file) == _Z_IMAGE_WIDTH
    return bool(comfy.sd.CLIPType[clip_type.upper()].value <= comfy.sd.CLIPType.IDEOGRAM4.value)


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
