"""A model's stored weights refuse every write: it would round a patch away, or hit the read-only mapping."""

import dataclasses
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor
from torch._ops import OpOverload

from comfy_nibble.ops import collectives, copying, parts
from comfy_nibble.ops.tensor import GGMLTensor, decoded_view, refuse_writes

aten = torch.ops.aten
_WHOLE_VIEWS = (aten.detach.default, aten.to.dtype, aten.to.dtype_layout)  # views that are the tensor itself


def guarded(tensor: Tensor) -> Tensor:
    """The same tensor object, which from now on copies, and refuses to be written to, as a GGML tensor does."""
    if type(tensor) is kitchen.QuantizedTensor:
        tensor.__class__ = GGMLTensor if parts.is_ggml(tensor) else GuardedTensor
    return tensor


def seal(weight: kitchen.QuantizedTensor) -> None:
    """Holds for the weight's views too, but not for its copies."""
    guarded(weight)
    if parts.is_ggml(weight):
        parts.set_params(weight, dataclasses.replace(weight.params, sealed=True))
    else:
        weight.sealed = True


class GuardedTensor(kitchen.QuantizedTensor):
    """What `guarded` makes of a tensor of another layout (FP8, say). Kitchen still does its arithmetic."""

    sealed = False
    detached_view = False
    data = copying.data

    def _copy_with(
        self, qdata: Tensor | None = None, params: kitchen.BaseLayoutParams | None = None, clone_params: bool = True
    ) -> Tensor:
        return guarded(super()._copy_with(qdata, params, clone_params))

    def requantize_from_float(self, tensor: Tensor, **kwargs: object) -> kitchen.QuantizedTensor:
        if self.sealed:
            raise RuntimeError(f"This tensor {parts.SEALED}, so it cannot be quantized again.")
        return super().requantize_from_float(tensor, **kwargs)

    @staticmethod
    def __tensor_unflatten__(*args: object) -> Tensor:
        return guarded(kitchen.QuantizedTensor.__tensor_unflatten__(*args))

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func is aten.copy_.default:
            return copying.copy_(*args, **kwargs)
        if func.namespace == "c10d":
            return collectives.run(func, args, kwargs)
        if func._schema.is_mutable:
            refuse_writes(func, args, kwargs)
        if not func.is_view:
            return super().__torch_dispatch__(func, types, args, kwargs)
        base = args[0]
        with torch.inference_mode(base.is_inference()):  # torch wants a view to be of its base's kind
            view = super().__torch_dispatch__(func, types, args, kwargs)
            if not isinstance(view, kitchen.QuantizedTensor):
                return decoded_view(func, args, kwargs)
        _mark_as_view(guarded(view), base, is_whole=func in _WHOLE_VIEWS)
        return view


GuardedTensor.__name__ = parts.PINNABLE_NAME
QuantizedTensor = GuardedTensor  # pickles from the first release name the class so


def _mark_as_view(view: kitchen.QuantizedTensor, base: GuardedTensor, is_whole: bool) -> None:
    """Kitchen gives a view the same codes but a copy of the scales, so a write would pair new codes with old scales."""
    if view is base or parts.codes(view).untyped_storage() is not parts.codes(base).untyped_storage():
        return
    view.sealed = base.sealed
    view.detached_view = base.detached_view or not is_whole
    if is_whole:
        parts.set_params(view, dataclasses.replace(base.params, orig_dtype=view.dtype))
