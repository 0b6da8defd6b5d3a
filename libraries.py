"""Makes `import gguf` find the library, though a node pack may have a folder of that name.

Packs put their own folder, or all of custom_nodes, at the front of `sys.path`, and do so before or after we load.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

NAME = "gguf"


class _InstalledFinder:
    """Looks where pip put the library, ahead of `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != NAME:
            return None
        from importlib import metadata

        homes = [str(installed.locate_file("")) for installed in metadata.distributions(name=NAME)]
        return PathFinder.find_spec(name, homes)


def prefer_installed() -> None:
    sys.meta_path.insert(0, _InstalledFinder)
    if NAME in sys.modules and f"{NAME}.quants" not in sys.modules:  # a pack's folder was imported under that name
        for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
            del sys.modules[name]
