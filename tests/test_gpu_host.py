"""ComfyUI's memory modes with our layers, on a real GPU."""

import pytest
import torch

from comfy_nibble.tests import real_gpu


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_memory_modes_agree_on_a_real_gpu(tmp_path):
    assert real_gpu.run_with_aimdo("comfy_nibble.tests.real_gpu", str(tmp_path / "flux.gguf")) == 0
