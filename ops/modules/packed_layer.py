"""What our layers share: a weight that keeps its stored bytes, wherever it goes and whatever patches it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfy_nibble.ops import arranged, ggml, sealing, weights
from comfy_nibble.ops.weights import parameter

SMALL = 1 << 14  # fewer plain numbers than this are not worth keeping in the file
INPUT_SCALES = ("input_scale", "pre_quant_scale")  # parameters that a native layer has only if its file does


@contextlib.contextmanager
def functions(layer: Any, on_weight: Sequence[Any], on_bias: Sequence[Any]) -> Iterator[None]:
    """For a while, ComfyUI's cast runs these instead of the layer's own. With none, it leaves the weight packed."""
    own = layer.weight_function, layer.bias_function
    vars(layer).update(weight_function=on_weight, bias_function=on_bias)
    try:
        yield
    finally:
        vars(layer).update(weight_function=own[0], bias_function=own[1])


def is_paged(module: torch.nn.Module) -> bool:
    """Whether DynamicVRAM has given the module an address range."""
    return getattr(module, "_v", None) is not None


def _has_paged_copy(module: torch.nn.Module) -> bool:
    """Whether DynamicVRAM has copied the module's weight and bias, to the device or to pinned memory."""
    pins = vars(module).get("_pins", {}).values()
    return is_paged(module) and (module._v_signature is not None or any("pin" in entry for entry in pins))


