"""Chooses a CPU kernel by shape and type, and hands it addresses. The operands have been checked by `routes`."""

import ctypes
import math
import mmap
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_nibble import safety
from comfy_nibble.kernels import portable
from comfy_nibble.kernels.cpu import blocks, gemm, int8, rows, target, tasks
from comfy_nibble.kernels.formats import PLAIN, Packed

_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_HAS_VNNI = target.has("avx512vnni") if target.LANES == 16 else target.has("avxvnni")
_HAS_BFLOAT16 = target.has("avx512bf16")
_HAS_AMX = target.has("amx-bf16")

MAX_DOT_TOKENS = 3
MIN_INT8_TOKENS = {torch.float32: 16, torch.float16: 16, torch.bfloat16: 48 if _HAS_BFLOAT16 else 16}
_SLAB_BYTES = 16 << 20  # of converted activations
_CACHE_BYTES = 32 << 20  # a larger result would not stay in the cache anyway
_TASK_PRODUCTS = 1 << 21  # less work than this does not pay for waking a thread


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _in_large_pages(result: Tensor) -> Tensor:
    """A large result comes fresh from Linux, and faulting in its small pages takes ten times as long as writing it."""
    if result.nbytes > _CACHE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        start = result.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(result.nbytes), mmap.MADV_HUGEPAGE)
    return result


def has_fast(device: torch.device, dtype: torch.dtype) -> bool:
    is_faster = _HAS_VNNI and not (_HAS_AMX and dtype is torch.bfloat16)
    return is_faster and not safety.is_off(safety.Feature.EIGHT_BIT)


def decode_into(weight: Packed, out: Tensor) -> None:
    fmt, data, scale = weight
    streamed = out.nbytes > _CACHE_BYTES and out.data_ptr() % 64 == 0
    kernel = rows.decode(fmt, _NAMES[out.dtype], scale is not None, streamed)
    arguments = (
        data.data_ptr(),
        _in_large_pages(out).data_ptr(),
        out.numel(),
        0 if scale is None else scale.data_ptr(),
    )
    tasks.run(kernel, _ceil(out.numel(), rows.TASK_WEIGHTS), arguments)


