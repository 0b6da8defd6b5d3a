"""Nests of tensors and plain values, sent between ranks as a JSON header and raw bytes. Nothing is pickled."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops import parts, sealing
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
Tree = Any  # a value as JSON: a plain one as it is, and any other as a list that starts with its kind


class Unsendable(NibbleError):
    """Something that exists in this process only."""


class Parcel(NamedTuple):
    header: bytes
    tensors: list[Tensor]


class _Spec(NamedTuple):
    """What a receiver must know to make room for a tensor."""

    dtype: str
    shape: list[int]
    is_cpu: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def described(value: object) -> str:
    """The full name of a function or a class, or else of the value's class."""
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def pack(value: object, name: str = "the value", known: Known | None = None) -> Parcel:
    """Raises, naming the place in `value`, if a part of it cannot travel. Copies no tensor."""
    tensors: list[Tensor] = []
    known_names = {id(item): key for key, item in (known or {}).items()}

    def encode(item: Any, place: str) -> Tree:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, QuantizedTensor):
            layout, codes, fields = parts.taken_apart(item)
            fields.pop("sealed", None)  # the receiver's copy is no model's weight yet
            return ["quantized", layout, encode(codes, place), encode(fields, place)]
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
        if id(item) in known_names:
            return ["known", known_names[id(item)]]
        if id(type(item)) in known_names:
            return ["instance", known_names[id(type(item))], encode(vars(item), place)]
        raise Unsendable(f"{place} is {described(item)}")

    tree = encode(value, name)
    specs = [_Spec(str(tensor.dtype), list(tensor.shape), tensor.is_cpu) for tensor in tensors]
    return Parcel(json.dumps([tree, specs]).encode(), tensors)


def _decode(tree: Tree, tensors: list[Tensor], known: Known) -> Any:
    decode = functools.partial(_decode, tensors=tensors, known=known)
    match tree:
        case ["quantized", layout, codes, fields]:
            return sealing.guarded(parts.put_together(layout, decode(codes), decode(fields)))
        case ["tensor", index]:
            return tensors[index]
        case ["dtype", name]:
            return DTYPES[name]
        case ["dict", *items]:
            return {decode(key): decode(part) for key, part in items}
        case ["known", name]:
            return known[name]
        case ["instance", name, attributes]:
            instance = object.__new__(known[name])
            vars(instance).update(decode(attributes))
            return instance
        case [kind, *items]:
            return _SEQUENCES[kind](map(decode, items))
    return tree


def _header(header: bytes, source: int) -> bytearray:
    """The source's, on every rank."""
    length = torch.tensor([len(header)])
    group.vote()
    group.broadcast(length, source)
    text = bytearray(header.ljust(int(length)))
    group.broadcast(torch.frombuffer(text, dtype=torch.uint8), source)
    return text


def _place(is_cpu: bool) -> torch.device:
    return torch.device("cpu") if is_cpu else group.device


def _transfer(payloads: list[Tensor], source: int) -> None:
    group.vote()  # after allocating, so that running out of memory is voted on too
    for payload in payloads:
        if payload.numel():
            group.broadcast(payload, source)


def send(parcel: Parcel) -> None:
    """To every other rank, each of which calls `receive`."""
    _header(parcel.header, dist.get_rank())
    payloads = [group.as_bytes(tensor).to(group.medium(_place(tensor.is_cpu))) for tensor in parcel.tensors]
    _transfer(payloads, dist.get_rank())


def receive(source: int, known: Known | None = None) -> Any:
    """What was on the source's GPU arrives on this rank's."""
    tree, listed = json.loads(_header(b"", source))
    specs = [_Spec(*fields) for fields in listed]
    payloads = [torch.empty(spec.nbytes, dtype=torch.uint8, device=group.medium(_place(spec.is_cpu))) for spec in specs]
    _transfer(payloads, source)
    tensors = [
        payload.to(_place(spec.is_cpu)).view(DTYPES[spec.dtype]).view(spec.shape)
        for payload, spec in zip(payloads, specs, strict=True)
    ]
    return _decode(tree, tensors, known or {})


def broadcast(value: Any, source: int) -> Any:
    """Gives every rank the source's value. The others' is ignored."""
    if dist.get_rank() != source:
        return receive(source)
    send(pack(value))
    return value
