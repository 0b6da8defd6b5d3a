"""A layer's inputs for error feedback, and their factors."""

import torch

from comfy_nibble.commands.layer_bench.contestants import noise
from comfy_nibble.kernels.encode import hessian


def inputs(count, columns, seed=0):
    """Correlated, with a mean and one huge channel."""
    x = noise(count, 40, seed=seed) @ noise(40, columns, seed=99) / 4 + noise(count, columns, seed=seed + 50) / 2 + 0.5
    return x * torch.ones(columns).index_fill(0, torch.tensor(7), 30)


def factors(x):
    return hessian.factorized(hessian.Hessian(*hessian.products(x), len(x)))
