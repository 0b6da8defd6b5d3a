"""Machines that CI is not: ARM, one whose disk has failed numba's cache, and one with a pack named gguf."""

import os
import subprocess
import sys

import pytest

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.kernels.encode.search import EFFORTS
from comfy_nibble.kernels.formats import FORMATS


@pytest.mark.slow
@pytest.mark.parametrize(("triple", "cpu"), [("arm64-apple-darwin", "apple-m1"), ("aarch64-linux-gnu", "generic")])
def test_every_kernel_compiles_for_arm(triple, cpu):
    command = [
        sys.executable,
        PACK / "scripts" / "run_module.py",
        "comfy_nibble.tests.support.arm_kernels",
        triple,
        cpu,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    begun = done.stdout.splitlines()
    assert done.returncode == 0, f"{begun[-1:]}\n{done.stderr}"
    assert {f"{kind} {name}" for kind in ("decode", "dot") for name in FORMATS} < set(begun)
    assert {f"encode {name}" for name in EFFORTS} < set(begun)


LAUNCHES_AFTER_EACH_MISHAP = """
import os, resource, runpy, sys
from pathlib import Path

runpy.run_path(sys.argv[1])
import gguf, numpy, torch
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.cpu import tasks
from comfy_nibble.kernels.formats import FORMATS, Packed

torch.set_num_threads(2)
weights = numpy.random.default_rng(0).standard_normal((2048, 1024), "float32")
blocks = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0)
expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))

def launch():
    tasks._launcher.cache_clear()  # as in a new process
    assert routes.decode(Packed(FORMATS["Q8_0"], torch.from_numpy(blocks)), torch.float32).equal(expected)
    assert tasks._launcher.cache_info().currsize == 1
    return bool(tasks._launcher().stats.cache_hits)

def cut(pattern, share):
    [path] = Path(os.environ["NUMBA_CACHE_DIR"]).rglob(pattern)
    os.truncate(path, int(path.stat().st_size * share))

launch()
for pattern, share in (("*.nbi", 0), ("*.nbc", 0.5)):
    cut(pattern, share)
    assert not launch() and launch(), "the cache is mended"
cut("*.nbi", 0.5)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # a full disk
assert not launch()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="fills the disk with a limit that Windows lacks")
def test_a_damaged_numba_cache_or_a_full_disk_under_it_stops_nothing(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, "-I", "-c", LAUNCHES_AFTER_EACH_MISHAP, PACK / "__init__.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr


FINDS_GGUF = """
import runpy, sys

sys.path.insert(0, sys.argv[2])
if sys.argv[3] == "before":
    import gguf
runpy.run_path(sys.argv[1])
sys.path.insert(0, sys.argv[2])
from comfy_nibble.kernels import tables

assert tables.levels("IQ4_NL")[0] == -127
"""


@pytest.mark.parametrize("imported", ["before", "never"])
@pytest.mark.parametrize("impostor", ["gguf/__init__.py", "gguf.py"])
def test_a_pack_named_gguf_does_not_hide_the_library(tmp_path, impostor, imported):
    (tmp_path / impostor).parent.mkdir(exist_ok=True)
    (tmp_path / impostor).write_text("NODE_CLASS_MAPPINGS = {}\n")
    subprocess.run([sys.executable, "-I", "-c", FINDS_GGUF, PACK / "__init__.py", tmp_path, imported], check=True)
