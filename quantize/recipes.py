"""A user's own choices on top of a preset: ordered `pattern = type` rules, and a size."""

import fnmatch
from collections.abc import Collection
from dataclasses import dataclass

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.encode import ENCODABLE
from comfy_nibble.quantize import presets

KEEP = "keep"


@dataclass(frozen=True)
class Rule:
    pattern: str
    type: str

    def matches(self, name: str) -> bool:
        return fnmatch.fnmatchcase(name, f"*{self.pattern}*")

    def __str__(self) -> str:
        return f"{self.pattern} = {self.type}"


@dataclass(frozen=True)
class Recipe:
    rules: tuple[Rule, ...] = ()
    size: int = 0  # the most bytes that the output may have; 0 leaves the types to the preset


def parse(text: str, size: int = 0, host_formats: Collection[str] = ()) -> Recipe:
    """One rule a line. `#` starts a comment."""
    types = {name.lower(): name for name in (*ENCODABLE, *presets.native_names(host_formats), KEEP)}
    rules = []
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        line = line.partition("#")[0].strip()
        if not line:
            continue
        pattern, _, kind = map(str.strip, line.rpartition("="))
        if not pattern or kind.lower() not in types:
            raise NibbleError(
                f"Line {number} of the recipe, {line[:200]!r}, is not a rule. "
                f"Write `pattern = type`, with one of {', '.join(types.values())}."
            )
        rules.append(Rule(pattern, types[kind.lower()]))
    return Recipe(tuple(rules), size)
