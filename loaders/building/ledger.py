"""Following a file's tensors through ComfyUI's loaders, which rename them, and drop what they do not know."""

import re
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import Module

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.building import surplus
from comfy_nibble.loaders.files import scales
from comfy_nibble.loaders.files.model_file import listed

# Files that ComfyUI runs correctly leave these out: nothing reads them, or only a pooled output that goes unused.
OPTIONAL = r"(^|\.)(logit_scale|text_projection\.weight)$"
# Models compute most of their buffers. These they allocate empty or at random.
_LEARNED_BUFFER = re.compile(r"(pos_embed|inv_freq|layer_scalar|_table|_conditioning|gaussian_matrix|phases)$")


class Ledger:
    """What ComfyUI was offered, what each module got, and what was meant for modules that were never built."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Tensors go by their ids, since their names change. Each is kept, so that its id is not reused.
        self._offered: dict[int, Tensor] = {}
        self._companions: dict[int, dict[str, Tensor]] = {}
        self._taken: set[int] = set()
        self._supplied: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()
        self._unplaced: weakref.WeakKeyDictionary[Module, list[str]] = weakref.WeakKeyDictionary()

    # ---- Entries

    def note_offered(self, state_dict: Mapping[str, Tensor]) -> None:
        for name, tensor in state_dict.items():
            self._offered[id(tensor)] = tensor
            self._companions[id(tensor)] = scales.companions_of(name, state_dict)

    def note_supplied(self, module: Module, name: str, tensor: Tensor) -> None:
        self._supplied.setdefault(module, set()).add(name)
        if self.was_offered(tensor):
            self._taken.add(id(tensor))

    def note_unplaced(self, module: Module, state_dict: Mapping[str, Tensor], prefix: str) -> None:
        """The weights that are meant for a child which the module does not have."""
        children = {name for name, child in module._modules.items() if not isinstance(child, nn.Identity | None)}
        for key, tensor in state_dict.items():
            if not key.startswith(prefix):
                continue
            name = key.removeprefix(prefix)
            if name.partition(".")[0] not in children and surplus.is_layer_weight(name, tensor):
                self._unplaced.setdefault(module, []).append(name)

    def excuse_unplaced(self, module: Module) -> None:
        """ComfyUI left some of its children out on purpose."""
        self._unplaced.pop(module, None)

    # ---- Questions

    def was_offered(self, tensor: Tensor) -> bool:
        """Not if ComfyUI made it out of what was offered."""
        return id(tensor) in self._offered

    def was_taken(self, tensor: Tensor) -> bool:
        return id(tensor) in self._taken

    def companions_of(self, offered: Tensor) -> dict[str, Tensor]:
        """The scales that stood beside it, by the ends of their names."""
        return self._companions[id(offered)]

    def supplied_any(self, module: Module) -> bool:
        return any(part in self._supplied for part in module.modules())

    def require_complete(self, model: Module, optional: str = OPTIONAL) -> None:
        """Raise, and list them, unless the files supplied the model's weights, and it has a place for their blocks.

        Those whose names match `optional` may be absent, and are then zeros.
        """
        missing = []
        for key, module, name in list(self._unsupplied(model)):
            tensor = getattr(module, name)
            if not re.search(optional, key):
                missing.append(key)
            elif tensor.is_meta:
                setattr(module, name, nn.Parameter(torch.zeros_like(tensor, device="cpu"), requires_grad=False))
        if missing:
            raise ModelFileError(
                self._path,
                f"is missing {len(missing):,} of the model's tensors: {listed(missing, 20)}. It may be one part of a "
                "model, or a conversion that dropped them. Download a complete file.",
            )
        self._refuse_surplus(model)

    def _unsupplied(self, model: Module) -> Iterator[tuple[str, Module, str]]:
        """The key, the module and the name of each learned tensor that no file gave."""
        for path, module in model.named_modules():
            saved_buffers = set(module._buffers) - module._non_persistent_buffers_set
            supplied = self._supplied.get(module, ())
            for name in (*module._parameters, *filter(_LEARNED_BUFFER.search, saved_buffers)):
                is_needed = getattr(module, name) is not None and name not in scales.INPUT_SCALES
                if is_needed and name not in supplied:
                    yield _key(path, name), module, name

    def _refuse_surplus(self, model: Module) -> None:
        unplaced: list[str] = []
        for path, module in model.named_modules():
            unplaced += [_key(path, name) for name in self._unplaced.get(module, ())]
        built = (f"{path}." for path, _ in model.named_modules(remove_duplicate=False))
        surplus.refuse(self._path, unplaced, built)


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
