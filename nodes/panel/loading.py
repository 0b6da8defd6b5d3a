"""The forecast of a loader."""

from dataclasses import dataclass, replace

import comfy.model_management
import torch

from comfy_nibble.loaders import file_names, ltx_parts
from comfy_nibble.loaders.files import kinds
from comfy_nibble.loaders.verdict import DENOISERS
from comfy_nibble.nodes import file_inputs, folders
from comfy_nibble.nodes.file_inputs import FileInput
from comfy_nibble.nodes.panel import arithmetic, contents, files, memory, planning
from comfy_nibble.nodes.panel.contents import Contents
from comfy_nibble.nodes.panel.files import Description
from comfy_nibble.nodes.panel.forecast import Forecast
from comfy_nibble.nodes.panel.listings import Listings
from comfy_nibble.nodes.panel.planning import Door, Job
from comfy_nibble.nodes.panel.prompts import Node
from comfy_nibble.nodes.panel.remembering import Stamped, stamped
from comfy_nibble.nodes.schemas import NONE
from comfy_nibble.ops.host import consequences
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.quantize import cache, efforts
from comfy_nibble.quantize.efforts import BEST, QUICK
from comfy_nibble.units import as_size


@dataclass(frozen=True)
class ChosenFile:
    file: Stamped
    taken_by: FileInput

    @property
    def is_pickle(self) -> bool:
        return self.file.path.suffix.lower() not in file_names.CONTAINERS

    @property
    def is_vae(self) -> bool:
        return self.taken_by.wanted is kinds.VAE or self.taken_by.part is ltx_parts.AUDIO_VAE

    def described(self) -> Description:
        return files.pickle_described(self.file) if self.is_pickle else files.described(self.file, self.taken_by)


@dataclass(frozen=True)
class _Loaded:
    """One file, as the loader will hold it."""

    lines: list[str]
    contents: Contents
    cached: bool | None = None
    quantizable: Stamped | None = None  # the file, if another preset could make it smaller


def chosen_files(node: Node, listings: Listings) -> list[ChosenFile]:
    names = {name: node.text(name) for name in file_inputs.NAMES if name in node.inputs}
    takers = file_inputs.of(names | {"class_type": node.kind})
    return [ChosenFile(stamped(listings.path(each.folder, names[name])), each) for name, each in takers.items()]


def job_of(node: Node) -> Job | None:
    preset = node.text("quantize", NONE)
    if preset.lower() == NONE:
        return None
    return Job(Door.ON_LOAD, preset, is_calibrated=efforts.for_running(preset, node.text("effort", QUICK)) == BEST)


def forecast(node: Node, listings: Listings) -> Forecast:
    if "vae_name" in node.inputs and node.text("vae_name") in listings.vaes_of_comfyui:
        return Forecast(["Loaded by ComfyUI's own VAE loader"])
    chosen = chosen_files(node, listings)
    if not chosen:
        return Forecast()
    main = chosen[0]
    device = _device(node, main)
    loaded = [_decoded(each, device) if each.is_vae else _loaded(each, job_of(node)) for each in chosen]
    if not main.is_vae and main.taken_by.wanted is not kinds.MODEL_PATCH:  # which keeps its file's dtype
        loaded = [_narrowed(each, device) for each in loaded]
    if chosen[-1].taken_by.wanted is kinds.ADD_ON:
        files.require_useful(main.file, chosen[-1].file)
    if tower := _tower(node, chosen, listings):
        loaded.append(_Loaded(list(tower.lines), tower.contents))

    held = contents.together([each.contents for each in loaded])
    lines = [line for each in loaded for line in each.lines]
    if held.resident < held.size:
        lines.append(f"Of that, the diffusion model: {as_size(held.resident)}")
    advice = []
    if not main.is_vae:
        if held.resident > memory.room(device) and not consequences.cause(Use.QUANTIZING):
            advice += _smaller_preset(loaded, device)
        advice += arithmetic.advice(held, node.text("compute", "auto"), device, main.taken_by.wanted in DENOISERS)
    states = [each.cached for each in loaded if each.cached is not None]
    return Forecast([*lines, memory.fit(held.resident, device)], advice, held.size, all(states) if states else None)


