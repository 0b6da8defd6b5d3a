"""llama.cpp's own encoders and decoders, through ctypes: the outside reference for every block format.

The library is the file that NIBBLE_LIBGGML names, or the one that `.ci/run` installs in .libggml.
Without it, any call here skips the test (which `.ci/run` turns into a failure).
"""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

PREFIX = Path(__file__).resolve().parents[2] / ".libggml"
FILES = ("lib/libggml-base.so", "lib/libggml-base.dylib", "Library/bin/ggml-base.dll")
TYPE_COUNT = 42  # GGML_TYPE_COUNT of the release that .ci/run pins; a larger id aborts the process


class Traits(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("block_weights", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    ]


@functools.cache
def library():
    installed = [str(PREFIX / name) for name in FILES if (PREFIX / name).exists()]
    path = os.environ.get("NIBBLE_LIBGGML") or next(iter(installed), None)
    if path is None:
        pytest.skip("libggml is missing: run .ci/run, or set NIBBLE_LIBGGML to libggml-base")
    lib = ctypes.CDLL(path)
    lib.ggml_get_type_traits.restype = POINTER(Traits)
    lib.ggml_quantize_requires_imatrix.restype = c_bool
    lib.ggml_quantize_chunk.restype = c_size_t
    lib.ggml_quantize_chunk.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
    return lib


@functools.cache
def types():
    """{"Q4_K": (type id, Traits)} for each type that libggml decodes."""
    every = {type_id: library().ggml_get_type_traits(type_id).contents for type_id in range(TYPE_COUNT)}
    return {traits.name.decode().upper(): (type_id, traits) for type_id, traits in every.items() if traits.to_float}


def quantize(weight, qtype, imatrix=None):
    """float (..., columns) -> uint8 (..., bytes a row). `imatrix` is (columns,); all ones where a type demands one."""
    type_id, traits = types()[qtype]
    weight, columns = weight.detach().float().contiguous(), weight.shape[-1]
    assert columns % traits.block_weights == 0, f"rows of {columns} are not whole {qtype} blocks"
    if imatrix is None and library().ggml_quantize_requires_imatrix(type_id):
        imatrix = torch.ones(columns)
    if imatrix is not None:
        assert imatrix.shape == (columns,)
        imatrix = imatrix.float().contiguous()
    blocks = torch.zeros(*weight.shape[:-1], columns // traits.block_weights * traits.block_bytes, dtype=torch.uint8)
    importance = None if imatrix is None else imatrix.data_ptr()
    rows = weight.numel() // columns
    library().ggml_quantize_chunk(type_id, weight.data_ptr(), blocks.data_ptr(), 0, rows, columns, importance)
    return blocks


def dequantize(blocks, qtype):
    """uint8 (..., bytes a row) -> float32 (..., columns)."""
    _, traits = types()[qtype]
    assert blocks.dtype == torch.uint8
    assert blocks.shape[-1] % traits.block_bytes == 0
    blocks = blocks.contiguous()
    weight = torch.empty(*blocks.shape[:-1], blocks.shape[-1] // traits.block_bytes * traits.block_weights)
    traits.to_float(blocks.data_ptr(), weight.data_ptr(), weight.numel())
    return weight
