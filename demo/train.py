"""Trains the demo's tiny Flux from nothing, on one CPU thread: `python scripts/dev.py train`."""

import argparse
import time
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.ldm.flux.model
import comfy.model_management
import torch
from safetensors.torch import save_file
from torch import Tensor

from comfy_nibble.demo import WEIGHTS, icons, model

BATCH = 12
WIDTH = 256  # one K-quant block
GUIDANCE_JITTER = 0.03  # a GPU rounds the guidance's phase to bfloat16, and the subject must not change with it


def new_flux() -> Any:
    """The values other than widths and depths are those that ComfyUI's detection assumes of any Flux."""
    flux = comfy.ldm.flux.model.Flux(
        hidden_size=WIDTH, num_heads=2, depth=1, depth_single_blocks=1, context_in_dim=1024, vec_in_dim=None,
        in_channels=16, out_channels=16, patch_size=2, mlp_ratio=4.0, axes_dim=[16, 56, 56], theta=10000,
        qkv_bias=True, guidance_embed=True, txt_ids_dims=[], operations=torch.nn,
    )  # fmt: skip
    with torch.no_grad():
        flux.final_layer.linear.weight.zero_()
        # Positions are relative, and the text tokens are the only landmark: start with attention on them.
        block = flux.double_blocks[0]
        query = torch.randn(WIDTH)
        block.img_attn.qkv.bias[:WIDTH] = query
        block.txt_attn.qkv.bias[WIDTH : 2 * WIDTH] = query
        block.img_mod.lin.bias.view(6, WIDTH)[2::3] = 1  # the gates
    return flux


def flow_loss(flux: Any, text: Tensor) -> Tensor:
    subjects = torch.arange(BATCH) % len(model.SUBJECTS)
    pictures = torch.stack([icons.random_icon(subject) for subject in subjects.tolist()])
    clean = comfy.latent_formats.Flux().process_in(model.to_latent(pictures))
    noise = torch.randn_like(clean)
    sigma = torch.sigmoid(1.5 * torch.randn(BATCH) + 1.2)
    guidance = subjects + 1 + torch.empty(BATCH).uniform_(-GUIDANCE_JITTER, GUIDANCE_JITTER)
    noisy = clean.lerp(noise, sigma[:, None, None, None])
    # ComfyUI's blocks add to their residual in place, so backward needs copies of what it saves.
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        velocity = flux(noisy, sigma, text.expand(BATCH, -1, -1), guidance=guidance)
    return torch.nn.functional.mse_loss(velocity.float(), noise - clean)


def train(steps: int) -> dict[str, Tensor]:
    flux = new_flux()
    text = model.conditioning()[0][0]
    optimizers = [
        torch.optim.Muon([p for p in flux.parameters() if p.ndim == 2], lr=4e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in flux.parameters() if p.ndim != 2], lr=4e-3, weight_decay=0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        for optimizer in optimizers
    ]
    for step in range(steps):
        loss = flow_loss(flux, text)
        flux.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(flux.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f} after {time.process_time():.0f} CPU seconds", flush=True)
    return {name: weight.half() for name, weight in flux.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4500)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    comfy.model_management.in_training = True  # picks a rotary embedding that has a gradient
    save_file(train(args.steps), args.output)


if __name__ == "__main__":
    main()
