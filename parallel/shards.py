"""Weights sharded with FSDP2, as the bytes that the file holds.

FSDP2 would decode a quantized tensor, so it gets plain uint8 parameters on modules of their own. The model's layers
keep their mapped weights, which nothing reads, and borrow the gathered bytes while they run.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from comfy_nibble.ops import parts
from comfy_nibble.ops.modules import layers, model_state
from comfy_nibble.ops.modules.packed_layer import PackedLayer, packed_layers
from comfy_nibble.parallel import group

if TYPE_CHECKING:  # slow to import, and only sharded models need them
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, UnshardHandle
    from torch.distributed.tensor import DTensor


class Member(NamedTuple):
    """A sharded layer."""

    name: str
    layer: PackedLayer
    weight: Tensor  # as it was loaded; a patch may give the layer another


Unit = list[Member]  # the layers that are gathered together: a block's, or one that is in no block

_units_of_marked: weakref.WeakKeyDictionary[Module, list[Unit]] = weakref.WeakKeyDictionary()


def _units(model: Module) -> list[Unit]:
    units: dict[str, Unit] = {}
    for name, layer in packed_layers(model).items():
        if name.startswith("diffusion_model.") and not isinstance(layer, layers.MoEExperts):  # those have no forward
            block = re.match(r".*?\.\d+(?=\.)", name)  # up to the first number
            units.setdefault(block[0] if block else name, []).append(Member(name, layer, layer.weight))
    return list(units.values())


def bytes_elsewhere(model: Module, ranks: int) -> int:
    """How much less a rank holds with sharded weights."""
    sizes = [sum(member.weight.nbytes for member in unit) for unit in _units(model)]
    in_flight = 4 * max(sizes, default=0)  # two blocks, each of which FSDP2 copies out of its gather buffer
    return max(sum(sizes) - sum(sizes) // ranks - in_flight, 0)


def mark(model: Module, ranks: int) -> None:
    """Keeps ComfyUI from loading the layers of a fresh model that will be sharded."""
    model_state.of(model).bytes_elsewhere = bytes_elsewhere(model, ranks)
    _units_of_marked[model] = _units(model)
    for unit in _units_of_marked[model]:
        for member in unit:
            member.layer.shard()


def is_sharded(model: Module) -> bool:
    return model in _units_of_marked


def checkpoint_key(member: Member, plane: str) -> str:
    """It includes the format of the bytes, so that no other quantization can load them. Saved checkpoints hold it."""
    return f"{member.name}.weight.{plane} {parts.format_of(member.weight)}"


@contextlib.contextmanager
def _for_fsdp() -> Iterator[None]:
    """Its buffers last from one prompt to the next, and it writes to them, which an inference tensor may not allow."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class _Holder(Module):
    """A unit for FSDP2: one parameter for each plane of each weight. They are flat, so that the shares are even."""

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.unit = unit
        for slot, _, _, data in self._slots():
            empty = torch.empty(data.nbytes, dtype=torch.uint8, device="meta")
            self.register_parameter(slot, torch.nn.Parameter(empty, requires_grad=False))

    def _slots(self) -> Iterator[tuple[str, Member, str, Tensor]]:
        """Each parameter's name, and the layer, the plane's name and the plane that it stands for."""
        for index, member in enumerate(self.unit):
            for plane, data in parts.planes(member.weight).items():
                yield f"{plane}{index}", member, plane, data

    def fill(self) -> None:
        """Copies this rank's share, which is the only part of the file that is read."""
        for slot, _, _, data in self._slots():
            if data.is_meta:  # a checkpoint fills it
                continue
            own = getattr(self, slot).to_local()
            share = -(-data.nbytes // dist.get_world_size())  # rounded up, as FSDP2 splits
            start = dist.get_rank() * share
            own.copy_(group.as_bytes(data)[start : start + len(own)])

    def shards(self) -> dict[str, "DTensor"]:
        return {checkpoint_key(member, plane): getattr(self, slot) for slot, member, plane, _ in self._slots()}

    def whole_weights(self) -> Iterator[tuple[PackedLayer, Tensor]]:
        """While the unit is gathered."""
        planes: dict[str, dict[str, Tensor]] = {member.name: {} for member in self.unit}
        for slot, member, plane, like in self._slots():
            planes[member.name][plane] = getattr(self, slot).view(like.dtype).view(like.shape)
        for member in self.unit:
            yield member.layer, parts.assembled(member.weight, planes[member.name])


def _sharded_holder(unit: Unit, mesh: "DeviceMesh") -> _Holder:
    from torch.distributed.fsdp import fully_shard

    holder = _Holder(unit)
    fully_shard(holder, mesh=mesh)
    holder.to_empty(device=group.device)
    holder.fill()
    return holder


def _free(holders: Sequence[_Holder]) -> None:
    """FSDP2's modules are in reference cycles, and the next model needs the room before the collector runs."""
    for holder in holders:
        holder.unit = []
        for shard in holder.parameters():
            getattr(shard, "_local_tensor", shard).untyped_storage().resize_(0)


class Shards:
    """This rank's part of a marked model. Its units go by number, and a vote for number + 1 starts a gather."""

    def __init__(self, model: Module) -> None:
        mesh = group.mesh(group.device.type)
        with _for_fsdp():
            self._holders = [_sharded_holder(unit, mesh) for unit in _units_of_marked[model]]
        weakref.finalize(self, _free, self._holders).atexit = False
        self.order: list[int] = []  # in which the last step used the units
        self._gathering: dict[int, UnshardHandle] = {}
        self._loans = contextlib.ExitStack()

    def state(self) -> dict[str, "DTensor"]:
        """Every shard, by `checkpoint_key`. Valid while `self` lives."""
        return {key: shard for holder in self._holders for key, shard in holder.shards().items()}

    @contextlib.contextmanager
    def gathered(self, expected: Sequence[int]) -> Iterator[None]:
        """Inside, a layer's unit is gathered when the layer is called, and the next `expected` one sets off."""
        used: list[int] = []

        def use(unit: int, *_: object) -> None:
            if used and used[-1] == unit:
                return
            used.append(unit)
            self._release(but=unit)
            self._ask_for(unit)
            self._lend(unit)
            is_as_expected = used == expected[: len(used)]
            if is_as_expected and len(used) < len(expected):
                self._ask_for(expected[len(used)])

        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            for unit, holder in enumerate(self._holders):
                for member in holder.unit:
                    stack.push(member.layer.register_forward_pre_hook(functools.partial(use, unit)))
            yield
        self.order = used

    def serve(self) -> None:
        """Joins each gather of a rank that runs the model alone, until it votes 0."""
        while number := group.vote():
            self._begin(number - 1)
            self._release()

    def _fsdp(self, unit: int) -> "FSDPModule":
        return cast("FSDPModule", self._holders[unit])  # `fully_shard` has changed its class

    def _ask_for(self, unit: int) -> None:
        if unit not in self._gathering:
            group.vote(unit + 1)
            self._begin(unit)

    def _begin(self, unit: int) -> None:
        with group.committed(), _for_fsdp():
            handle = self._fsdp(unit).unshard(async_op=True)
            assert handle
            self._gathering[unit] = handle

    def _lend(self, unit: int) -> None:
        with group.committed(), _for_fsdp():  # after a failed wait, FSDP2 would stay out of the unit's next gather
            group.run(self._gathering[unit].wait, group.device)
        for layer, weight in self._holders[unit].whole_weights():
            self._loans.enter_context(layer.gathered(weight))

    def _release(self, but: int | None = None) -> None:
        self._loans.close()
        for unit in [unit for unit in self._gathering if unit != but]:
            with group.committed(), _for_fsdp():
                group.run(self._gathering.pop(unit).wait, group.device)
                self._fsdp(unit).reshard()
