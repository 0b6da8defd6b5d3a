"""What every loader does around ComfyUI's own building of a model.

with Loading(file, compute) as loading:
    patcher = one_of_comfyuis_loaders(carried(file.state_dict(loading.view)), loading.options())
loading.finish(patcher, functools.partial(this_loader, path, compute))
"""

import contextlib
import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy_aimdo.model_mmap
import torch
from comfy.cli_args import args
from torch import Tensor
from torch.nn import Identity, Module
from torch.nn.modules import module as torch_modules

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders.building import surplus
from comfy_nibble.loaders.building.lazy_decoding import Carrier
from comfy_nibble.loaders.files import scales
from comfy_nibble.loaders.files.model_file import MappedFile, ModelFile, StoredTensor, listed
from comfy_nibble.loaders.files.opening import fingerprint
from comfy_nibble.loaders.files.other_quantizers import USE_ANOTHER
from comfy_nibble.ops import compute as compute_option
from comfy_nibble.ops import reshaping, weights
from comfy_nibble.ops.mapped import watching
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.modules.packed_layer import Stored
from comfy_nibble.ops.patcher.model_patcher import adopt

# Files that ComfyUI runs correctly leave these out: nothing reads them, or only a pooled output that goes unused.
OPTIONAL = r"(^|\.)(logit_scale|text_projection\.weight)$"
# Models compute most of their buffers. These they allocate empty or at random.
LEARNED_BUFFERS = r"(pos_embed|inv_freq|layer_scalar|_table|_conditioning|gaussian_matrix|phases)$"
# Under DynamicVRAM these run no load hook and take what they are given. A few models build them whatever we pass.
LAZY = (comfy.ops.disable_weight_init.Linear, comfy.ops.disable_weight_init.Embedding)
UNPADDED = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
INPUT_SCALES = ("input_scale", "pre_quant_scale")  # parameters that a native layer has only if its file does

_Self = TypeVar("_Self", bound="Loading")


