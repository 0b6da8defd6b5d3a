"""The files behind the loaders' `quantize`: made once for each source's content, preset, effort and recipe version."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import filelock

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders import identity, verdict
from comfy_nibble.loaders.files import opening
from comfy_nibble.loaders.files.kinds import Kind
from comfy_nibble.ops.host import native_formats
from comfy_nibble.quantize import (
    built_model,
    cache_folder,
    convert,
    digests,
    efforts,
    families,
    held_entries,
    host_planning,
    plans,
    presets,
    proven_formats,
    sources,
    tuning,
)
from comfy_nibble.quantize.efforts import BEST, QUICK
from comfy_nibble.quantize.plans import Plan
from comfy_nibble.quantize.presets import FLOATS, Preset
from comfy_nibble.quantize.progress_bar import Progress, unwatched
from comfy_nibble.quantize.source_memos import SourceMemo
from comfy_nibble.quantize.tensor_steps import Outcome

_AS_SMALL = 1.05  # of the size that today's recipe gives
_LONGEST_STEM = 48


def quantized(
    path: Path,
    preset_name: str,
    root: Path,
    progress: Progress = unwatched,
    effort: str = QUICK,
    wanted: Kind | None = None,
) -> Path:
    """The source in that preset, as a `HeldPath` into the cache in `root`; `path` itself if it would not shrink.

    A file that the loader of `wanted` would refuse is refused before any work, and under its own name.
    """
    preset = presets.preset_named(preset_name, proven_formats.names())
    calibrates = efforts.is_best(effort)
    folder = root / cache_folder.LAYOUT
    cache_folder.limit()  # a bad setting is refused before any work

    memo = SourceMemo.read(folder, path)
    if memo and (entry := _hit(folder, memo, preset, effort)):
        if wanted:  # another loader may have made it
            verdict.require_kind(replace(opening.open_model_file(entry), path=path), wanted)
        return entry

    stamps_before = identity.stamps(path)
    file = opening.open_model_file(path)
    formats = native_formats.registered_formats()
    if wanted:
        verdict.require_loadable(file, formats, wanted)
    plan = worthwhile_plan(built_model.examined(sources.of_file(file, formats)), preset)
    if plan is None:
        logging.info(f"Nibble: {preset.name} would not make {path.name} smaller, so it is loaded as it is.")
        return path

    def waiting() -> None:
        progress(0, sum(map(len, file.parts)))

    def is_in_place() -> bool:
        """Whether the paths still lead to what was mapped. Only then does a memo, which goes by path, describe it."""
        return all(map(digests.is_at_its_path, file.parts)) and identity.stamps(path) == stamps_before

    if memo is None or not (memo.is_current() and is_in_place()):
        memo = SourceMemo.of(file, plan.source.strings.get("config"), waiting)
        if is_in_place():
            memo.write(folder, path)
    if entry := _hit(folder, memo, preset, effort):  # it was made from a copy. A read-only cache serves it too
        return entry

    if calibrates:
        plan = _calibrated(plan, progress)
        if is_in_place():
            memo.after_calibrating(_key(memo, preset, effort), not plan.feeds_errors_back).write(folder, path)
        if not plan.feeds_errors_back:  # quick's entry is the same file, and a later load may have more luck
            logging.info(f"Nibble: {path.name}: {' '.join(plan.source.notes)}")
            return quantized(path, preset_name, root, progress)

    for version in () if calibrates else families.EARLIER_RECIPE_VERSIONS:
        earlier_key = _key(memo, preset, effort, version)
        entry = held_entries.sound(folder, earlier_key)
        if entry and _is_as_good(entry, plan):
            if is_in_place():
                memo.with_substitute(_key(memo, preset, effort), earlier_key).write(folder, path)
            return entry

    with _sole_writer(folder, waiting):
        key = _key(memo, preset, effort)
        made_meanwhile = held_entries.sound(folder, key)  # by another process
        return made_meanwhile or _make(folder, path, plan, memo, key, progress)


def holds(path: Path, preset_name: str, root: Path, effort: str) -> bool:
    """Whether `quantized` would find an entry at once. It reads no weight, and does not count as a use."""
    preset = presets.preset_named(preset_name, proven_formats.names())
    folder = root / cache_folder.LAYOUT
    cache_folder.limit()
    memo = SourceMemo.read(folder, path)
    return memo is not None and any(held_entries.exists(folder, key) for key in _serving_keys(memo, preset, effort))


def fell_back(path: Path, preset_name: str, root: Path) -> bool:
    """Whether the last load with `best` could not calibrate, and got quick's entry. The next one tries again."""
    preset = presets.preset_named(preset_name, proven_formats.names())
    memo = SourceMemo.read(root / cache_folder.LAYOUT, path)
    return memo is not None and _key(memo, preset, BEST) in memo.uncalibrated


