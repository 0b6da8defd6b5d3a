"""The step of `effort=best` that comes before planning: it runs a file's model, and gives a calibration.

The result depends on no preset, so several outputs can share it. Needs ComfyUI.
"""

import contextlib
import gc
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import comfy.sd

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.checkpoint import load_checkpoint
from comfy_nibble.loaders.denoiser import load_denoiser
from comfy_nibble.loaders.files import kinds
from comfy_nibble.loaders.text.encoder import clip_types, load_text_encoder
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.quantize import lora_files, output_check, sources
from comfy_nibble.quantize.calibration import automatic, sums
from comfy_nibble.quantize.calibration.sums import Calibration
from comfy_nibble.quantize.progress_bar import Progress, unwatched
from comfy_nibble.quantize.sources import Source


def calibration_for(
    source: Source,
    text_encoder: comfy.sd.CLIP | Sequence[Path] | None = None,
    loras: Sequence[tuple[Path, float]] = (),
    progress: Progress = unwatched,
) -> Calibration:
    """If the model cannot be run, the result has no layers and says why. `loras` are those that will be baked in."""
    assert source.file
    if not source.may_run_alone:
        return sums.none_made(f"{source.kind.with_article} does not run on its own")
    if source.kind is kinds.TEXT_ENCODER:
        found = _of_text_encoder(source.file.path, progress)
    else:
        found = _of_diffusion_model(source, text_encoder, loras, progress)
    gc.collect()  # a model has cycles, and keeps its file mapped
    return found


def with_own_encoders(found: Calibration, source: Source, progress: Progress = unwatched) -> Calibration:
    """For a plan that also quantizes a checkpoint's large text encoders, as a loader's does."""
    assert source.file
    if found.layers and len(sources.models_in(source)) > 1:
        for clip in _own_encoder(source.file.path):
            layers = automatic.of_clip(clip, progress).layers
            found = replace(found, of_encoders={f"text_encoders.{name}": layer for name, layer in layers.items()})
            del clip
        gc.collect()
    return found


def _of_text_encoder(path: Path, progress: Progress) -> Calibration:
    try:
        clip = output_check.load_as_some_type(path)
    except NibbleError:
        return sums.none_made("this encoder does not load on its own")
    return automatic.of_clip(clip, progress)


def _of_diffusion_model(
    source: Source,
    text_encoder: comfy.sd.CLIP | Sequence[Path] | None,
    loras: Sequence[tuple[Path, float]],
    progress: Progress,
) -> Calibration:
    try:
        patcher = model_of(source)
    except NibbleError as error:
        return sums.none_made(f"ComfyUI does not load the model ({str(error).partition('. ')[0]})")
    for lora, strength in loras:
        lora_files.apply(patcher, lora, strength, source.name)
    return automatic.of_model(patcher, clips_for(source, patcher, text_encoder), progress)


def model_of(source: Source) -> ModelPatcher:
    assert source.file
    return load_denoiser(source.file.path, "exact")


def clips_for(
    source: Source, patcher: ModelPatcher, text_encoder: comfy.sd.CLIP | Sequence[Path] | None
) -> Iterable[comfy.sd.CLIP]:
    """Those that may suit the model, the likeliest first."""
    assert source.file
    if isinstance(text_encoder, Sequence) and text_encoder:
        return _as_each_type(text_encoder, patcher)
    if text_encoder:
        return [text_encoder]
    return _own_encoder(source.file.path) if source.kind is kinds.CHECKPOINT else []


def _own_encoder(checkpoint: Path) -> list[comfy.sd.CLIP]:
    with contextlib.suppress(NibbleError):  # the model can do without
        _, clip, _ = load_checkpoint(checkpoint, "exact", parts=["clip"])
        return [clip] if clip else []
    return []


def _as_each_type(paths: Sequence[Path], patcher: ModelPatcher) -> Iterator[comfy.sd.CLIP]:
    """The different CLIPs that the files make, the likeliest first. Raises at once if they make none."""
    refusals: list[NibbleError] = []

    def different() -> Iterator[comfy.sd.CLIP]:
        seen = set()
        for clip_type in _likeliest_types(patcher):
            try:
                clip = load_text_encoder(paths, clip_type, mmproj=None, compute="exact")
            except NibbleError as error:
                refusals.append(error)
                continue
            if type(clip.tokenizer).__qualname__ not in seen:
                seen.add(type(clip.tokenizer).__qualname__)
                yield clip

    clips = different()
    first = next(clips, None)
    if first is None:
        raise refusals[0]
    return itertools.chain([first], clips)


def _likeliest_types(patcher: ModelPatcher) -> list[str]:
    """ComfyUI names most types of CLIP as it does their model's class, or one that the class extends."""
    classes = [re.sub(r"[\W_]", "", kind.__name__.lower()) for kind in type(patcher.model.model_config).__mro__]

    def distance(clip_type: str) -> tuple[int, int]:
        word = clip_type.replace("_", "")
        found = [(steps, -len(word)) for steps, name in enumerate(classes) if word in name]
        return min(found, default=(len(classes), 0))

    return sorted(clip_types(), key=distance)