def _device(node: Node, main: ChosenFile) -> torch.device:
    found: torch.device = comfy.model_management.get_torch_device()
    if node.text("device") == "cpu":
        found = torch.device("cpu")
    elif main.is_vae:
        found = comfy.model_management.vae_device()
    elif main.taken_by.wanted in (kinds.TEXT_ENCODER, kinds.CLIP_VISION):
        found = comfy.model_management.text_encoder_device()
    return found


def _decoded(chosen: ChosenFile, device: torch.device) -> _Loaded:
    lines, held, parameters = chosen.described()
    size = parameters * comfy.model_management.vae_dtype(device, [torch.bfloat16]).itemsize
    growth = [f"Decoded as it loads: about {as_size(size)}"] if size > 1.1 * held.size else []
    return _Loaded([*lines, *growth], replace(held, size=size, resident=size))


def _loaded(chosen: ChosenFile, job: Job | None) -> _Loaded:
    lines, held, _ = chosen.described()
    if chosen.taken_by.part:
        return _Loaded(list(lines), held)
    if chosen.is_pickle:  # its tensors show only once it has been unpacked
        return _Loaded([*lines, *([f"As {job.preset}: known after the run"] if job else [])], held)
    planned = job and planning.of_file(chosen.file, job)
    if not (job and planned):
        return _Loaded([*lines, *([f"As {job.preset}: no smaller"] if job else [])], held, None, chosen.file)

    path = chosen.file.path
    effort = BEST if job.is_calibrated and planned.uses_calibration else QUICK
    notes = []
    if effort == BEST and cache.fell_back(path, job.preset, folders.cache_root()):
        effort = QUICK
        planned = planning.of_file(chosen.file, replace(job, is_calibrated=False)) or planned
        notes.append("With effort=quick, as best could not run this model")
    is_cached = cache.holds(path, job.preset, folders.cache_root(), effort)
    if not is_cached:
        cache.require_space(path, planned.contents.size, folders.cache_root())
    result = planned.contents
    if chosen.taken_by.wanted is kinds.DIFFUSION_MODEL:  # of a checkpoint, the rest is not loaded
        result = replace(result, size=result.resident)
    state = "in the cache" if is_cached else "not cached yet"
    outcome = f"As {job.preset}: about {as_size(result.size)}, {state}"
    return _Loaded([*lines, outcome, *notes], result, is_cached, chosen.file)


def _narrowed(loaded: _Loaded, device: torch.device) -> _Loaded:
    """What `ops/patcher/narrowing.py` makes of an F32 file."""
    held = loaded.contents
    if held.main_type != "F32" or comfy.model_management.is_device_cpu(device):
        return loaded
    if comfy.model_management.unet_dtype(device).itemsize != 2:
        return loaded
    half = replace(held, size=held.size // 2, resident=held.resident // 2)
    return replace(loaded, lines=[*loaded.lines, f"In 16 bits on this GPU: about {as_size(half.size)}"], contents=half)


def _tower(node: Node, chosen: list[ChosenFile], listings: Listings) -> Description | None:
    if chosen[0].taken_by.wanted is not kinds.TEXT_ENCODER:
        return None
    encoders = tuple(each.file for each in chosen if each.taken_by.wanted and not each.is_pickle)
    clip_type = node.text("type", "ltxv" if "ckpt_name" in node.inputs else "stable_diffusion")
    name = node.text("mmproj", "auto")
    if name == "auto":
        beside = {path for each in encoders for path in each.path.parent.glob("*") if path.suffix.lower() == ".gguf"}
        return files.tower_described(encoders, clip_type, name, tuple(map(stamped, sorted(beside))))
    mmproj = None if name == NONE else stamped(listings.path("text_encoders", name))
    return files.tower_described(encoders, clip_type, mmproj, ())


def _smaller_preset(loaded: list[_Loaded], device: torch.device) -> list[str]:
    by_file = [planning.sizes_on_load(each.quantizable, memory.PRESETS) for each in loaded if each.quantizable]
    if not by_file:
        return []
    fixed = sum(each.contents.resident for each in loaded if not each.quantizable)
    totals = {name: fixed + sum(sizes[name] for sizes in by_file) for name in memory.PRESETS}
    return [memory.preset_that_fits(totals, device)]
