import itertools

import pytest
import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml
from comfy_nibble.tests.support import gguf_files, tiny_models

MIX = ("Q4_K", "Q8_0", "Q6_K", "Q5_0", "Q3_K", "Q4_1", "Q5_K", "Q4_0", "Q2_K", "Q5_1", "MXFP4")


def every_matrix_and_kernel():
    """Goes further than published files, which leave convolutions, embeddings and bare parameters alone."""
    types = itertools.cycle(MIX)

    def choose(name, weight):
        if weight.ndim < 2 or weight.numel() % 256:
            return "F32"
        fitting = (qtype for qtype in types if weight.shape[-1] % gguf_files.block_weights(qtype) == 0)
        return next(fitting if weight.shape[-1] % 32 == 0 else types)

    return choose


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_models.SMALL)
@torch.inference_mode()
def test_blocks_from_libggml_sample_as_their_decoded_weights_do(family, tmp_path):
    path = tmp_path / f"{family}.gguf"
    decoded = gguf_files.write(
        path, tiny_models.state_dict(family), every_matrix_and_kernel(), family, use_libggml=True
    )
    ours, dense = load_model(path, compute="exact"), tiny_models.load_dense(decoded)
    prompt, empty = tiny_models.conditioning(family), tiny_models.latent(family)

    error = tiny_models.relative_error(*(tiny_models.sample(model, prompt, empty) for model in (ours, dense)))

    print(f"{family}: relative error {error:.1e}")
    assert error < 2e-5
    assert type(ours.model.model_config).__name__ == tiny_models.FAMILIES[family].model_class
    layers = ours.model.diffusion_model.modules()
    assert any(ggml.is_ggml(getattr(layer, "weight", None)) for layer in layers)
    assert ours.model_size() < 0.4 * dense.model_size()
