"""Random numbers and blocks, and what outside code says that they hold."""

import gguf
import numpy as np
import torch

from comfy_nibble.kernels.formats import FORMATS, Packed

FLOAT8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def random_blocks(fmt, rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (rows, fmt.bytes_for(columns)), dtype=torch.uint8, generator=generator)


def tame_weight(name, rows, columns):
    """A random `Packed` whose values are finite and of one magnitude, for any format; and those values."""
    fmt = FORMATS[name]
    pool = random_blocks(fmt, 1 << 14, fmt.block_weights)
    peaks = decoded(name, pool).abs().amax(1)
    pool = pool[(peaks > 2**-4) & (peaks < 2**4)]
    picks = torch.randint(len(pool), (rows * columns // fmt.block_weights,), generator=torch.Generator().manual_seed(1))
    blocks = pool[picks].view(rows, -1)
    return Packed(fmt, blocks), decoded(name, blocks)


def decoded(name, blocks):
    """By gguf-py; FP8 by torch; the two types that gguf-py lacks by their definitions in ggml.h."""
    if name in FLOAT8:
        return blocks.view(FLOAT8[name]).float()
    with np.errstate(all="ignore"):  # random scales include infinity and NaN
        if name not in ("Q1_0", "Q2_0"):
            return torch.tensor(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]))
        scale, codes = np.split(blocks.numpy().reshape(-1, 18), [2], axis=1)
        bits = np.unpackbits(codes, axis=1, bitorder="little").astype(np.float32)
        q = 2 * bits - 1 if name == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
        return torch.tensor(scale.copy().view(np.float16) * q).view(len(blocks), -1)


def assert_same_bits(found, expected):
    """Zeros must agree in sign; any NaN equals any other."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() & ~found.isnan(), expected.signbit() & ~expected.isnan())
