"""Error feedback, as in GPTQ: the columns not yet rounded make up for the errors of those that are.

The ordinary search gives a chunk its scales, from weights that already make up for the earlier chunks. Only the codes
are then chosen again. All rows go side by side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_nibble.kernels.encode import Encoded, encode, on_torch
from comfy_nibble.kernels.encode.block_fields import Field, layout_of
from comfy_nibble.kernels.encode.hessian import CHUNK, Chunk
from comfy_nibble.kernels.formats import Format

_GROUP = 16  # columns whose errors reach the rest in one matrix product


def encode_with_feedback(
    weight: Tensor, fmt: Format, chunks: Sequence[Chunk], device: torch.device | None = None
) -> Encoded:
    """float [rows, columns] -> blocks of a quantized type. The work goes to `device` a chunk at a time."""
    layout = layout_of(fmt)
    device = device or weight.device
    rows = len(weight)
    owed = torch.zeros(rows, chunks[0].basis.shape[1], device=device)
    parts = []
    sums = torch.zeros(2, device=device)
    for part, on_cpu in zip(weight.detach().split(CHUNK, 1), chunks, strict=True):
        chunk = Chunk(*(tensor.to(device) for tensor in on_cpu))
        exact = part.to(device).float().contiguous()
        wanted = torch.addmm(exact, owed, chunk.remedy.T, alpha=-1)
        blocks = encode(wanted, fmt, on_cpu.cost)
        scale, offset = (values.view(rows, -1) for values in on_torch.scales_in(blocks, layout))
        runs = on_cpu.order // layout.length
        back = chunk.order.argsort()
        codes, misses = _rounded(wanted.T[chunk.order], scale.T, offset.T, runs, chunk.carry, layout.q)
        on_torch.replace_codes(blocks, layout, codes[back].T)
        error = wanted.sub_(exact).add_(misses[back].T)
        owed.addmm_(error, chunk.basis)
        sums += torch.stack((error.square_().sum(), exact.square().sum()))
        parts.append(blocks.to(weight.device))
    return Encoded(torch.cat(parts, 1), *sums.cpu().tolist())


def _rounded(
    wanted: Tensor, scale: Tensor, offset: Tensor, runs: Tensor, carry: Tensor, q: Field
) -> tuple[Tensor, Tensor]:
    """[columns, rows] -> uint8 codes, and each stored weight less `wanted`. `runs`, on the CPU, index the scales."""
    scale = scale.contiguous()
    lifted = wanted.sub_(offset.contiguous()[runs])
    scales = scale.unbind()
    inverses = (1 / scale).where(scale != 0, 0).unbind()
    table = torch.tensor(q.table, device=lifted.device)
    edges = (table[1:] + table[:-1]) / 2
    places = lifted.clone()
    misses = lifted.neg_()
    for first in range(0, len(places), _GROUP):
        group = slice(first, first + _GROUP)
        places[group].addmm_(carry[group, :first], misses[:first], alpha=-1)
        waiting = places[group]
        shares = carry[group, group].T
        for k, (place, miss, run) in enumerate(zip(waiting, misses[group], runs[group].tolist(), strict=True)):
            place.mul_(inverses[run])
            if q.table:
                index = torch.bucketize(place, edges)
                miss.addcmul_(table[index], scales[run])
                place.copy_(index)
            else:
                miss.addcmul_(place.clamp_(q.lowest, q.highest).round_(), scales[run])
            waiting[k + 1 :].addr_(shares[k, k + 1 :], miss, alpha=-1)
    return places.sub_(q.bias).to(torch.int16).to(torch.uint8), misses
