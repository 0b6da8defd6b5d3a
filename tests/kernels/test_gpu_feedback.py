"""Error feedback on a real GPU."""

import pytest
import torch

from comfy_nibble.commands.layer_bench.contestants import noise
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.encode import ENCODABLE
from comfy_nibble.kernels.encode.feedback import encode_with_feedback
from comfy_nibble.kernels.encode.search import EFFORTS
from comfy_nibble.kernels.formats import Packed
from comfy_nibble.tests.support.feedback_inputs import factors, inputs


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", EFFORTS)
def test_a_gpu_does_as_well_as_the_cpu(name):
    weight, x, fmt = noise(256, 768) / 50, inputs(2000, 768), ENCODABLE[name]
    found = (encode_with_feedback(weight, fmt, factors(x.to(at)), torch.device(at)).blocks for at in ("cpu", "cuda"))
    on_cpu, on_gpu = ((x @ (routes.decode(Packed(fmt, blocks), torch.float32) - weight).T).norm() for blocks in found)
    assert on_gpu < 1.1 * on_cpu
