"""What each torch operation does to a GGML tensor: use the blocks, give the decoded tensor's result, or raise."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import PLAIN, Format
from comfy_nibble.ops import collectives, copying
from comfy_nibble.ops.layout import LAYOUT, Layout, has_whole_rows, is_ggml, packed, storage_shape

aten = torch.ops.aten
Handler = Callable[..., Any]  # returns NotImplemented to leave the operation to the decoded tensor
_HANDLERS: dict[Any, Handler] = {}
_FRESH = {"detached_view": False, "sealed": False}  # what new blocks do not inherit


class QuantizedTensor(kitchen.QuantizedTensor):
    """Kitchen's tensor, but it sees every operation first. It keeps kitchen's name because ComfyUI pins by name.

    Kitchen asks only the layout of an operation's first quantized argument, and runs what that does not know on a
    decoded copy, where a write is lost.
    """

    data = copying.data

    def _copy_with(self, qdata: Tensor | None = None, params: Any = None, clone_params: bool = True) -> Any:
        return _changed(self, self._qdata if qdata is None else qdata, params)

    @staticmethod
    def __tensor_unflatten__(inner_tensors: Any, ctx: Any, outer_size: Any, outer_stride: Any) -> Any:
        return QuantizedTensor(inner_tensors["_qdata"], LAYOUT, Layout.Params(**ctx["non_tensor_fields"]))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:  # torch's own would look for a storage behind `data_ptr`
        return _rebuilt, (vars(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _rebuilt(copy.deepcopy(self.__dict__, memo))


def _rebuilt(attributes: dict[str, Any]) -> Any:
    tensor = QuantizedTensor(attributes["_qdata"], LAYOUT, attributes["_params"])
    tensor.__dict__.update(attributes)
    return tensor


class _Repeated(Tensor):
    """A GGML matrix expanded over a batch, which is how torch multiplies a strided input by it."""

    matrix: Any

    @staticmethod
    def __new__(cls, matrix: Any, shape: Sequence[int]) -> "_Repeated":
        strides = (*[0] * (len(shape) - 2), *matrix.stride())
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=matrix.dtype, device=matrix.device)
        self.matrix = matrix
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.view.default and tuple(args[1][-2:]) == args[0].matrix.shape and -1 not in args[1]:
            return cls(args[0].matrix, args[1])
        if func is aten.bmm.default and not isinstance(args[0], cls):
            return _product(args[0], args[1].matrix)
        args, kwargs = tree_map_only(cls, lambda t: _read_only(_dense(t.matrix).expand(t.shape)), (args, kwargs or {}))
        return func(*args, **kwargs)


def wrap(blocks: Tensor, fmt: Format, shape: Sequence[int], dtype: torch.dtype, detached_view: bool = False) -> Any:
    rows, columns = storage_shape(fmt, shape)
    params = Layout.Params(None, dtype, tuple(shape), fmt.name, detached_view=detached_view)
    return QuantizedTensor(blocks.view(rows, fmt.bytes_for(columns)), LAYOUT, params)


def _changed(weight: Any, qdata: Tensor, params: Any = None, **changes: Any) -> Any:
    return QuantizedTensor(qdata, LAYOUT, dataclasses.replace(params or weight._params, **changes))


def _dense(values: Any) -> Any:
    return tree_map_only(kitchen.QuantizedTensor, lambda tensor: tensor.dequantize().contiguous(), values)


def _read_only(view: Tensor) -> Any:
    """A view of a decoded copy, as a GGML tensor of plain numbers, so that a write to it raises."""
    if view.dtype not in PLAIN:
        return view
    numbers = view.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return wrap(numbers, PLAIN[view.dtype], view.shape, view.dtype, detached_view=True)


def refuse_writes(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if any(isinstance(tensor, kitchen.QuantizedTensor) for tensor in tree_leaves(written)):
        raise RuntimeError(f"{func} cannot write to a quantized tensor. Work on its .dequantize() instead.")


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(args[0].is_inference()):  # torch wants a view to be of its base's kind
            return _run(func, args, kwargs)
    if func in _HANDLERS and (result := _HANDLERS[func](*args, **kwargs)) is not NotImplemented:
        return result
    if func.namespace == "c10d":
        return collectives.run(func, args, kwargs)
    refuse_writes(func, args, kwargs)
    return decoded_view(func, args, kwargs) if func.is_view else func(*_dense(args), **_dense(kwargs))


def decoded_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves this to us
        return result
    return tree_map_only(Tensor, _read_only, func(*_dense(args), **_dense(kwargs)))


def _handles(*funcs: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for func in funcs:
            _HANDLERS[func] = handler
            # ComfyUI's streaming buffers hold our layout in kitchen's own class.
            kitchen.register_layout_op(func, Layout)(lambda _, args, kwargs, func=func: _run(func, args, kwargs))
        return handler

    return register


# ---- Operations that keep the blocks


@_handles(aten.detach.default, aten.alias.default)
def _alias(weight: Any) -> Any:
    return _changed(weight, weight._qdata.detach())


@_handles(aten.clone.default)
def _clone(weight: Any, **_: Any) -> Any:
    return _changed(weight, weight._qdata.clone(), **_FRESH)


@_handles(aten._to_copy.default)
def _to(weight: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, **_: Any) -> Any:
    if not (dtype or weight.dtype).is_floating_point:
        return NotImplemented
    qdata = weight._qdata.to(device, non_blocking=non_blocking, copy=True)
    return _changed(weight, qdata, orig_dtype=dtype or weight.dtype, **_FRESH)


@_handles(aten.to.dtype)
def _to_dtype(
    weight: Any, dtype: torch.dtype, non_blocking: bool = False, copy: bool = False, *_: Any, **__: Any
) -> Any:
    if copy or dtype == weight.dtype or not dtype.is_floating_point:
        return NotImplemented
    return _changed(weight, weight._qdata, orig_dtype=dtype)  # a cast needs no new blocks


@_handles(aten.empty_like.default)
def _empty_like(weight: Any, dtype: Any = None, **options: Any) -> Any:
    if not (dtype or weight.dtype).is_floating_point:
        return NotImplemented
    qdata = torch.empty_like(weight._qdata, **options)
    return _changed(weight, qdata, orig_dtype=dtype or weight.dtype, **_FRESH)


@_handles(aten._pin_memory.default)
def _pin(weight: Any, *_: Any) -> Any:
    return _changed(weight, weight._qdata.pin_memory(), **_FRESH)


@_handles(aten.is_pinned.default)
def _is_pinned(weight: Any, *_: Any) -> Any:
    return weight._qdata.is_pinned()


_handles(aten.copy_.default)(copying.copy_)


@_handles(aten.t.default)
def _t(weight: Any) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    return _changed(
        weight, weight._qdata, orig_shape=tuple(weight.shape)[::-1], transposed=not weight._params.transposed
    )


@_handles(aten.transpose.int)
def _transpose(weight: Any, first: int, second: int) -> Any:
    return _t(weight) if (first - second) % 2 else NotImplemented


@_handles(aten.permute.default)
def _permute(weight: Any, order: Sequence[int]) -> Any:
    return _t(weight) if order and order[0] % 2 else NotImplemented


@_handles(aten.view.default, aten._unsafe_view.default)
def _view(weight: Any, shape: Sequence[int]) -> Any:
    if weight._params.transposed:
        return NotImplemented
    shape = torch.empty(weight.shape, device="meta").view(shape).shape
    view = wrap(weight._qdata, packed(weight).format, shape, weight.dtype)
    return _changed(weight, view._qdata, orig_shape=tuple(shape))


@_handles(aten.expand.default)
def _expand(weight: Any, shape: Sequence[int], **_: Any) -> Any:
    return _Repeated(weight, shape) if _is_matrix(weight) and tuple(shape[-2:]) == weight.shape else NotImplemented


@_handles(aten.slice.Tensor)
def _slice(weight: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    if dim % weight.ndim or step != 1 or not has_whole_rows(weight):
        return NotImplemented
    qdata = weight._qdata[start:end]
    return _changed(weight, qdata, orig_shape=(len(qdata), *weight.shape[1:]))


# ---- Operations that decode as they go


@_handles(aten.embedding.default)
def _embedding(table: Any, ids: Tensor, *_: Any, **__: Any) -> Any:
    if not (is_ggml(table) and has_whole_rows(table) and table.ndim == 2):
        return NotImplemented
    rows = packed(table)._replace(blocks=table._qdata.index_select(0, ids.flatten()))
    return routes.decode(rows, table.dtype).view(*ids.shape, table.shape[1])


def _is_matrix(weight: Any) -> bool:
    """A 2-D GGML tensor whose stored rows are its rows or, if it is transposed, its columns."""
    return is_ggml(weight) and weight.ndim == 2 and len(weight._qdata) == weight.shape[int(weight._params.transposed)]


@_handles(aten.linear.default)
def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if not _is_matrix(weight) or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    x, bias = _dense((x, bias))
    if not weight._params.transposed:
        return routes.linear(x, packed(weight), bias)
    y = routes.matmul(x, packed(weight))
    return y if bias is None else y.add_(bias)


@_handles(aten.mm.default, aten.matmul.default)
def _product(left: Any, right: Any) -> Any:
    if _is_matrix(right):
        return _linear(left, _t(right))
    if _is_matrix(left) and right.ndim == 2:
        return _linear(_dense(right).T, left).T.contiguous()
    return NotImplemented


@_handles(aten.addmm.default)
def _addmm(addend: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    if _is_matrix(right) and alpha == beta == 1 and addend.shape == right.shape[1:]:
        return _linear(left, _t(right), addend)
    if (y := _product(left, right)) is NotImplemented:
        return y
    return y.mul_(alpha).add_(_dense(addend), alpha=beta) if beta else y.mul_(alpha)  # beta 0 ignores even NaN
