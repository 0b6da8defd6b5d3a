"""Nests of tensors and plain values, sent between ranks as a JSON header and raw bytes. Nothing is pickled."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops import sealing
from comfy_nibble.parallel import group

# Left out: the placeholders int1 to uint7, which torch cannot copy, and the qint types, whose scales lie elsewhere.
DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not re.fullmatch(r"torch\.(u?int[1-7]|q.*)", str(dtype))
}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
# By name, the functions that may travel, and the classes whose instances travel as their attributes.
Known = Mapping[str, Any]


class Unsendable(NibbleError):
    """Something that exists in this process only."""


class Parcel(NamedTuple):
    header: bytes
    tensors: list[Tensor]


def described(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def pack(value: Any, name: str = "the value", known: Known | None = None) -> Parcel:
    """Raises, naming the place in `value`, if a part of it cannot travel. Copies no tensor."""
    tensors: list[Tensor] = []
    names = {id(item): key for key, item in (known or {}).items()}

    def encode(item: Any, place: str) -> Any:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, kitchen.QuantizedTensor):
            fields = {field.name: getattr(item._params, field.name) for field in dataclasses.fields(item._params)}
            fields.pop("sealed", None)
            return ["quantized", item._layout_cls, encode(item._qdata, place), encode(fields, place)]
        if type(item) in (Tensor, torch.nn.Parameter):
            if str(item.dtype) not in DTYPES or item.layout != torch.strided or item.is_meta:
                raise Unsendable(f"{place} is a {item.dtype} {item.layout} tensor on {item.device}")
            tensors.append(item)
            return ["tensor", len(tensors) - 1]
        if isinstance(item, torch.dtype) and str(item) in DTYPES:
            return ["dtype", str(item)]
        if type(item) in _SEQUENCES.values():
            return [type(item).__name__, *(encode(part, f"{place}[{i}]") for i, part in enumerate(item))]
        if type(item) is dict:
            return ["dict", *([encode(key, place), encode(part, f"{place}[{key!r}]")] for key, part in item.items())]
        if id(item) in names:
            return ["known", names[id(item)]]
        if id(type(item)) in names:
            return ["instance", names[id(type(item))], encode(vars(item), place)]
        raise Unsendable(f"{place} is {described(item)}")

    tree = encode(value, name)
    specs = [[str(tensor.dtype), list(tensor.shape), tensor.is_cpu] for tensor in tensors]
    return Parcel(json.dumps([tree, specs]).encode(), tensors)


def _decode(tree: Any, tensors: list[Tensor], known: Known) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, *rest = tree
    if kind == "dict":
        return {_decode(key, tensors, known): _decode(part, tensors, known) for key, part in rest}
    parts = [_decode(part, tensors, known) for part in rest]
    if kind == "quantized":
        layout, qdata, fields = parts
        params = kitchen.get_layout_class(layout).Params(**fields)
        return sealing.guarded(kitchen.QuantizedTensor(qdata, layout, params))
    if kind == "instance":
        instance = object.__new__(known[parts[0]])
        vars(instance).update(parts[1])
        return instance
    tables: dict[str, Any] = {"tensor": tensors, "dtype": DTYPES, "known": known}
    return tables[kind][parts[0]] if kind in tables else _SEQUENCES[kind](parts)


def _header(header: bytes, source: int) -> bytearray:
    length = torch.tensor([len(header)])
    group.vote()
    group.broadcast(length, source)
    text = bytearray(header.ljust(int(length)))
    group.broadcast(torch.frombuffer(text, dtype=torch.uint8), source)
    return text


def send(parcel: Parcel) -> None:
    """To every other rank, each of which calls `receive`."""
    _header(parcel.header, dist.get_rank())
    payloads = [group.as_bytes(t).to(group.medium(t.device if t.is_cpu else group.device)) for t in parcel.tensors]
    group.vote()
    for payload in filter(len, payloads):
        group.broadcast(payload, dist.get_rank())


def receive(source: int, known: Known | None = None) -> Any:
    """What was on the source's GPU arrives on this rank's."""
    tree, specs = json.loads(_header(b"", source))
    homes = [torch.device("cpu") if on_cpu else group.device for *_, on_cpu in specs]
    payloads = [
        torch.empty(math.prod(shape) * DTYPES[dtype].itemsize, dtype=torch.uint8, device=group.medium(home))
        for (dtype, shape, _), home in zip(specs, homes, strict=True)
    ]
    group.vote()  # after allocating, so that running out of memory is voted on too
    for payload in filter(len, payloads):
        group.broadcast(payload, source)
    tensors = [
        payload.to(home).view(DTYPES[dtype]).view(shape)
        for payload, (dtype, shape, _), home in zip(payloads, specs, homes, strict=True)
    ]
    return _decode(tree, tensors, known or {})


def broadcast(value: Any, source: int) -> Any:
    """Gives every rank the source's value. The others' is ignored."""
    if dist.get_rank() != source:
        return receive(source)
    send(pack(value))
    return value
