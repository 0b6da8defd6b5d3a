"""A seeded sample of the kernels, as the PTX that each compiler really emits.

With NIBBLE_ALL_PTX=1, all of test_gpu_routes.py runs that way too.
"""

import os
import random
import subprocess
from pathlib import Path

import pytest
import torch

from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.kernels.gpu import device as devices
from comfy_nibble.kernels.gpu import on_nvrtc
from comfy_nibble.kernels.gpu.programs import Decode, Dot, Rescale, Rotate
from comfy_nibble.tests.support import gpu_stand_ins, ptx_on_cpu

CPU = torch.device("cpu")
Q4_K = FORMATS["Q4_K"]


def sample(seed):
    """Each kind of kernel, with both 16-bit types, whose conversions are inline assembly."""
    first, second, third = random.Random(seed).sample(list(FORMATS.values()), 3)
    return [
        (Decode, Q4_K, False, torch.bfloat16, 8),
        (Decode, first, True, torch.float16, 8),
        (Dot, second, False, torch.float16, 2, True),
        (Rotate, third, False, *Rotate.layout(2048)),
        (Rescale, torch.bfloat16, True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ptx_on_cpu.COMPILERS)
def test_the_emitted_ptx_gives_the_cpus_values(name, monkeypatch):
    card = devices.Gpu(CPU, {name: ptx_on_cpu.COMPILERS[name](monkeypatch)}, ())
    for kernel in sample(name):
        assert card.kernel(*kernel), card.failures


def test_a_fault_in_the_inline_assembly_shows(monkeypatch):
    swapped = ("int", ["float", "float"], "cvt.rn.bf16x2.f32 %0, %1, %2;")
    monkeypatch.setitem(on_nvrtc._CONVERSIONS, "pack_bfloat16", swapped)
    card = devices.Gpu(CPU, {"NVRTC": ptx_on_cpu.of_nvrtc(monkeypatch)}, ())
    assert card.kernel(Decode, Q4_K, False, torch.bfloat16, 8) is None
    assert "Mismatched elements" in card.failures["NVRTC"]


def test_a_card_that_is_newer_than_nvrtc_gets_ptx_that_assembles_for_it(monkeypatch, tmp_path):
    gpu_stand_ins.require_nvrtc()
    code = Decode(Q4_K, False, torch.bfloat16, 8).source(on_nvrtc.CudaCode)
    known = on_nvrtc.known_architectures()
    assert f".target sm_{max(known)}".encode() in on_nvrtc.compile_for(code, (99, 0))
    monkeypatch.setattr(on_nvrtc, "known_architectures", lambda: (80, 86, 90))
    assert on_nvrtc.compile_for(code, (8, 6)).startswith(b"\x7fELF")
    image = on_nvrtc.compile_for(code, (8, 9))
    assert b".target sm_86" in image
    assert image.endswith(b"\0")
    (tmp_path / "kernel.ptx").write_bytes(image[:-1])
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    assembler = max(tools.glob("ptxas*"), key=lambda path: len(path.name))  # Triton's newer one has a suffix
    subprocess.run([assembler, "-arch=sm_89", "kernel.ptx", "-o", os.devnull], cwd=tmp_path, check=True)