class Stored(torch.nn.Module):
    """Mixed into one of ComfyUI's layers. If the weight is a plain tensor, the layer is left to ComfyUI."""

    weight: Any
    bias: Any
    weight_function: list[Callable[[Tensor], Tensor]]
    bias_function: list[Callable[[Tensor], Tensor]]

    native: Any = None  # ComfyUI's class that loads and runs its own quantized formats, where there is one
    scale_names: tuple[str, ...] = ()
    shares_weight = False  # with another model, which keeps it in RAM wherever ours goes
    streamed = False  # ComfyUI brings the weight to the device on each call
    sharded = False  # its weight stays in the file, and parallel/ lends it a gathered one for each call
    held = False  # ComfyUI is deciding where layers go; the patcher moves them afterwards
    comfy_force_forward = True  # newer hosts have fused routes that skip `forward`; they suit native formats only
    takes_branches = False
    # A patched layer has one entry of ours in `weight_function`, so that code that casts the weight itself sees the
    # patch. If there are branches, they stand for that entry, and `forward` runs them instead.
    branches: tuple[Any, ...] = ()

    @staticmethod
    def layer_dtype(dtype: torch.dtype | None) -> torch.dtype:
        """ComfyUI's FP8 options name a storage type. Storage is the file's here, and nothing computes in FP8."""
        return torch.float32 if dtype is None or dtype.itemsize == 1 else dtype

    @property
    def is_stored(self) -> bool:
        return isinstance(self._parameters["weight"], QuantizedTensor)

    @property
    def home(self) -> Any:
        """The weight as it lies in its file, even while a copy is in use; the weight itself if there is no file."""
        return getattr(self.weight, "home", self.weight)

    # ---- Loading

    def register_parameter(self, name: str, param: Any) -> None:
        if isinstance(param, QuantizedTensor):
            sealing.seal(param)
        super().register_parameter(name, param)

    def keeps(self, weight: Any) -> bool:
        return ggml.is_ggml(arranged.source(weight)) or (weight.dtype in weights.TYPE_OF and weight.numel() >= SMALL)

    def hold(self, weight: Any) -> None:
        """Take any tensor of the layer's shape as the weight."""
        dtype = self.weight.dtype
        if isinstance(weight, QuantizedTensor) and not ggml.is_ggml(arranged.source(weight)):
            weight = weights.decoded(weight, dtype)  # its marker is not here
        if not self.keeps(weight):
            weight = weights.decoded(weight, dtype).clone()
        elif arranged.is_arranged(weight):
            weight = arranged.changed(weight, orig_dtype=dtype)
        elif ggml.is_ggml(weight):
            weight = ggml.from_blocks(ggml.blocks(weight), weight._params.qtype, weight.shape, dtype)
        else:  # ComfyUI's loading code may hand over a float32 tensor that it made from a smaller one
            narrow = weights.file_of(weight) is None and weight.dtype.itemsize > dtype.itemsize
            weight = weights.in_place(weight.to(dtype) if narrow else weight, dtype)
        self.weight, self.scale_names, self.comfy_force_forward = parameter(weight), (), True

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """What `state_dict` lacks stays as it is. A bias that was never loaded becomes zeros."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        if faults := self._faults(state_dict, prefix):
            errors += faults
            return
        loaded = [name for name in ("weight", "bias") if (own := getattr(self, name)) is not None and not own.is_meta]
        missing += [prefix + name for name in loaded if prefix + name not in state_dict]
        self._load_bias(state_dict.get(prefix + "bias"))
        weight = state_dict.get(prefix + "weight", self.weight)
        if weight is self.weight:
            return
        for name in INPUT_SCALES:  # they belong to the old weight
            self._parameters.pop(name, None)
        if self.native and prefix + "comfy_quant" in state_dict:
            self._load_native(state_dict, prefix, metadata, strict, [], unexpected, errors)
        elif (smoothing := state_dict.get(prefix + "pre_quant_scale")) is not None:  # another layer's `state_dict()`
            self.hold(weights.decoded(weight, torch.float32) * smoothing.to(weight.device))
        else:
            self.hold(weight)

    def _faults(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        """Why the layer cannot take these tensors."""
        is_native = prefix + "comfy_quant" in state_dict  # then the codes have a shape of their own
        faults = []
        if _has_paged_copy(self) and any(state_dict.get(prefix + k, v) is not v for k, v in self._parameters.items()):
            faults.append(f"DynamicVRAM would go on using the old {prefix}weight. Use clone(disable_dynamic=True).")
        for name in ("bias",) if is_native else ("weight", "bias"):
            own, given = getattr(self, name), state_dict.get(prefix + name)
            if own is not None and given is not None and given.shape != own.shape:
                faults.append(f"size mismatch for {prefix}{name}: {tuple(given.shape)} is not {tuple(own.shape)}.")
        if state_dict.get(prefix + "weight", self.weight) is self.weight:
            for name in (*self.scale_names, *INPUT_SCALES):
                if prefix + name in state_dict and state_dict[prefix + name] is not getattr(self, name, None):
                    faults.append(f"{prefix}{name} can be loaded only together with a new weight and its comfy_quant.")
        return faults

    def _load_bias(self, given: Tensor | None) -> None:
        if self.bias is None or (given is None and not self.bias.is_meta):
            return
        bias = torch.zeros_like(self.bias, device="cpu" if self.bias.is_meta else None)
        self.bias = parameter(bias if given is None else bias.copy_(weights.decoded(given, bias.dtype)))

    def _load_native(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        dtype = self.weight.dtype
        self.native._load_from_state_dict(self, state_dict, prefix, *rest)
        if self.weight.dtype != dtype:
            self.weight = parameter(self.weight.to(dtype))
        scales = {name: scale for name, scale in self.weight.state_dict("weight").items() if name != "weight"}
        self.scale_names, self.comfy_force_forward = tuple(scales), False
        vars(self).update(scales)

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        """Logical shapes and true sizes. Each key is an attribute, as `get_key_patches` needs."""
        out = {} if destination is None else destination
        for name in (*self._parameters, *self.scale_names):
            if (value := getattr(self, name)) is not None:
                out[prefix + name] = value
        return out

    # ---- ComfyUI's own patching, which reaches plain weights and layers that a patch resizes

    def convert_weight(self, weight: Any, **kwargs: Any) -> Tensor:
        return weights.decoded(weight, weight.dtype)

    def set_weight(self, weight: Tensor, inplace_update: bool = False, return_weight: bool = False, **_: Any) -> Any:
        weight = weight.to(self.weight.dtype)
        if return_weight:
            return weight
        if inplace_update and not self.is_stored:
            self.weight.data.copy_(weight)
        else:
            self.weight = parameter(weight)
        return None

    # ---- Moving

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        home, held = self.home, self.held and self.is_stored
        staying = {
            name: value
            for name, value in self._parameters.items()
            if value is not None and (value.is_meta or (held and name in ("weight", "bias")))
        }
        self._parameters.update(dict.fromkeys(staying))
        try:
            comfy.ops._quantized_apply(self, fn, recurse)
        finally:
            self._parameters.update(staying)
        if self.is_stored and self.weight.dtype == home.dtype:
            self._remember(home)
        return self

    def _returns_to(self, home: Any) -> bool:
        return bool(home.is_cpu) and (self.shares_weight or weights.file_of(home) is not None)

    def _remember(self, home: Any) -> None:
        if self.weight is not home and self._returns_to(home):
            self.weight.home = home

    def place(self, device: torch.device, pinnable: bool = False) -> None:
        """Going back to the CPU copies nothing, unless the weight must be pinnable, which a mapping is not."""
        weight, home = self.weight, self.home
        if getattr(weight, "placed", None) == (device, pinnable):
            return
        if comfy.model_management.is_device_cpu(device) and self._returns_to(home):
            must_copy = pinnable and weights.file_of(home) is not None
            self.weight = parameter(weights.moved(home, device, copy=True)) if must_copy else home
        elif weight.device != device and not self.sharded:
            weights.keep([weight])
            self.weight = parameter(weights.moved(weight, device))
        self._remember(home)
        self.weight.placed = device, pinnable
        if self.bias is not None and (bias := self.bias.to(device)) is not self.bias:
            self.bias = parameter(bias)

    # ---- Running

    @contextlib.contextmanager
    def fetched(self, x: Tensor) -> Iterator[tuple[Any, Tensor | None]]:
        """The weight, still packed, and the bias on x's device. The weight's memory is reused afterwards."""
        with functions(self, (), self.bias_function):
            weight, bias, token = comfy.ops.cast_bias_weight(
                self, dtype=self.weight.dtype, device=x.device, bias_dtype=x.dtype, offloadable=True
            )
        try:
            if not x.requires_grad:
                yield weight, bias
            else:  # the backward pass reads the weight again
                yield weights.moved(weight, x.device, copy=True) if self.is_stored else weight.clone(), bias
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, token)

    def patched_bias(self, x: Tensor) -> Tensor | None:
        bias: Tensor | None = self._parameters["bias"]
        if bias is not None:
            bias = bias.to(x, copy=len(self.bias_function) > 0)
            for function in self.bias_function:
                bias = function(bias)
        return bias

    def must_merge(self) -> bool:
        return len(self.weight_function) > min(len(self.branches), 1)


def stored_layers(model: torch.nn.Module) -> dict[str, Stored]:
    """By name, the layers whose weights keep their stored bytes."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Stored) and layer.is_stored}
