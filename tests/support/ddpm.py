"""google/ddpm-cifar10-32, a published and trained diffusion model of 36M parameters, under ComfyUI's sampler.

ComfyUI does not detect it, so it is wrapped. Its layers are torch's own, and 87% of its weights are convolutions.
"""

import functools

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.supported_models_base
import pytest
import torch
from diffusers import UNet2DModel

from comfy_nibble.tests.support import tiny_models

NAME = "google/ddpm-cifar10-32"


@functools.cache
def published():
    try:
        return UNet2DModel.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


def state_dict():
    """The trained float32 weights. The tensors are shared between calls: do not change them in place."""
    return published().state_dict()


def model(weights):
    """A MODEL whose parameters are the very tensors in `weights`, quantized or not."""
    with torch.device("meta"):
        net = UNet2DModel.from_config(published().config).eval().requires_grad_(False)
    net.load_state_dict(weights, assign=True)

    class Wrapped(torch.nn.Module):
        dtype = torch.float32

        def __init__(self, **_):
            super().__init__()
            self.net = net

        def forward(self, x, timesteps, **_):
            return self.net(x, timesteps).sample

    config = comfy.supported_models_base.BASE({"dtype": torch.float32})
    config.latent_format = comfy.latent_formats.ChromaRadiance()  # plain RGB
    base = comfy.model_base.BaseModel(config, unet_model=Wrapped)
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)  # ComfyUI's "linear" schedule is another one
    base.model_sampling.set_sigmas(((1 - kept) / kept).sqrt())
    return comfy.model_patcher.ModelPatcher(base, torch.device("cpu"), torch.device("cpu"))


def draw(patcher, count=2, steps=10, seed=0):
    """(count, 3, 32, 32) in about -1..1."""
    return tiny_models.sample(patcher, [[torch.zeros(1, 1, 1), {}]], torch.zeros(count, 3, 32, 32), seed, steps)


def psnr(found, expected):
    """In dB, for pictures in -1..1."""
    return float(10 * torch.log10(4 / (found - expected).square().mean()))
