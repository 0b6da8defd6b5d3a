"""A ModelPatcher for stored weights. ComfyUI decides where each layer goes; we move it and run its patches.

ComfyUI's own patcher merges patches into weights, so it unloads a model whenever they change. Here no byte changes.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import comfy.lora
import comfy.model_management
import comfy.utils
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from comfy_nibble.ops import arranged, ggml, weights
from comfy_nibble.ops import compute as compute_option
from comfy_nibble.ops.mapped import watching
from comfy_nibble.ops.modules import calls
from comfy_nibble.ops.modules.layers import Matrices
from comfy_nibble.ops.modules.packed_layer import Stored, is_paged, stored_layers
from comfy_nibble.ops.patcher import memory_needs, prefetch
from comfy_nibble.ops.patcher.exporting import Reading
from comfy_nibble.ops.patches import branches, fitting, preparing
from comfy_nibble.ops.patches.preparing import Patch, Prepared

if TYPE_CHECKING:
    Host = Any
else:
    Host = object

KEY = "nibble"
UNMATCHED = "nibble_unmatched"  # an attachment: a LoRA was applied that matched no layer
# DynamicVRAM cannot evict the factors of patches, so they get only so much of the device's memory.
FACTORS_IN_USE, FACTORS_IDLE = 1 / 6, 1 / 16


@dataclass
class Loaded:
    """What is on the device. It lives on the model, which all clones share."""

    patches_uuid: Any = None
    factors_on_device: bool = True
    blocks: list[torch.nn.Module] = field(default_factory=list)  # that are prefetched
    hooked: set[str] = field(default_factory=set)
    # By layer and patch values, so that switching between the hooks of two prompts uploads nothing.
    prepared: dict[tuple[Any, ...], tuple[list[float], Any, Prepared]] = field(default_factory=dict)


def _is_small(layer: torch.nn.Module) -> bool:
    """Model code reads some of these weights directly, so their patches are always merged, never left for the cast."""
    return isinstance(layer, Stored) and not layer.is_stored


class Patcher(Reading, Host):
    """Mixed into whichever class ComfyUI chose."""

    patches: dict[str, list[Patch]]
    _holding = False
    _switching = False
    _needs: tuple[Any, memory_needs.Needs] | None = None

    @property
    def _loaded(self) -> Loaded:
        loaded: Loaded = self.model.nibble_loaded
        return loaded

    @functools.cached_property
    def _verdicts(self) -> fitting.Verdicts:
        return fitting.Verdicts()

    def add_patches(self, patches: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        applied = super().add_patches(fitting.usable(patches), *args, **kwargs)
        is_merge = any(isinstance(value, list) for value in patches.values())  # which comes a key at a time
        if not applied and not is_merge:
            self.set_attachments(UNMATCHED, True)
        return applied

    def add_hook_patches(self, hook: Any, patches: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        return super().add_hook_patches(hook, fitting.usable(patches), *args, **kwargs)

    # ---- Which keys are ours

    def _resizes(self, name: str, layer: Stored) -> bool:
        """Models read the shape of such a weight, so ComfyUI merges it, and restores it from its backup."""
        key = f"{name}.weight"
        stack = self.patches.get(key)
        return bool(stack) and tuple(comfy.lora.calculate_shape(stack, layer.weight, key)) != layer.weight.shape

    def owned_layers(self) -> dict[str, Stored]:
        return {name: layer for name, layer in stored_layers(self.model).items() if not self._resizes(name, layer)}

    def owner(self, key: str) -> Stored | None:
        name, _, kind = key.rpartition(".")
        layer = comfy.utils.get_attr(self.model, name) if name and kind in ("weight", "bias") else None
        return layer if isinstance(layer, Stored) and layer.is_stored and not self._resizes(name, layer) else None

    def patch_hook_weight_to_device(self, hooks: Any, combined_patches: Any, key: str, *args: Any, **kw: Any) -> None:
        if not self.owner(key):
            super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kw)

    def pin_weight_to_device(self, key: str) -> None:
        if not (self._holding and self.owner(key)):
            super().pin_weight_to_device(key)

    def unpin_weight(self, key: str) -> None:
        if not (self._holding and self.owner(key)):
            super().unpin_weight(key)

    def _load_list(self, *args: Any, **kwargs: Any) -> Any:
        """Entries `(*what to sort by, size, name, layer, parameters)`, from which ComfyUI picks the resident layers."""
        everything = self.patches  # ComfyUI would rank by the cost of merging them, and a LoRA would reorder the list
        self.patches = {key: stack for key, stack in everything.items() if not self.owner(key)}
        try:
            entries = super()._load_list(*args, **kwargs)
        finally:
            self.patches = everything
        entries = [e for e in entries if not (getattr(e[-2], "sharded", False) and self.owner(f"{e[-3]}.weight"))]
        if not self.is_dynamic():
            return entries
        ranks = prefetch.ranks(self.blocks()) if hasattr(self.model, "diffusion_model") else {}
        return [  # ComfyUI loads a layer of size 0 for good, and merges its patches
            (ranks.get(layer, -math.inf), *order, 0 if _is_small(layer) else size, name, layer, parameters)
            for *order, size, name, layer, parameters in entries
        ]

    def blocks(self) -> list[torch.nn.Module]:
        return self._loaded.blocks

    # ---- Sizes

    def _compute_dtype(self, layer: Stored) -> torch.dtype:
        chosen = getattr(self.model, "manual_cast_dtype", None)
        chosen = self.object_patches_backup.get("manual_cast_dtype", chosen)
        chosen = self.object_patches.get("manual_cast_dtype", chosen)
        dtype: torch.dtype = chosen if isinstance(chosen, torch.dtype) else layer.weight.dtype
        return dtype

    def _stacks(self, name: str, layer: Stored, *sources: dict[str, Any]) -> tuple[list[Patch], list[Patch]]:
        """The patches of the weight and of the bias, without those that do not fit."""

        def stack(kind: str) -> list[Patch]:
            key = f"{name}.{kind}"
            given = preparing.effective([patch for source in (self.patches, *sources) for patch in source.get(key, ())])
            if kind == "weight" and given and branches.runs_beside(layer, given):  # which goes by their shapes
                return given
            return [each for patch in given for each in self._verdicts.fitted(key, getattr(layer, kind).shape, patch)]

        return stack("weight"), stack("bias")

    def needs(self) -> memory_needs.Needs:
        """Device memory beyond the weights."""
        if comfy.model_management.is_device_cpu(self.load_device):
            return memory_needs.Needs()
        if self._needs is None or self._needs[0] != self.patches_uuid:
            each = [
                memory_needs.of(
                    layer, *self._stacks(name, layer, *self.hook_patches.values()), self._compute_dtype(layer)
                )
                for name, layer in self.owned_layers().items()
            ]
            self._needs = self.patches_uuid, memory_needs.together(each)
        return self._needs[1]

    def _factor_bytes(self) -> int:
        if not self._loaded.factors_on_device or comfy.model_management.is_device_cpu(self.load_device):
            return 0
        return sum(ready.nbytes for *_, ready in self._loaded.prepared.values())

    def _share(self, share: float) -> float:
        return float(share * comfy.model_management.get_total_memory(self.load_device))

    def model_size(self) -> int:
        size: int = super().model_size() - getattr(self.model, "nibble_elsewhere", 0)  # on other ranks
        return size if self._holding else size + sum(self.needs())

    def loaded_size(self) -> int:
        size: int = super().loaded_size()
        return size + self._factor_bytes()

    # ---- Loading and unloading

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Inside, ComfyUI's code sees the weights' size only, and its moves and pins pass our layers by."""
        layers = () if self._holding else [layer for layer in self.model.modules() if isinstance(layer, Stored)]
        before, self._holding = self._holding, True
        for layer in layers:
            vars(layer)["held"] = True
        try:
            yield
        finally:
            self._holding = before
            for layer in layers:
                vars(layer)["held"] = False

    @watching.in_use()
    def partially_load(self, device_to: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        self.require_unchanged()
        loaded, needs, used = self._loaded, self.needs(), self.model.model_loaded_weight_memory
        room = used + self._factor_bytes() + extra_memory - needs.scratch
        factors_fit = needs.factors <= (self._share(FACTORS_IN_USE) if self.is_dynamic() else room)
        if loaded.factors_on_device != factors_fit:
            loaded.factors_on_device, loaded.prepared = factors_fit, {}
        room = max(room - needs.factors * factors_fit, 0.1)  # to ComfyUI, 0 means no limit
        self._switching = True
        try:
            with self._held():
                result = super().partially_load(device_to, room - used, *args, **kwargs)
        finally:
            self._switching = False
        if not self.is_dynamic():  # which always goes through `load`
            self._attach(self.owned_layers())
        return result

    def load(self, device_to: torch.device | None = None, *args: Any, **kwargs: Any) -> None:
        self._switching = False
        if self._loaded.patches_uuid != self.patches_uuid:
            self._release()
        self._loaded.blocks = list(prefetch.blocks(self.model)) if self.is_dynamic() else []
        paged: list[Any] = list(filter(is_paged, stored_layers(self.model).values()))
        in_vram = [(layer, layer._v, layer._v_signature) for layer in paged]
        with self._held():
            super().load(device_to, *args, **kwargs)
        for layer, address, signature in in_vram:  # DynamicVRAM forgets what is resident when the patches change
            if getattr(layer, "_v", None) is address and layer.is_stored:
                layer._v_signature = signature
        self._loaded.patches_uuid = self.patches_uuid
        self._place(device_to or self.load_device, self.offload_device)
        self._attach(self.owned_layers())

    def partially_unload(self, device_to: torch.device | None, *args: Any, **kwargs: Any) -> Any:
        with self._held():
            freed = super().partially_unload(device_to, *args, **kwargs)
        if not self.is_dynamic():
            self._place(self.load_device, device_to)
            self._attach(self.owned_layers())
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self._release()
        with self._held():
            super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights and not self._switching:
            for name, layer in stored_layers(self.model).items():
                self._unpin(name)
                layer.streamed = is_paged(layer)
                if device_to is not None:
                    layer.place(device_to)

    def detach(self, unpatch_all: bool = True) -> Any:
        """ComfyUI unloads through whichever clone it last loaded, so a callback on one clone would miss it."""
        model = super().detach(unpatch_all)
        if unpatch_all and hasattr(model, "nibble_on_unload"):
            model.nibble_on_unload(model)
        return model

    def _unpin(self, name: str) -> None:
        for key in {f"{name}.weight", f"{name}.bias"} & self.pinned:
            super().unpin_weight(key)

    def _place(self, device: torch.device, offload_device: Any) -> None:
        self._merge_small_layers()
        layers, host = stored_layers(self.model), comfy.model_management
        for layer in [layers.pop(name) for name in list(layers) if layers[name].sharded]:
            layer.streamed = True
            layer.place(device)
        for name, layer in layers.items():  # make room first
            if self.is_dynamic():
                layer.streamed = is_paged(layer)
            else:
                layer.streamed = self.model.model_lowvram and not getattr(layer, "comfy_patched_weights", False)
            if not layer.streamed or f"{name}.weight" in self.pinned:
                continue
            has_room = host.TOTAL_PINNED_MEMORY + layer.weight.nbytes <= host.MAX_PINNED_MEMORY
            # Pinning reads the file. A model whose file has changed must still make way for the next one.
            if not self.is_dynamic() and has_room and not any(f.has_changed() for f in weights.files_of([layer.home])):
                weights.keep([layer.home])
                layer.place(offload_device, pinnable=True)
                super().pin_weight_to_device(f"{name}.weight")
                super().pin_weight_to_device(f"{name}.bias")  # ComfyUI passes over one that is None
            if f"{name}.weight" not in self.pinned:
                layer.place(offload_device)
        for name, layer in layers.items():
            if not layer.streamed:
                self._unpin(name)
                layer.place(device)

    # ---- Patches

    def _release(self) -> None:
        self.model.nibble_loaded = Loaded(factors_on_device=self._loaded.factors_on_device)
        for layer in stored_layers(self.model).values():
            preparing.install(layer, Prepared())

    def cleanup(self) -> None:
        """Sampling has ended. Large factors make way for the VAE or a second model, and the next load brings them."""
        super().cleanup()
        self._verdicts.forget_all_but(self.patches.values())
        loaded = self._loaded
        if self.is_dynamic() and loaded.patches_uuid == self.patches_uuid:
            if self._factor_bytes() > self._share(FACTORS_IDLE):
                loaded.prepared = {}
                for name, layer in self.owned_layers().items():
                    preparing.install(layer, preparing.unprepared(name, *self._stacks(name, layer)))

    def _merge_small_layers(self) -> None:
        if self.is_dynamic() or not self.patches:
            return
        for name, layer in self.model.named_modules():
            key = f"{name}.weight"
            if key in self.patches and isinstance(layer, Stored) and not self.owner(key):
                if postponed := [f for f in layer.weight_function if hasattr(f, "is_lowvram_patch")]:
                    layer.weight_function = [f for f in layer.weight_function if f not in postponed]
                    self._unpin(name)
                    self.patch_weight_to_device(key)

    def _attach(self, layers: dict[str, Stored]) -> None:
        loaded = self._loaded
        if loaded.patches_uuid != self.patches_uuid:
            return  # a clone that shares the layers and is not the loaded one
        hooks = self.get_combined_hook_patches(self.current_hooks)
        loaded.hooked = {key.rpartition(".")[0] for key in hooks}
        for name, layer in layers.items():
            preparing.install(layer, self._prepared(name, layer, *self._stacks(name, layer, hooks)))

    def _prepared(self, name: str, layer: Stored, weight: Sequence[Patch], bias: Sequence[Patch]) -> Prepared:
        if not weight and not bias:
            return Prepared()
        loaded, both = self._loaded, [*weight, *bias]
        device = self.load_device if loaded.factors_on_device else self.offload_device
        key, strengths = (name, device, *(id(patch[1]) for patch in both)), [patch[0] for patch in both]
        if key not in loaded.prepared or loaded.prepared[key][0] != strengths:
            ready = preparing.prepare(name, layer, weight, bias, device, self._compute_dtype(layer))
            loaded.prepared[key] = strengths, both, ready  # `both` keeps the ids in the key from being reused
        return loaded.prepared[key][2]

    def _follow_hooks(self) -> None:
        hooks = self.get_combined_hook_patches(self.current_hooks)
        names = self._loaded.hooked | {key.rpartition(".")[0] for key in hooks}
        self._attach({name: layer for name in names if (layer := self.owner(f"{name}.weight"))})

    def patch_hooks(self, hooks: Any) -> None:
        super().patch_hooks(hooks)
        self._follow_hooks()

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        self._follow_hooks()


@functools.cache
def _mixed_into(host_class: type) -> type:
    return host_class if issubclass(host_class, Patcher) else type(host_class.__name__, (Patcher, host_class), {})


def _on_clone(parent: Any, clone: Any) -> None:
    clone.__class__ = _mixed_into(clone.__class__)  # a clone without DynamicVRAM is a plain ModelPatcher
    clone.size = parent.size
    if not hasattr(clone.model, "nibble_loaded"):  # another pack's factory made the model
        clone.model.nibble_loaded = Loaded()


def adopt(patcher: Any, compute: str = "auto") -> None:
    """Make a patcher, whose model was built from our operations, and all its clones handle stored weights."""
    if patcher.loaded_size():  # some of ComfyUI's loaders send a model straight to the device
        comfy.model_management.unload_model_and_clones(patcher)
    patcher.__class__ = _mixed_into(patcher.__class__)
    patcher.size, patcher._needs, patcher.model.nibble_loaded = 0, None, Loaded()
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, _on_clone)
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, calls.watched_step)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, prefetch.by_block)
    if not hasattr(patcher.model, "diffusion_model") and stored_layers(patcher.model):
        calls.watch_entries(patcher.model)
    matrices = [layer for layer in patcher.model.modules() if isinstance(layer, Matrices)]
    sources = {layer: arranged.source(layer.weight) for layer in matrices}
    formats = {layer: ggml.packed(source).format for layer, source in sources.items() if ggml.is_ggml(source)}
    in_blocks = {
        layer: (fmt, layer.weight.numel()) for layer, fmt in formats.items() if fmt.name not in weights.NUMBERS
    }
    fast = compute_option.wants_fast(compute, list(in_blocks.values()), compute_option.share_of(patcher.model))
    for layer in matrices:
        layer.fast = fast and layer in in_blocks
