"""Newer versions choose how to stream a model by the disk that it is on, which they learn from a tag on its storages.

`storages.tag_source` sets the tag. It is declared apart, since a rename of it costs time and nothing else.
"""

from typing import Protocol

from comfy_nibble.ops.host.contract import mirrors


@mirrors("comfy.storage", if_present="comfy.storage")
class _StorageWithSource(Protocol):
    _comfy_source_path: str
