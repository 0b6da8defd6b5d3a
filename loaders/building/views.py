"""A file's bytes as tensors that ComfyUI can trace back to their place on disk."""

import functools
import os
from collections.abc import Sequence

from comfy.cli_args import args
from torch import Tensor

from comfy_nibble.loaders.files.model_file import MappedFile, StoredTensor
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.ops.host import storages


class TaggedViews:
    """A `View` for one load of these files."""

    def __init__(self, files: Sequence[Identity]) -> None:
        self._files = files
        self._mappings: dict[MappedFile, storages.DynamicMapping] = {}
        self._real_path = functools.cache(os.path.realpath)  # it asks the disk about each folder on the way

    def __call__(self, tensor: StoredTensor) -> Tensor:
        if storages.streams_from_files() and tensor.size:
            mapping = self._mapping_of(tensor.part)
            view = tensor.raw(mapping.memory)
            mapping.tag(view, tensor.offset, tensor.size)
        elif args.disable_mmap:
            view = tensor.raw().clone()
        else:
            view = tensor.raw()
        storages.tag_source(view, self._real_path(tensor.part.path))
        return view

    def _mapping_of(self, part: MappedFile) -> storages.DynamicMapping:
        if part not in self._mappings:
            self._mappings[part] = storages.DynamicMapping(part.path, len(part))
            for file in self._files:  # the path was opened a second time, and may lead to another file by now
                file.require_current()
        return self._mappings[part]
