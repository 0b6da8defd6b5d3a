"""The files behind the loaders' `quantize`: made once for each source's content, preset and recipe version."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders.files import opening
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.quantize import (
    built_model,
    cache_folder,
    convert,
    digests,
    families,
    plans,
    presets,
    publishing,
    sources,
)
from comfy_nibble.quantize.encoding import Progress
from comfy_nibble.quantize.presets import FLOATS, Preset

if TYPE_CHECKING:
    ConcretePath = Path
else:
    ConcretePath = type(Path())  # before Python 3.12, Path itself cannot be subclassed


_AS_SMALL = 1.05  # of the size that today's recipe gives


class HeldPath(ConcretePath):
    """No process evicts the entry while this object lives. A loader's mappings and its way to reload both keep it."""


def quantized(path: Path, preset_name: str, root: Path, progress: Progress = lambda *_: None) -> Path:
    """The source in that preset, from the cache in `root`; `path` itself if the preset would not shrink it."""
    preset, folder = presets.preset_named(preset_name), root / cache_folder.LAYOUT
    cache_folder.limit()  # a bad setting is refused before any work
    known = cache_folder.read_record(_memo(folder, path))
    if _is_current(known) and (entry := _hit(folder, known, preset)):
        return entry
    before = opening.cache_key(path)
    file = opening.open_model_file(path)
    if (plan := _worthwhile(file, preset)) is None:
        logging.info(f"Nibble: {preset.name} would not make {path.name} smaller, so it is loaded as it is.")
        return path

    def waiting() -> None:
        progress(0, sum(map(len, file.parts)))

    def is_in_place() -> bool:
        """Whether the paths still lead to what was mapped. Only then does a memo, which goes by path, describe it."""
        return all(map(digests.is_at_its_path, file.parts)) and opening.cache_key(path) == before

    if not (_is_current(known) and is_in_place()):
        known = _identified(file, plan, waiting)
        if is_in_place():
            cache_folder.try_to_write_record(_memo(folder, path), known)
    key = _key(known, preset)
    if entry := _hit(folder, known, preset):  # it was made from a copy. A read-only cache serves it too
        return entry
    for earlier in (_key(known, preset, version) for version in families.EARLIER_RECIPE_VERSIONS):
        if (entry := _held(folder, earlier)) and _is_as_good(entry, plan):
            if is_in_place():
                cache_folder.try_to_write_record(_memo(folder, path), known | {key: earlier})
            return entry
    with _turn(folder, waiting):
        if entry := _held(folder, key):  # another process made it meanwhile
            return entry
        for damaged in (entry for entry in cache_folder.entries(folder) if entry.key == key):
            damaged.remove()
        cache_folder.make_room(folder, path.name, plan.size + plan.size // 200)
        target = folder / f"{convert.stem(path)[:48]}-{preset.name}.{key}{convert.suffix(preset)}"
        logging.info(f"Nibble: {convert.write(plan, target, progress, overwrite=True, sha256=known['sha256'])}")
        held = _hold(target)
        cache_folder.write_record(
            cache_folder.record_of(folder, key), {"file": target.name, "state": cache_folder.vouched(target)}
        )
        return held


def _worthwhile(file: ModelFile, preset: Preset) -> plans.Plan | None:
    source = built_model.examined(sources.of_file(file))
    try:
        plan = plans.on_load(source, preset)
    except plans.NothingToQuantizeError:
        return None
    if preset.type in FLOATS:
        return plan if any(step.outcome == plans.QUANTIZED and not step.copies for step in plan.steps) else None
    return plan if any(step.size < step.weight.size for step in plan.steps if step.outcome == plans.QUANTIZED) else None


def _memo(folder: Path, source: Path) -> Path:
    return folder / cache_folder.SOURCES / f"{cache_folder.key_of(str(source.absolute()))}.json"


def _hit(folder: Path, known: dict[str, Any], preset: Preset) -> Path | None:
    """The source's memo may name an earlier recipe's entry that stands for this one's."""
    key = _key(known, preset)
    return _held(folder, key) or _held(folder, str(known.get(key)))


def _is_as_good(entry: Path, plan: plans.Plan) -> bool:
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


def _key(known: dict[str, Any], preset: Preset, recipe_version: int | None = None) -> str:
    versions = recipe_version or families.RECIPE_VERSION, convert.FORMAT_VERSION
    return cache_folder.key_of([known["sha256"], known["config"], preset.name, *versions])


def _states(paths: Any) -> dict[str, list[int] | None]:
    return {str(path): list(digests.state(path)) if os.path.exists(path) else None for path in paths}


def _is_current(known: dict[str, Any]) -> bool:
    states = known.get("states")
    return isinstance(states, dict) and {"sha256", "config"} <= known.keys() and states == _states(states)


def _identified(file: ModelFile, plan: plans.Plan, waiting: Callable[[], None]) -> dict[str, Any]:
    """The digests are of what the plan reads, and not of what the paths lead to by now."""
    parts = [part.path.absolute() for part in file.parts]
    states = _states([file.path.absolute(), opening.config_path(file.path.absolute()), *parts])
    sha256 = digests.of_model(file, waiting)
    if states != _states(states) and all(map(digests.is_at_its_path, file.parts)):
        raise ModelFileError(file.path, "changed while it was read. Wait until it is fully written, then run again.")
    config = plan.source.metadata.get("config")
    return {
        "states": states,
        "sha256": sha256,
        "config": cache_folder.key_of(config if isinstance(config, str) else None),
    }


@contextlib.contextmanager
def _turn(folder: Path, waiting: Callable[[], None]) -> Iterator[None]:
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


def _hold(path: Path) -> Path:
    held, file = HeldPath(path), open(path, "rb")
    weakref.finalize(held, file.close)
    publishing.hold(file)
    return held


def _held(folder: Path, key: str) -> Path | None:
    """The entry, unless it is missing or damaged."""
    record = cache_folder.record_of(folder, key)
    for entry in (entry for entry in cache_folder.entries(folder) if entry.key == key):
        with contextlib.suppress(OSError, ModelFileError):
            held = _hold(entry.path)
            if cache_folder.read_record(record) == {"file": held.name, "state": cache_folder.vouched(held)}:
                opening.open_model_file(entry.path)
                with contextlib.suppress(OSError):  # a cache that is read-only still serves
                    os.utime(record)
                return held
    return None
