"""Weights sharded with FSDP2, as the bytes that the file holds.

FSDP2 would decode a quantized tensor, so it gets plain uint8 parameters on modules of their own. The model's layers
keep their mapped weights, which nothing reads, and borrow the gathered bytes while they run.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from comfy_nibble.ops import copying
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.modules.packed_layer import stored_layers
from comfy_nibble.parallel import group

Members = dict[str, tuple[Any, Any]]  # by name, a layer and its weight as it was loaded


def _units(model: Any) -> list[Members]:
    """The layers that can be sharded, by block."""
    units: dict[str, Members] = {}
    for name, layer in stored_layers(model).items():
        if name.startswith("diffusion_model.") and not isinstance(layer, layers.MoEExperts):  # those have no forward
            block = re.match(r".*?\.\d+(?=\.)", name)
            units.setdefault(block[0] if block else name, {})[name] = layer, layer.weight
    return list(units.values())


def bytes_elsewhere(model: Any, ranks: int) -> int:
    """How much less a rank holds with sharded weights."""
    sizes = [sum(weight.nbytes for _, weight in members.values()) for members in _units(model)]
    in_flight = 4 * max(sizes, default=0)  # two blocks, each of which FSDP2 copies out of its gather buffer
    return int(max(sum(sizes) - sum(sizes) // ranks - in_flight, 0))


def mark(model: Any, ranks: int) -> None:
    """Keeps ComfyUI from loading the layers of a fresh model that will be sharded."""
    model.nibble_units, model.nibble_elsewhere = _units(model), bytes_elsewhere(model, ranks)
    for members in model.nibble_units:
        for layer, _ in members.values():
            layer.sharded = layer.streamed = True


def is_sharded(model: Module) -> bool:
    return hasattr(model, "nibble_units")


@contextlib.contextmanager
def _for_fsdp() -> Iterator[None]:
    """Its buffers last from one prompt to the next, and it writes to them, which an inference tensor may not allow."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _slots(members: Members) -> Iterator[tuple[str, str, str, Tensor]]:
    for i, (name, (_, weight)) in enumerate(members.items()):
        for plane, data in copying.planes(weight).items():
            yield f"{plane}{i}", name, plane, data


def _holder(members: Members, mesh: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    holder = Module()
    for slot, _, _, data in _slots(members):  # flat, so the shares are even whatever the number of rows
        setattr(holder, slot, torch.nn.Parameter(torch.empty(data.nbytes, dtype=torch.uint8, device="meta"), False))
    fully_shard(holder, mesh=mesh)
    holder.to_empty(device=group.device)
    for slot, _, _, data in _slots(members):
        if not data.is_meta:  # else a checkpoint fills it
            own, start = getattr(holder, slot).to_local(), dist.get_rank() * -(-data.nbytes // mesh.size())
            own.copy_(group.as_bytes(data)[start : start + len(own)])  # the only part of the file that is read
    return holder


def _free(holders: Sequence[Module]) -> None:
    """FSDP2's modules are in reference cycles, and the next model needs the room before the collector runs."""
    for holder in holders:
        for shard in holder.parameters():
            getattr(shard, "_local_tensor", shard).untyped_storage().resize_(0)


class Shards:
    """This rank's part of a marked model."""

    def __init__(self, model: Any) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        self.units: list[Members] = model.nibble_units
        mesh = DeviceMesh.from_group(dist.group.WORLD, group.device.type)  # type: ignore[arg-type]
        with _for_fsdp():
            self.holders = [_holder(members, mesh) for members in self.units]
        weakref.finalize(self, _free, self.holders).atexit = False
        self.order: list[int] = []  # in which the last step used the units
        self._gathering: dict[int, Any] = {}
        self._lent: list[tuple[Any, Any]] = []

    def state(self) -> dict[str, Any]:
        """Every shard, as a DTensor, under a name that includes the format of its bytes. Valid while `self` lives."""
        return {
            f"{name}.weight.{plane} {copying.format_of(members[name][1])}": getattr(holder, slot)
            for members, holder in zip(self.units, self.holders, strict=True)
            for slot, name, plane, _ in _slots(members)
        }

    def _begin(self, unit: int) -> None:
        with group.committed(), _for_fsdp():
            self._gathering[unit] = self.holders[unit].unshard(async_op=True)

    def _ask_for(self, unit: int) -> None:
        if unit not in self._gathering:
            group.vote(unit + 1)
            self._begin(unit)

    def _release(self, but: int | None = None) -> None:
        while self._lent:
            layer, weight = self._lent.pop()
            layer._parameters["weight"], layer.streamed = weight, True
        for unit in [unit for unit in self._gathering if unit != but]:
            with group.committed(), _for_fsdp():
                group.run(self._gathering.pop(unit).wait, group.device)
                self.holders[unit].reshard()

    def _lend(self, unit: int) -> None:
        with group.committed(), _for_fsdp():  # after a failed wait, FSDP2 would stay out of the unit's next gather
            group.run(self._gathering[unit].wait, group.device)
        parts: dict[str, dict[str, Tensor]] = {}
        for slot, name, plane, like in _slots(self.units[unit]):
            parts.setdefault(name, {})[plane] = getattr(self.holders[unit], slot).view(like.dtype).view(like.shape)
        for name, (layer, weight) in self.units[unit].items():
            if layer.is_stored:  # else a patch has resized it, and ComfyUI holds it
                self._lent.append((layer, layer._parameters["weight"]))
                layer._parameters["weight"], layer.streamed = copying.assembled(weight, parts[name]), False

    @contextlib.contextmanager
    def gathered(self, expected: Sequence[int]) -> Iterator[None]:
        """Inside, a layer's block is gathered when the layer is called, and the next `expected` one sets off."""
        used: list[int] = []

        def use(unit: int, *_: Any) -> None:
            if used[-1:] != [unit]:
                used.append(unit)
                self._release(but=unit)
                self._ask_for(unit)
                self._lend(unit)
                if len(used) < len(expected) and used == expected[: len(used)]:
                    self._ask_for(expected[len(used)])

        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            for unit, members in enumerate(self.units):
                for layer, _ in members.values():
                    stack.push(layer.register_forward_pre_hook(functools.partial(use, unit)))
            yield
        self.order = used

    def serve(self) -> None:
        """Joins each gather of a rank that runs the model alone, until it votes 0."""
        while number := group.vote():
            self._begin(number - 1)
            self._release()
