"""Following a file's tensors through ComfyUI's loaders, which rename them, and drop what they do not know."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from comfy_nibble.loaders.building.lazy_decoding import carried
from comfy_nibble.loaders.building.loading import Loading
from comfy_nibble.loaders.files import damage, dialects, open_model_file, scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor
from comfy_nibble.loaders.files.opening import fingerprint


def stand_in(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Seen by ComfyUI's detection, and given to no module."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Tracking(Loading):
    """Knows which of the offered tensors a module took, and keeps a renamed weight together with its scales."""

    def __init__(self, files: ModelFile | Sequence[ModelFile], compute: str = "auto") -> None:
        super().__init__(files, compute)
        self._offered: dict[int, tuple[Tensor, dict[str, Tensor]]] = {}
        self._taken: set[int] = set()

    def read(self, file: ModelFile, tensors: dict[str, StoredTensor]) -> dict[str, Tensor]:
        ranked = dialects.with_true_ranks(tensors) if file.container == "GGUF" else tensors
        return scales.read(file, ranked, self.view)

    def offer(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state dict to give to ComfyUI."""
        state_dict = carried(state_dict)
        for name, tensor in state_dict.items():
            layer, leaves = name.removesuffix("weight"), scales.COMPANIONS if name.endswith(".weight") else ()
            companions = {leaf: state_dict[layer + leaf] for leaf in leaves if layer + leaf in state_dict}
            self._offered[id(tensor)] = tensor, companions
        return state_dict

    def took(self, tensor: Tensor) -> bool:
        return id(tensor) in self._taken

    def supplied_any(self, module: Module) -> bool:
        return any(self._supplied.get(part) for part in module.modules())

    def _receive(self, module: Module, state_dict: dict[str, Any], prefix: str, name: str) -> None:
        key = prefix + name
        tensor = state_dict.get(key)
        if isinstance(tensor, Tensor) and tensor.is_meta:
            del state_dict[key]
        elif id(tensor) in self._offered:
            self._taken.add(id(tensor))
            state_dict |= {prefix + leaf: part for leaf, part in self._offered[id(tensor)][1].items()}
            state_dict[key] = self.adapted(module, key, state_dict[key])
        super()._receive(module, state_dict, prefix, name)

    def adapted(self, module: Module, key: str, tensor: Tensor) -> Tensor:
        """A subclass may change an offered tensor for the module that takes it."""
        return tensor

    def watch(self, module: Module) -> None:
        """When the module's result is not finite, the files are searched for the cause."""
        module.register_forward_hook(functools.partial(_after_forward, self.searcher()))

    def searcher(self) -> "functools.partial[None]":
        return functools.partial(_search, dict(self.fingerprints))


def _after_forward(search: Any, module: Module, inputs: Any, result: Any) -> None:
    outputs = tree_leaves(result[:2] if isinstance(result, tuple) else result)  # a third is a cache, partly unwritten
    if not torch.stack([output.isfinite().all() for output in outputs if isinstance(output, Tensor)]).all():
        search()


def _search(unsearched: dict[Path, Any]) -> None:
    for path, loaded in list(unsearched.items()):
        if fingerprint(path) == loaded:  # a file that was replaced says nothing about our weights
            damage.refuse_non_finite(open_model_file(path))
        del unsearched[path]
