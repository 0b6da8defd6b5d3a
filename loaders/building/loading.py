"""The one way to build a model: ComfyUI builds it from our layers, and we hand each module its tensors.

with Loading([file], compute) as loading:
    tensors = loading.offer(loading.read(file, file.tensors))
    patcher = one_of_comfyuis_loaders(tensors, loading.options())
loading.finish(patcher, loading.origin(Loader.MODEL, functools.partial(this_loader, path, compute)))
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.ops
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_modules

from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.loaders import origin
from comfy_nibble.loaders.building import lazy_decoding
from comfy_nibble.loaders.building.ledger import OPTIONAL, Ledger
from comfy_nibble.loaders.building.nan_guard import NanGuard
from comfy_nibble.loaders.building.views import TaggedViews
from comfy_nibble.loaders.files import dialects, scales
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor
from comfy_nibble.loaders.files.other_quantizers import USE_ANOTHER
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.loaders.origin import Loader, Origin
from comfy_nibble.ops import compute as compute_option
from comfy_nibble.ops import weights
from comfy_nibble.ops.host import consequences
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.ops.host.types import ModelPatcher
from comfy_nibble.ops.mapped import watching
from comfy_nibble.ops.modules import layers, model_state
from comfy_nibble.ops.modules.packed_layer import PackedLayer
from comfy_nibble.ops.patcher.model_patcher import adopt

StateDict = dict[str, Tensor]
Adapt = Callable[[Module, str, Tensor], Tensor]  # an offered tensor, changed for the module that takes it by that key

# ComfyUI's formats whose codes have the weight's own shape.
_UNPADDED = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")


class Loading(contextlib.ExitStack):
    """While it is entered, each module that this thread builds takes its tensors through `_fit`."""

    def __init__(self, files: Sequence[ModelFile], compute: str = "auto", adapt: Adapt | None = None) -> None:
        super().__init__()
        if compute not in compute_option.CHOICES:
            raise NibbleError(f"compute is {compute!r}. Choose one of {', '.join(compute_option.CHOICES)}.")
        _require_fit_host()
        self.files = files
        self.path = Path(" with ".join(file.path.name for file in files))  # errors name every file
        self._compute = compute
        self._adapt = adapt
        self._identities = tuple(Identity.of(file.path) for file in files)
        self.view = TaggedViews(self._identities)
        self.ledger = Ledger(self.path)
        self.nan_guard = NanGuard(self._identities)

    # ---- Before ComfyUI builds

    def read(self, file: ModelFile, tensors: dict[str, StoredTensor]) -> StateDict:
        ranked = dialects.with_true_ranks(tensors) if file.container == "GGUF" else tensors
        return scales.read(file, ranked, self.view)

    def offer(self, state_dict: Mapping[str, Tensor]) -> StateDict:
        """The state dict to give to ComfyUI."""
        offered = lazy_decoding.wrapped(state_dict)
        self.ledger.note_offered(offered)
        return offered

    @staticmethod
    def options() -> dict[str, Any]:
        """For ComfyUI's `model_options`."""
        return {"custom_operations": layers.Operations}

    # ---- While it builds

    def __enter__(self) -> "Loading":
        self.enter_context(watching.in_use())
        thread = threading.get_ident()
        hooked: weakref.WeakSet[Module] = weakref.WeakSet()

        def before_loading(module: Module, state_dict: StateDict, prefix: str, *_: object) -> None:
            self._fit(module, state_dict, prefix)

        def on_registration(module: Module, *_: object) -> None:
            if threading.get_ident() == thread and module not in hooked:
                hooked.add(module)
                self.enter_context(module.register_load_state_dict_pre_hook(before_loading))

        # ComfyUI builds and fills a model in one call. These are how torch shows us a module in between.
        self.enter_context(torch_modules.register_module_parameter_registration_hook(on_registration))
        self.enter_context(torch_modules.register_module_buffer_registration_hook(on_registration))
        self.enter_context(torch_modules.register_module_module_registration_hook(on_registration))
        return self

    def _fit(self, module: Module, state_dict: StateDict, prefix: str) -> None:
        """Give each of the module's own tensors the module's shape; decode it unless the module keeps it packed."""
        self.ledger.note_unplaced(module, state_dict, prefix)
        for name, child in module.named_children():
            if shapes := _shapes_if_unhooked(child):
                self._fit_unhooked(child, shapes, state_dict, f"{prefix}{name}.")
        for name, wanted in (*module._parameters.items(), *module._buffers.items()):
            if wanted is None or not self._receive(module, state_dict, prefix, name):
                continue
            if name == "weight" and self._stays_native(module, wanted, state_dict, prefix):
                _copy_input_scales(state_dict, prefix)
                continue
            tensor = self._values(state_dict, prefix + name, wanted.shape)
            if not (isinstance(module, PackedLayer) and name == "weight"):
                # A copy: ComfyUI patches these in place, and the mapping is read-only.
                tensor = weights.decoded(tensor, wanted.dtype).clone()
            state_dict[prefix + name] = tensor

    def _fit_unhooked(
        self, layer: Module, shapes: Mapping[str, Sequence[int]], state_dict: StateDict, prefix: str
    ) -> None:
        for name, shape in shapes.items():
            if self._receive(layer, state_dict, prefix, name):
                state_dict[prefix + name] = weights.decoded(self._values(state_dict, prefix + name, shape))

    def _receive(self, module: Module, state_dict: StateDict, prefix: str, name: str) -> bool:
        """Whether there is a tensor of this name for the module. One that ComfyUI renamed gets its scales back."""
        key = prefix + name
        tensor = state_dict.get(key)
        if not isinstance(tensor, Tensor):
            return False
        if tensor.is_meta:  # a stand-in, which was only for ComfyUI's detection
            del state_dict[key]
            return False
        self.ledger.note_supplied(module, name, tensor)
        if self.ledger.was_offered(tensor):
            for leaf, companion in self.ledger.companions_of(tensor).items():
                state_dict[prefix + leaf] = companion
            if self._adapt:
                state_dict[key] = self._adapt(module, key, tensor)
        return True

    def _stays_native(self, module: Module, wanted: Tensor, state_dict: StateDict, prefix: str) -> bool:
        """Whether the weight is in one of ComfyUI's own formats, and the module can keep it so."""
        marker = state_dict.get(prefix + "comfy_quant")
        if marker is None:
            return False
        is_unpadded = scales.marker_in(marker, self.path).get("format") in _UNPADDED
        if is_unpadded and state_dict[prefix + "weight"].shape != wanted.shape:
            return False
        if isinstance(module, layers.Embedding):
            return is_unpadded
        return isinstance(module, layers.Matrices)

    def _values(self, state_dict: StateDict, key: str, shape: Sequence[int]) -> Tensor:
        """A plain or a GGML tensor of that shape, with its scales applied."""
        layer, _, leaf = key.rpartition(".")
        if leaf == "weight" and f"{layer}.comfy_quant" in state_dict:
            scales.widen(self.files[0], state_dict, layer)
        tensor = lazy_decoding.unwrapped(state_dict[key])
        if leaf == "weight" and tensor.ndim > 1 and tensor.dtype.itemsize == 1:  # unscaled FP8 would say float32
            raise ModelFileError(
                self.path,
                f"has a scale for {key!r} that ComfyUI drops when it converts the file's names. {USE_ANOTHER}",
            )
        if not weights.shape_fits(tensor.shape, shape):
            raise ModelFileError(
                self.path,
                f"does not fit the model that ComfyUI takes it for: {key!r} has shape {tuple(tensor.shape)}, and the "
                f"model needs {tuple(shape)}. Use another conversion of this model; a new variant needs a newer "
                "ComfyUI.",
            )
        return tensor if tuple(tensor.shape) == tuple(shape) else weights.reshaped(tensor, shape)

    # ---- Afterwards

    def origin(
        self, loader: Loader, load: Callable[..., ModelPatcher], options: Mapping[str, object] | None = None
    ) -> Origin:
        """`load(disable_dynamic=False)` loads the same files again, and returns the new patcher."""
        return Origin(loader=loader, files=self._identities, load=load, compute=self._compute, options=options or {})

    def finish(self, patcher: ModelPatcher, model_origin: Origin, optional: str = OPTIONAL) -> None:
        """Refuses a model that lacks tensors, other than those matching `optional`, and makes the patcher ours."""
        model = patcher.model
        self.ledger.require_complete(dict(model.named_children()).get("diffusion_model", model), optional)
        for layer in model.modules():
            if type(layer) is layers.Linear:
                layer.use_fp8_matmul()
        model_state.of(model).error_share = min(compute_option.share_in(file.metadata) for file in self.files)
        adopt(patcher, self._compute)
        origin.attach(patcher, model_origin)


def _require_fit_host() -> None:
    consequences.require(Use.LOADING)
    consequences.switch_off_features()
    from comfy_nibble.loaders.trial import first_load  # which loads a model, and so imports this module

    first_load.require_sound_host()


def _shapes_if_unhooked(layer: Module) -> dict[str, tuple[int, ...]]:
    """Under DynamicVRAM, ComfyUI's own Linear and Embedding run no load hook, and take whatever they are given.

    A few models build them whatever operations we pass.
    """
    if isinstance(layer, PackedLayer):
        return {}
    shape: tuple[int, ...]
    if isinstance(layer, comfy.ops.disable_weight_init.Linear):
        shape = layer.out_features, layer.in_features
    elif isinstance(layer, comfy.ops.disable_weight_init.Embedding):
        shape = layer.num_embeddings, layer.embedding_dim
    else:
        return {}
    return {"weight": shape, "bias": shape[:1]}


def _copy_input_scales(state_dict: StateDict, prefix: str) -> None:
    """ComfyUI pins these beside a streamed weight, and a read-only mapping cannot be pinned."""
    for name in scales.INPUT_SCALES:
        if prefix + name in state_dict:
            state_dict[prefix + name] = state_dict[prefix + name].clone()