@lru_cache(4096)
def _plan(
    units: tuple[gemm.Unit, ...], dtype: torch.dtype, shape: tuple[int, int, int], threads: int
) -> tuple[int, int, tuple[int, ...]]:
    """The kernel, the number of tasks, and its first arguments."""
    tokens, outputs, columns = shape
    # Narrower panels waste less on a thin weight, such as a LoRA's, and run a little slower.
    vectors = min(range(2, gemm.MAX_VECTORS + 1), key=lambda v: _ceil(outputs, v * target.LANES) * (v + 0.5))
    panel = vectors * target.LANES
    wanted = max(1, min(4 * threads, tokens * outputs * columns // _TASK_PRODUCTS))
    token_blocks = _ceil(tokens, units[0].max_task_tokens)
    task_rows = panel * max(1, min(gemm.MAX_TASK_ROWS // panel, _ceil(outputs * token_blocks, wanted * panel)))
    if outputs <= gemm.MAX_TASK_ROWS and tokens > outputs:
        task_rows = min(_ceil(outputs, panel), gemm.MAX_TASK_ROWS // panel) * panel
    row_blocks = _ceil(outputs, task_rows)
    token_blocks = max(token_blocks, min(wanted // row_blocks, tokens // 48))
    task_tokens = _ceil(tokens, token_blocks * gemm.TILE_TOKENS) * gemm.TILE_TOKENS
    kernel = gemm.product(units, _NAMES[dtype], vectors)
    return kernel, row_blocks * _ceil(tokens, task_tokens), (task_tokens, task_rows, outputs, tokens)


class _Product(NamedTuple):
    """x @ weight.T, with x as the unit reads it. `x` keeps that memory alive."""

    unit: gemm.Unit
    term: gemm.Term
    x: Tensor


def _product(unit: gemm.Unit, x: Tensor, weight: Packed) -> _Product:
    """x's rows may be strided."""
    tokens, columns = x.shape
    fmt, data, scale = weight
    x_chunk_stride = unit.chunk_bytes
    x_stride = x.stride(0) * x.element_size()
    facts = 0
    if unit is gemm.INT8:
        slots = _ceil(columns, int8.CHUNK) * tokens
        codes = torch.empty(slots * (int8.CHUNK + 8), dtype=torch.int8, device="cpu")
        facts = codes.data_ptr() + slots * int8.CHUNK
        given = (tokens, columns, x.data_ptr(), x_stride, codes.data_ptr(), facts)
        kernel = int8.activations(PLAIN[x.dtype], _NAMES[x.dtype])
        tasks.run(kernel, _ceil(tokens, int8.TASK_TOKENS), given, 4 * int8.CHUNK)
        x = codes
        x_stride = int8.CHUNK
        x_chunk_stride = tokens * int8.CHUNK
    elif unit is gemm.FLOAT32 and x.dtype is not torch.float32:
        x = x.float().contiguous()
        x_stride = 4 * columns
    decoder = blocks.decoder(fmt, unit.decodes_to, scale is not None)
    stored = (decoder, data.data_ptr(), 0 if scale is None else scale.data_ptr(), columns)
    strides = (fmt.bytes_for(min(unit.chunk, columns)), data.shape[1])
    return _Product(unit, gemm.Term(*stored, *strides, x.data_ptr(), x_chunk_stride, x_stride, facts), x)


def _sum_into(out: Tensor, addend: Tensor | None, *products: _Product) -> None:
    """out = the products + addend, where the addend is a bias or out itself. out's rows may be strided."""
    units, terms, _ = zip(*products, strict=True)
    kernel, task_count, sizes = _plan(units, out.dtype, (*out.shape, terms[0].columns), torch.get_num_threads())
    out_stride = out.stride(0) * out.element_size()
    added = (0 if addend is None else addend.data_ptr(), out_stride if addend is out else 0)
    arguments = (*sizes, *added, out.data_ptr(), out_stride, *chain(*terms))
    tasks.run(kernel, task_count, arguments, gemm.scratch_bytes(units[0]))


def _dot(x: Tensor, tokens: int, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
    columns = x.shape[-1]
    fmt, data, scale = weight
    outputs = data.shape[0]
    task_rows = _ceil(rows.TASK_WEIGHTS // 2, columns)
    floats = x.float()
    operands = (data.data_ptr(), (_ONE if scale is None else scale).data_ptr(), floats.data_ptr())
    arguments = (task_rows, outputs, columns, *operands, 0 if bias is None else bias.data_ptr(), out.data_ptr())
    tasks.run(rows.dot(fmt, _NAMES[x.dtype], tokens), _ceil(outputs, task_rows), arguments)


def _exact_unit(dtype: torch.dtype, columns: int) -> gemm.Unit | None:
    """None where torch's matmul has units that ours lacks: Apple's and Intel's AMX."""
    if not target.IS_X86 or dtype not in _NAMES or (_HAS_AMX and dtype is torch.bfloat16):
        return None
    return gemm.BFLOAT16 if dtype is torch.bfloat16 and _HAS_BFLOAT16 and columns % 2 == 0 else gemm.FLOAT32


def _plain(matrix: Tensor) -> Packed:
    return Packed(PLAIN[matrix.dtype], matrix.view(torch.uint8))


def _low_rank(x: Tensor, down: Tensor, up: Tensor) -> _Product:
    """x @ down.T @ up.T, whose first product is done here."""
    narrowing, widening = (_exact_unit(x.dtype, factor.shape[1]) for factor in (down, up))
    assert narrowing and widening
    hidden = x.new_empty((len(x), len(down)))
    _sum_into(hidden, None, _product(narrowing, x, _plain(down)))
    return _product(widening, hidden, _plain(up))


def is_tiled(x: Tensor) -> bool:
    return x.numel() > MAX_DOT_TOKENS * x.shape[-1] and _exact_unit(x.dtype, x.shape[-1]) is not None


def linear(x: Tensor, weight: Packed, bias: Tensor | None, fast: bool, *factors: Tensor) -> Tensor:
    """If x `is_tiled`, `factors` may be a `down` and an `up`, whose product is added while the sums are in cache."""
    *batch, columns = x.shape
    dtype = x.dtype
    tokens = math.prod(batch)
    result = x.new_empty((*batch, weight.blocks.shape[0]))
    if tokens <= MAX_DOT_TOKENS and columns % blocks.span(weight.format) == 0:
        _dot(x, tokens, weight, bias, result)
        return result
    if (unit := _exact_unit(dtype, columns)) is None:
        return portable.linear_in_tiles(decode_into, x, weight, bias)
    x = x.view(tokens, columns)
    out = _in_large_pages(result).view(tokens, -1)
    if fast and has_fast(x.device, dtype) and tokens >= MIN_INT8_TOKENS[dtype] and columns >= int8.GROUP:
        unit = gemm.INT8
        slab = gemm.INT8.max_task_tokens
    else:
        slab = tokens if _NAMES[dtype] == unit.decodes_to else max(1, _SLAB_BYTES // (4 * columns))
    parts = _ceil(tokens, slab)
    slabs = zip(x.tensor_split(parts), out.tensor_split(parts), strict=True) if parts > 1 else [(x, out)]
    for x_part, out_part in slabs:
        low_rank = [_low_rank(x_part, *factors)] if factors else []
        _sum_into(out_part, bias, _product(unit, x_part, weight), *low_rank)
    return result


def add_low_rank(y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> None:
    if is_tiled(x):
        _sum_into(y, y, _low_rank(x, down, up))
    elif len(x) <= MAX_DOT_TOKENS:
        y += linear(linear(x.contiguous(), _plain(down), None, False), _plain(up), None, False)
    else:
        portable.add_low_rank(y, x, down, up)
