"""Takes folders, and the user's and the machine's names, out of text that will be published."""

import contextlib
import getpass
import platform
import re
from collections.abc import Mapping
from pathlib import Path

# A path's folders, from its root. They may have spaces, so it takes too much of a line rather than too little.
_ROOT = r"""
    (?: (?<![A-Za-z]) | (?<=-[IL]) ) [A-Za-z]:[\\/]  # a drive, also after -I, but not "https:/"
    | (?<![\w>.:/\\]) (?: \\\\(?!\?) | /(?=\S) )
    | (?<=-[IL]) /
    | (?<=file://) /(?![A-Za-z]:)
"""
_FOLDERS = re.compile(rf"""(?:{_ROOT})(?:[^\n":<>]*[\\/])?""", re.VERBOSE)
# Names that say nothing about a person, and are words that a report needs.
_COMMON_NAMES = {"root", "user", "admin", "comfy", "comfyui", "nibble", "localhost", "linux", "torch", "python", "cuda"}


def without_private_parts(text: str, folders: Mapping[str, Path]) -> str:
    """Each of `folders` becomes its label, as in <ComfyUI>/main.py. Of any other path, the file's name is left."""
    spellings = {spelling: label for label, folder in folders.items() for spelling in _spellings(folder)}
    for spelling in sorted(spellings, key=len, reverse=True):
        pattern = rf"(?<![\w>/\\]){re.escape(spelling)}(?![\w-])"
        text = re.sub(pattern, f"<{spellings[spelling]}>", text, flags=re.IGNORECASE)
    text = _FOLDERS.sub(".../", text)
    for name in _names() - _COMMON_NAMES:
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text, flags=re.IGNORECASE)
    return text


def _spellings(folder: Path) -> set[str]:
    """With Windows' backslashes doubled too, as an OSError shows them."""
    forms = [form for form in (folder.absolute(), folder.resolve()) if form.parent != form]
    return {text for form in forms for text in (str(form), form.as_posix(), str(form).replace("\\", "\\\\"))}


def _names() -> set[str]:
    names = {platform.node()}
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    with contextlib.suppress(RuntimeError):
        names.add(Path.home().name)
    return {name.lower() for name in names if len(name) > 1}
