"""Which rank owns which tokens, and Ulysses: tokens are split outside attention, and heads inside it.

Splits are uneven, since padding would change the softmax.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from comfy_nibble.parallel import group


def shares(total: int) -> list[int]:
    """By rank. The first ranks take the remainder."""
    ranks = dist.get_world_size()
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def _exchange(pieces: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """One all-to-all: rank r gets `pieces[r]`, stacked, and sends us a tensor of `shapes[r]`."""
    like = pieces[0][0]
    outgoing = [sum(piece.numel() for piece in stack) for stack in pieces]
    incoming = [math.prod(shape) for shape in shapes]
    sent = like.new_empty(sum(outgoing))
    for slot, stack in zip(sent.split(outgoing), pieces, strict=True):
        torch.stack(list(stack), out=slot.view(len(stack), *stack[0].shape))
    sent = sent.to(group.medium(like.device))
    received = sent.new_empty(sum(incoming))
    group.vote()
    incoming_bytes = [count * like.itemsize for count in incoming]
    outgoing_bytes = [count * like.itemsize for count in outgoing]
    into = received.view(torch.uint8)
    out_of = sent.view(torch.uint8)
    with group.committed():  # NCCL allocates its buffers at the first one
        group.run(lambda: dist.all_to_all_single(into, out_of, incoming_bytes, outgoing_bytes), sent.device)
    parts = received.to(like.device).split(incoming)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass(frozen=True)
class Tokens:
    """A sequence of runs, such as text and then image. `runs[i][r]` is rank r's share of run i."""

    runs: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, length: int) -> "Tokens":
        return cls((tuple(shares(length)),))

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.runs + other.runs)

    def __len__(self) -> int:
        return sum(map(sum, self.runs))

    def counts(self) -> list[int]:
        """By rank."""
        return [sum(column) for column in zip(*self.runs, strict=True)]

    def pieces(self, whole: Tensor, dim: int, rank: int) -> list[Tensor]:
        """Views of a rank's tokens."""
        everyones = whole.split([size for run in self.runs for size in run], dim)
        return list(everyones[rank :: dist.get_world_size()])

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        return torch.cat(self.pieces(whole, dim, dist.get_rank()), dim)

    def own_before(self, position: int | None) -> int | None:
        """Where a cut of the whole sequence falls in this rank's tokens."""
        if position is None:
            return None
        own_positions = self.own(torch.arange(len(self)), 0)
        return int((own_positions < position).sum())

    def _runs_of(self, part: Tensor, dim: int, rank: int) -> Sequence[Tensor]:
        return list(part.split([run[rank] for run in self.runs], dim))

    def joined(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """The whole sequence, in its own order, from each rank's tokens."""
        by_run = zip(*(self._runs_of(part, dim, rank) for rank, part in enumerate(parts)), strict=True)
        return torch.cat([piece for run in by_run for piece in run], dim)

    def padded(self, own: Tensor, dim: int) -> Tensor:
        """The whole sequence, with zeros for other ranks' tokens."""
        whole = own.new_zeros(_resized(own, dim, len(self)))
        rank = dist.get_rank()
        for slot, piece in zip(self.pieces(whole, dim, rank), self._runs_of(own, dim, rank), strict=True):
            slot.copy_(piece)
        return whole

    def gathered(self, own: Tensor, dim: int) -> Tensor:
        shapes = [_resized(own, dim, count) for count in self.counts()]
        return self.joined(_exchange([[own]] * len(shapes), shapes), dim)

    def attend(self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """[B, heads, own tokens, D] each, and so is the result. `mask` is for the whole sequence."""
        rank = dist.get_rank()
        heads = shares(q.shape[1])
        counts = self.counts()

        # Trade all heads of our tokens for our heads of all tokens.
        by_rank = list(zip(q.split(heads, 1), k.split(heads, 1), v.split(heads, 1), strict=True))
        own_heads = by_rank[rank][0]
        qkv = self.joined(_exchange(by_rank, [(3, *_resized(own_heads, 2, count)) for count in counts]), 3)
        if mask is not None and mask.ndim == 4 and mask.shape[1] > 1:
            mask = mask.split(heads, 1)[rank]
        # With fewer heads than ranks, some have none, and their empty q serves as the result.
        out = attention(*qkv, heads[rank], mask=mask) if heads[rank] else qkv[0]
        del qkv

        # Trade back. The heads are joined token by token, which is the order that the next Linear reads.
        parts = [[torch.cat(self.pieces(out, 2, other), 2)] for other in range(len(counts))]
        arrived = _exchange(parts, [_resized(q, 1, count) for count in heads])
        return torch.cat([part.transpose(1, 2) for part in arrived], 2).transpose(1, 2)


def _resized(tensor: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
