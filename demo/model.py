"""How to prompt the demo's tiny Flux, and how its latent holds a picture. Needs ComfyUI.

There is no text encoder and no VAE. The prompt is the guidance value: 1 is the first of SUBJECTS, 2 the second.
The seed picks the colours. Latent channels 0 to 11 are the picture's four quarters in RGB; 12 to 15, its silhouette's.
"""

from typing import Any

import torch
from comfy_extras.nodes_lotus import LotusConditioning
from einops import rearrange
from torch import Tensor

SUBJECTS = ("rocket", "house", "sailboat", "mushroom", "fish", "cat")
PICTURE_SIZE = 48
GAIN = 4.0  # Flux scales latents by 0.36, which would leave pixels faint beside the noise. The workflow undoes it.


def conditioning(subject: str = SUBJECTS[0]) -> list[list[Any]]:
    """The CONDITIONING that the workflow's LotusConditioning and FluxGuidance nodes give."""
    [[text, _]] = LotusConditioning.execute()[0]
    return [[text, {"guidance": SUBJECTS.index(subject) + 1.0}]]


def latent(batch: int = 1) -> Tensor:
    """An empty latent of the one size that the model knows."""
    return torch.zeros(batch, 16, PICTURE_SIZE // 2, PICTURE_SIZE // 2)


def to_latent(icons: Tensor) -> Tensor:
    """(batch, 4, size, size) in 0..1 -> (batch, 16, size / 2, size / 2)."""
    quarters = [rearrange(part, "b c (y h) (x w) -> b (y x c) h w", y=2, x=2) for part in icons.split(3, dim=1)]
    return (torch.cat(quarters, dim=1) * 2 - 1) * GAIN


def to_image(samples: Tensor) -> Tensor:
    """A sampler's output -> an IMAGE, (batch, size, size, 3) in 0..1."""
    pixels: Tensor = rearrange(samples[:, :12], "b (y x c) h w -> b (y h) (x w) c", y=2, x=2)
    return ((pixels / GAIN + 1) / 2).clamp(0, 1)