class Loading(contextlib.ExitStack):
    """While it is entered, each module that this thread builds takes its tensors through `_fit`."""

    def __init__(self, files: ModelFile | Sequence[ModelFile], compute: str = "auto") -> None:
        super().__init__()
        if compute not in compute_option.CHOICES:
            raise NibbleError(f"compute is {compute!r}. Choose one of {', '.join(compute_option.CHOICES)}.")
        self._files = [files] if isinstance(files, ModelFile) else files
        paths = [file.path for file in self._files]
        self.compute, self.fingerprints = compute, {path: fingerprint(path) for path in paths}
        self.path = Path(" with ".join(path.name for path in paths))  # errors name every file
        self._supplied: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()
        self._unplaced: weakref.WeakKeyDictionary[Module, list[str]] = weakref.WeakKeyDictionary()
        self._mappings: dict[MappedFile, tuple[Any, memoryview, threading.Lock]] = {}
        self._real_path = functools.cache(os.path.realpath)  # it asks the disk about each folder on the way

    def view(self, tensor: StoredTensor) -> Tensor:
        """A tensor's bytes, tagged with their place in the file, from where DynamicVRAM reads them."""
        part = tensor.part
        if comfy.memory_management.aimdo_enabled and tensor.size:
            if part not in self._mappings:
                owner = comfy_aimdo.model_mmap.ModelMMAP(str(part.path))
                memory = memoryview((ctypes.c_uint8 * len(part)).from_address(owner.get()))
                self._mappings[part] = owner, memory, threading.Lock()
                require_same(self.fingerprints)  # it was opened a second time
            owner, memory, lock = self._mappings[part]
            raw = tensor.raw(memory)
            place = comfy.memory_management.TensorFileSlice(owner.get_file_handle(), lock, tensor.offset, tensor.size)
            tags = {"_comfy_tensor_file_slice": place, "_comfy_tensor_mmap_refs": (owner, memory)}
        else:
            raw, tags = tensor.raw().clone() if args.disable_mmap else tensor.raw(), {}
        # Newer hosts look at the path to tell whether the file is on a fast disk.
        vars(raw.untyped_storage()).update(tags, _comfy_source_path=self._real_path(part.path))
        return raw

    @staticmethod
    def options(text_encoder: bool = False) -> dict[str, Any]:
        """For ComfyUI's `model_options`."""
        if not text_encoder:
            return {"custom_operations": layers.Operations}
        offload_device = comfy.model_management.text_encoder_offload_device()
        return {"custom_operations": layers.TextOperations, "initial_device": offload_device}

    def __enter__(self: _Self) -> _Self:
        self.enter_context(watching.in_use())
        thread = threading.get_ident()

        def fit(module: Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
            self._fit(module, state_dict, prefix)

        def watch(module: Module, *_: Any) -> None:
            if threading.get_ident() == thread and module not in self._supplied:
                self._supplied[module] = set()
                self.enter_context(module.register_load_state_dict_pre_hook(fit))

        self.enter_context(torch_modules.register_module_parameter_registration_hook(watch))
        self.enter_context(torch_modules.register_module_buffer_registration_hook(watch))
        self.enter_context(torch_modules.register_module_module_registration_hook(watch))
        return self

    def _fit(self, module: Module, state_dict: dict[str, Any], prefix: str) -> None:
        """Give each of the module's own tensors the module's shape; decode it unless the module keeps it packed."""
        self._note_unplaced(module, state_dict, prefix)
        for name, child in module.named_children():
            if _is_lazy(child):
                self._fit_lazy(child, state_dict, f"{prefix}{name}.")
        for name, wanted in (*module._parameters.items(), *module._buffers.items()):
            key = prefix + name
            if wanted is not None:
                self._receive(module, state_dict, prefix, name)
            if wanted is None or not isinstance(state_dict.get(key), Tensor):
                continue
            if name == "weight" and self._holds_natively(module, state_dict, prefix):
                # Copies: ComfyUI pins these beside a streamed weight, and a read-only mapping cannot be pinned.
                extras = [prefix + extra for extra in INPUT_SCALES if prefix + extra in state_dict]
                state_dict.update({extra: state_dict[extra].clone() for extra in extras})
                continue
            tensor = self._values(state_dict, key, wanted.shape)
            keeps = isinstance(module, Stored) and name == "weight"
            # A copy: ComfyUI patches these in place, and the mapping is read-only.
            state_dict[key] = tensor if keeps else weights.decoded(tensor, wanted.dtype).clone()

    def _fit_lazy(self, layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
        is_linear = isinstance(layer, torch.nn.Linear)
        shape = (layer.out_features, layer.in_features) if is_linear else (layer.num_embeddings, layer.embedding_dim)
        for name, wanted in (("weight", shape), ("bias", shape[:1])):
            self._receive(layer, state_dict, prefix, name)
            if isinstance(state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = reshaping.dense(self._values(state_dict, prefix + name, wanted))

    def _receive(self, module: Module, state_dict: dict[str, Any], prefix: str, name: str) -> None:
        """The module is about to take its tensor of this name, if there is one."""
        if isinstance(state_dict.get(prefix + name), Tensor):
            self._supplied.setdefault(module, set()).add(name)

    def _values(self, state_dict: dict[str, Any], key: str, shape: Sequence[int]) -> Tensor:
        """A plain or a GGML tensor of that shape, with its scales applied."""
        layer, _, leaf = key.rpartition(".")
        if leaf == "weight" and f"{layer}.comfy_quant" in state_dict:
            scales.widen(self._files[0], state_dict, layer)
        tensor: Tensor = state_dict[key].content() if isinstance(state_dict[key], Carrier) else state_dict[key]
        if leaf == "weight" and tensor.ndim > 1 and tensor.dtype.itemsize == 1:  # unscaled FP8 comes in a Carrier
            problem = f"has a scale for {key!r} that ComfyUI drops when it converts the file's names. {USE_ANOTHER}"
            raise ModelFileError(self.path, problem)
        if not reshaping.fits(tensor.shape, shape):
            raise self._misfit(key, tensor.shape, shape)
        return tensor if tuple(tensor.shape) == tuple(shape) else reshaping.reshaped(tensor, shape)

    def _holds_natively(self, module: Any, state_dict: dict[str, Any], prefix: str) -> bool:
        """Whether the weight is in one of ComfyUI's own formats, and the module can keep it so."""
        if prefix + "comfy_quant" not in state_dict:
            return False
        kind = scales.marker_in(state_dict[prefix + "comfy_quant"]).get("format")
        if kind in UNPADDED and state_dict[prefix + "weight"].shape != module.weight.shape:
            return False
        if isinstance(module, layers.Embedding):
            return kind in UNPADDED
        return isinstance(module, layers.Matrices)

    def _note_unplaced(self, module: Module, state_dict: dict[str, Any], prefix: str) -> None:
        """The weights that are meant for a child which the module does not have."""
        children = {name for name, child in module._modules.items() if not isinstance(child, Identity | None)}
        for key, tensor in state_dict.items():
            name = key.removeprefix(prefix)
            if (
                key.startswith(prefix)
                and name.partition(".")[0] not in children
                and surplus.is_layer_weight(name, tensor)
            ):
                self._unplaced.setdefault(module, []).append(name)

    def _misfit(self, key: str, found: Sequence[int], wanted: Sequence[int]) -> ModelFileError:
        return ModelFileError(
            self.path,
            f"does not fit the model that ComfyUI takes it for: {key!r} has shape {tuple(found)}, and the model "
            f"needs {tuple(wanted)}. Use another conversion of this model; a new variant needs a newer ComfyUI.",
        )

    def require_complete(self, model: Module, optional: str = OPTIONAL) -> None:
        """Raise, and list them, unless the model has a place for the files' blocks, and they supplied its weights.

        Those whose names match `optional` may be absent.
        """
        missing = []
        for prefix, module in model.named_modules():
            learned = set(module._buffers) - module._non_persistent_buffers_set
            names = [*module._parameters, *(name for name in learned if re.search(LEARNED_BUFFERS, name))]
            for name in names:
                tensor, key = getattr(module, name), f"{prefix}.{name}".lstrip(".")
                if tensor is None or name in self._supplied.get(module, ()) or name in INPUT_SCALES:
                    continue
                if not re.search(optional, key):
                    missing.append(key)
                elif tensor.is_meta:
                    setattr(module, name, weights.parameter(torch.zeros_like(tensor, device="cpu")))
        if missing:
            raise ModelFileError(
                self.path,
                f"is missing {len(missing):,} of the model's tensors: {listed(missing, 20)}. It may be one part of a "
                "model, or a conversion that dropped them. Download a complete file.",
            )
        unplaced = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in model.named_modules()
            for name in self._unplaced.get(module, ())
        ]
        surplus.refuse(self.path, unplaced, (f"{prefix}." for prefix, _ in model.named_modules(remove_duplicate=False)))

    def finish(self, patcher: Any, reload: Callable[..., Any], optional: str = OPTIONAL) -> None:
        """`reload(disable_dynamic=False)` loads the same files again and returns the new *patcher*."""
        self.require_complete(getattr(patcher.model, "diffusion_model", patcher.model), optional)
        for layer in patcher.model.modules():
            if type(layer) is layers.Linear:
                layer.use_fp8_matmul()
        patcher.model.nibble_error_share = min(compute_option.share_in(file.metadata) for file in self._files)
        adopt(patcher, self.compute)
        patcher.cached_patcher_init = reload_same, (reload, self.fingerprints)


def _is_lazy(module: Module) -> bool:
    return isinstance(module, LAZY) and not isinstance(module, Stored)


def require_same(fingerprints: dict[Path, Any]) -> None:
    for path, expected in fingerprints.items():
        if fingerprint(path) != expected:
            raise ModelFileError(path, "was replaced or removed after it was loaded. Load it again.")


def reload_same(reload: Callable[..., Any], fingerprints: dict[Path, Any], disable_dynamic: bool = False) -> Any:
    """ComfyUI loads a second copy for hooks, torch.compile, training and other GPUs. It must be the same model."""
    require_same(fingerprints)
    return reload(disable_dynamic=disable_dynamic)
