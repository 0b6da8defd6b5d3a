import itertools

import pytest
import torch

from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.ops import ggml
from comfy_nibble.tests.support import ddpm, gguf_files

pytestmark = pytest.mark.slow


@torch.inference_mode()
def test_a_published_model_draws_what_its_decoded_weights_draw(tmp_path):
    path, trained = tmp_path / "ddpm.gguf", ddpm.state_dict()
    types = itertools.cycle(("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q5_0"))

    def choose(name, weight):
        return next(types) if weight.ndim > 1 and weight.numel() % 256 == 0 else "F32"

    decoded = gguf_files.write(path, trained, choose, "ddpm", use_libggml=True)
    ours = ddpm.model(open_model_file(path).state_dict())
    found, expected = ddpm.draw(ours), ddpm.draw(ddpm.model(decoded))

    packed = sum(weight.numel() for weight in ours.model.parameters() if ggml.is_ggml(weight))
    assert packed > 0.99 * sum(weight.numel() for weight in trained.values())
    assert ddpm.psnr(found, expected) > 80
    assert 15 < ddpm.psnr(found, ddpm.draw(ddpm.model(trained))) < 60  # the trained model's pictures, quantized
