"""One run of ComfyUI's sampler, with a function around each step's prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.patcher_extension
import comfy.sample
import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops.host.types import Executor, ModelPatcher

Conditioning = list[Any]  # ComfyUI's CONDITIONING
Latent = dict[str, Any]  # its LATENT
Predict = Callable[[Tensor, Tensor], Tensor]  # (noisy latent, sigma) -> the denoised latent, for the positive prompt
# (step, noisy latent, sigma, the sampler's own call, Predict). It makes that call once, for a result like Predict's.
Around = Callable[[int, Tensor, Tensor, Callable[[], Tensor], Predict], object]


@dataclass(frozen=True)
class SamplerRun:
    positive: Conditioning
    latent: Latent
    seed: int
    steps: int
    cfg: float = 1.0
    negative: Conditioning | None = None

    def __post_init__(self) -> None:
        if self.cfg != 1 and self.negative is None:
            raise NibbleError(f"A cfg of {self.cfg:g} needs a negative prompt. Connect one, or set cfg to 1.")

    def sample(self, patcher: ModelPatcher, around: Around) -> Tensor:
        """With the euler sampler and the simple scheduler, which suit every model."""
        steps = iter(range(self.steps))
        seen: set[float] = set()

        def each_step(
            execute: Executor, model: object, conds: list[Conditioning], x: Tensor, sigma: Tensor, options: object
        ) -> object:
            def own() -> Tensor:
                results.extend(execute(model, conds, x, sigma, options))
                return results[0]

            def predict(x: Tensor, sigma: Tensor) -> Tensor:
                denoised: Tensor = execute(model, conds[:1], x, sigma, options)[0]
                return denoised

            # Guidance patches and context windows can ask for several predictions in one step.
            if float(sigma.max()) in seen:
                return execute(model, conds, x, sigma, options)
            seen.add(float(sigma.max()))
            results: list[Tensor] = []
            around(next(steps), x, sigma, own, predict)
            return results

        patcher = patcher.clone()
        latent = self.latent
        patcher.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.CALC_COND_BATCH, "nibble_run", each_step)
        ratios = (latent.get(f"downscale_ratio_{axis}") for axis in ("spacial", "temporal"))
        start = comfy.sample.fix_empty_latent_channels(patcher, latent["samples"], *ratios)
        noise = comfy.sample.prepare_noise(start, self.seed, latent.get("batch_index"))
        negative = self.positive if self.negative is None else self.negative
        with torch.no_grad():
            finished: Tensor = comfy.sample.sample(
                patcher, noise, self.steps, self.cfg, "euler", "simple", self.positive, negative, start,
                noise_mask=latent.get("noise_mask"), disable_pbar=True, seed=self.seed,
            )  # fmt: skip
        return finished