def require_space(path: Path, size: int, root: Path) -> None:
    """Raises what `quantized` would if an entry of `size` bytes could not be written, whatever were evicted."""
    folder = root / cache_folder.LAYOUT
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        cache_folder.require_writable(folder)
    removable = sum(entry.size for entry in cache_folder.entries(folder)) + sum(cache_folder.partials(folder).values())
    cache_folder.require_room(nearest, path.name, size, removable)


def _key(memo: SourceMemo, preset: Preset, effort: str, recipe_version: int | None = None) -> str:
    facts = [memo.sha256, memo.config, preset.name, recipe_version or families.RECIPE_VERSION, convert.FORMAT_VERSION]
    return cache_folder.key_of(facts if effort == QUICK else [*facts, effort])


def _serving_keys(memo: SourceMemo, preset: Preset, effort: str) -> list[str]:
    key = _key(memo, preset, effort)
    return [key, memo.substitutes[key]] if key in memo.substitutes else [key]


def _hit(folder: Path, memo: SourceMemo, preset: Preset, effort: str) -> Path | None:
    entries = (held_entries.sound(folder, key) for key in _serving_keys(memo, preset, effort))
    return next(filter(None, entries), None)


def worthwhile_plan(source: sources.Source, preset: Preset) -> Plan | None:
    """None if the source is better loaded as it is."""
    try:
        plan = plans.on_load(source, preset)
    except plans.NothingToQuantizeError:
        return None
    if preset.type in FLOATS:
        is_worthwhile = any(step.quantizes_anew for step in plan.steps)
    else:
        is_worthwhile = any(step.outcome is Outcome.QUANTIZED and step.size < step.weight.size for step in plan.steps)
    return plan if is_worthwhile else None


def _calibrated(plan: Plan, progress: Progress) -> Plan:
    if not tuning.uses_calibration(plan):
        return plan
    from comfy_nibble.quantize import preparing

    calibration = preparing.calibration_for(plan.source, progress=progress)
    calibration = preparing.with_own_encoders(calibration, plan.source, progress)
    plan = tuning.tuned(plan, calibration, device=host_planning.device())
    host_planning.make_room_for(plan)
    return plan


def _is_as_good(entry: Path, plan: Plan) -> bool:
    """An earlier recipe's entry keeps a workflow's pictures, so it serves unless it is too large or does not load."""
    size = sum(tensor.size for tensor in opening.open_model_file(entry).tensors.values())
    if size > _AS_SMALL * plan.size:
        return False
    try:
        if plan.source.check_output:
            plan.source.check_output(entry)
    except NibbleError:
        return False
    return True


@contextlib.contextmanager
def _sole_writer(folder: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """One process at a time makes and evicts entries."""
    cache_folder.require_writable(folder)  # on Windows the lock would wait for ever
    lock = filelock.FileLock(folder / "build.lock")
    while not lock.is_locked:
        waiting()
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()


def _make(folder: Path, source: Path, plan: Plan, memo: SourceMemo, key: str, progress: Progress) -> Path:
    for damaged in cache_folder.entries_with(folder, key):
        damaged.remove()
    cache_folder.make_room(folder, source.name, convert.room_for_tensors(plan))

    stem = convert.stem(source)[:_LONGEST_STEM]
    target = folder / f"{stem}-{plan.preset.name}.{key}{convert.suffix(plan.preset)}"
    report = convert.write(plan, target, progress, overwrite=True, sha256=memo.sha256)
    logging.info(f"Nibble: {report}")
    return held_entries.new(target, key)
