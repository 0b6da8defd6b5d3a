"""A model's stored weights refuse every write: it would round a patch away, or hit the read-only mapping."""

import dataclasses
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.ops import collectives, copying
from comfy_nibble.ops import tensor as blocks
from comfy_nibble.ops.layout import SEALED, is_ggml

aten = torch.ops.aten
_WHOLE = (aten.detach.default, aten.to.dtype, aten.to.dtype_layout)  # views that are the tensor itself


class QuantizedTensor(kitchen.QuantizedTensor):
    """A tensor of another layout (FP8, say) under the rules of ops/tensor.py. Kitchen still does its arithmetic."""

    sealed = False
    detached_view = False
    data = copying.data

    def _copy_with(self, qdata: Tensor | None = None, params: Any = None, clone_params: bool = True) -> Any:
        return guarded(super()._copy_with(qdata, params, clone_params))

    def requantize_from_float(self, tensor: Tensor, **kwargs: Any) -> Any:
        if self.sealed:
            raise RuntimeError(f"This tensor {SEALED}, so it cannot be quantized again.")
        return super().requantize_from_float(tensor, **kwargs)

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        return guarded(kitchen.QuantizedTensor.__tensor_unflatten__(*args))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.copy_.default:
            return copying.copy_(*args, **kwargs)
        if func.namespace == "c10d":
            return collectives.run(func, args, kwargs)
        if func._schema.is_mutable:
            blocks.refuse_writes(func, args, kwargs)
        if not func.is_view:
            return super().__torch_dispatch__(func, types, args, kwargs)
        with torch.inference_mode(args[0].is_inference()):  # torch wants a view to be of its base's kind
            view = super().__torch_dispatch__(func, types, args, kwargs)
            if not isinstance(view, kitchen.QuantizedTensor):
                return blocks.decoded_view(func, args, kwargs)
        return _as_view(guarded(view), args[0], func in _WHOLE)


def _as_view(view: Any, base: Any, is_whole: bool) -> Any:
    """Kitchen gives a view the same codes but a copy of the scales, so a write would pair new codes with old scales."""
    if view is not base and view._qdata.untyped_storage() is base._qdata.untyped_storage():
        view.sealed, view.detached_view = base.sealed, base.detached_view or not is_whole
        if is_whole:
            view._params = dataclasses.replace(base._params, orig_dtype=view.dtype)
    return view


def guarded(tensor: Any) -> Any:
    """The same tensor object, which from now on copies, and refuses to be written to, as a GGML tensor does."""
    if type(tensor) is kitchen.QuantizedTensor:
        tensor.__class__ = blocks.QuantizedTensor if is_ggml(tensor) else QuantizedTensor
    return tensor


def seal(weight: Any) -> None:
    """Holds for the weight's views too, but not for its copies."""
    if is_ggml(guarded(weight)):
        weight._params = dataclasses.replace(weight._params, sealed=True)
    else:
        weight.sealed = True
