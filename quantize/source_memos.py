"""The cache remembers each source's sha256 for as long as its files stay the same, so a hit reads none of it."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import file_names, identity
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.quantize import cache_folder, digests

States = dict[str, list[int] | None]  # by path. None if there is no such file


@dataclass(frozen=True)
class SourceMemo:
    states: States
    sha256: str
    config: str  # a digest of the model's config, which may be a file of its own
    substitutes: Mapping[str, str] = field(default_factory=dict)  # an entry's key -> that of an earlier recipe's
    uncalibrated: tuple[str, ...] = ()  # the keys of `best` whose last load got quick's entry

    @staticmethod
    def of(file: ModelFile, config: str | None, waiting: Callable[[], None]) -> "SourceMemo":
        """The digest is of what was mapped, and not of what the paths lead to by now."""
        path = file.path.absolute()
        parts = [part.path.absolute() for part in file.parts]
        states = _states_of(map(str, [path, file_names.config_path(path), *parts]))
        memo = SourceMemo(states, digests.of_model(file, waiting), cache_folder.key_of(config))
        if not memo.is_current() and all(map(digests.is_at_its_path, file.parts)):
            raise ModelFileError(
                file.path, "changed while it was read. Wait until it is fully written, then run again."
            )
        return memo

    @staticmethod
    def read(folder: Path, source: Path) -> "SourceMemo | None":
        """None if it is missing, damaged or out of date."""
        match cache_folder.read_record(_path_of(folder, source)):
            case {"states": dict(states), "sha256": str(sha256), "config": str(config), **substitutes}:
                uncalibrated = tuple(str(substitutes.pop("uncalibrated", "")).split())
                memo = SourceMemo(states, sha256, config, substitutes, uncalibrated)
                return memo if memo.is_current() else None
        return None

    def write(self, folder: Path, source: Path) -> None:
        record = {"states": self.states, "sha256": self.sha256, "config": self.config, **self.substitutes}
        if self.uncalibrated:
            record["uncalibrated"] = " ".join(self.uncalibrated)
        cache_folder.try_to_write_record(_path_of(folder, source), record)

    def is_current(self) -> bool:
        return self.states == _states_of(self.states)

    def with_substitute(self, key: str, earlier_key: str) -> "SourceMemo":
        return replace(self, substitutes={**self.substitutes, key: earlier_key})

    def after_calibrating(self, key: str, has_failed: bool) -> "SourceMemo":
        others = tuple(other for other in self.uncalibrated if other != key)
        return replace(self, uncalibrated=(*others, key) if has_failed else others)


def _path_of(folder: Path, source: Path) -> Path:
    return folder / cache_folder.SOURCES / f"{cache_folder.key_of(str(source.absolute()))}.json"


def _states_of(paths: Iterable[str]) -> States:
    return {path: identity.sampled_stamp(Path(path)) if os.path.exists(path) else None for path in paths}
