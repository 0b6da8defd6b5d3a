"""ComfyUI's memory modes with our layers, and LoRAs, on a real GPU."""

import pytest
import torch

from comfy_nibble.kernels import low_rank
from comfy_nibble.tests.support import real_gpu
from comfy_nibble.tests.support.references import noise, tame_weight

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_the_memory_modes_agree_on_a_real_gpu(tmp_path):
    assert real_gpu.run_with_aimdo("comfy_nibble.tests.support.real_gpu", str(tmp_path / "flux.gguf")) == 0


@pytest.mark.parametrize("tokens", [1, 100, 20_000], ids=["few", "beside", "folded"])
def test_a_weight_with_a_low_rank_term(tokens):
    weight, dense = tame_weight("Q8_0", 512, 512)
    x, down, up = (noise(*shape, dtype=torch.float16) / 4 for shape in ((tokens, 512), (32, 512), (512, 32)))
    up *= dense.std()
    found = low_rank.linear(x.cuda(), weight._replace(blocks=weight.blocks.cuda()), None, False, down.cuda(), up.cuda())
    expected = x.float() @ (dense + up.float() @ down.float()).T
    assert (found.cpu() - expected).norm() < 2e-3 * expected.norm()
