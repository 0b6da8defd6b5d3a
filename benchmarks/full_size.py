"""Models of real size on this device, with their values checked: it exits with 1 on a wrong one.

Random weights make no picture to compare, so a few numbers of each quantized layer's output are compared with what
the CPU makes of that layer's input.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import comfy.model_management as host
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from comfy_nibble.benchmarks import contest, streaming
from comfy_nibble.commands.layer_bench import contestants
from comfy_nibble.kernels import checkup, gpu, meters, portable, routes
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.patcher import memory_needs
from comfy_nibble.tests.support import fake_gpu, real_gpu, tiny_models

DEVICE = meters.default_device()
TOLERANCES = {"exact": 0.02, "auto": 0.06}  # the LoRA changes a layer by more than 0.2
PROBED_OUTPUTS = 64
PROBED_TOKENS = 8
STEPS = 2


@dataclass(frozen=True)
class Case:
    family: str
    sizes: dict[str, int]
    dtype: torch.dtype
    text_tokens: int
    side: int  # of the latent
    frames: int = 1


FULL = {
    "flux": Case("flux", {"hidden": 3072, "context": 4096, "depth": 19, "single": 38}, torch.bfloat16, 512, 128),
    # Wan 14B's width, with a tenth of its blocks, and as many tokens as 81 frames have at 480p.
    "wan": Case("wan", {"hidden": 5120, "depth": 4}, torch.float16, 512, 80, 21),
}
TINY = {
    "flux": Case("flux", {"hidden": 256, "depth": 2, "single": 4}, torch.float32, 8, 16),
    "wan": Case("wan", {"hidden": 256, "depth": 1}, torch.float16, 8, 8, 4),
}


def require(condition: bool, claim: str) -> None:
    print(f"{'ok' if condition else 'WRONG'}: {claim}", flush=True)
    if not condition:
        raise SystemExit(1)


def strong_lora(rows: int, columns: int) -> dict[str, Tensor]:
    """So strong that its loss would stand out from the error of 8 bits."""
    factors = contest.lora(32)(rows, columns)
    return factors | {"lora_up.weight": factors["lora_up.weight"] * (600 * columns**-0.5)}


def spread(length: int, count: int) -> slice:
    """About `count` places up to the last, so that each tile and slab has some."""
    step = max(1, length // count)
    return slice((length - 1) % step, None, step)


class Subject:
    """A model's file, and some rows of each of its quantized Linears."""

    def __init__(self, path: Path, case: Case) -> None:
        self.path = path
        self.case = case
        quantized, self.others = contest.write_model(path, case.family, case.sizes, "Q4_K_M", torch.device("cpu"))
        self.shapes = {key: weight.shape for key, weight in quantized.items()}
        self.probed = {
            key: Packed(weight.format, weight.blocks[spread(len(weight.blocks), PROBED_OUTPUTS)].contiguous())
            for key, weight in quantized.items()
        }

    def load(self, compute: str, with_lora: bool) -> ModelPatcher:
        model = load_model(self.path, compute, {"dtype": self.case.dtype})
        model = contest.computing_in(model, self.case.dtype)
        return contest.with_adapters(model, [strong_lora] * with_lora)

    def sample(self, model: ModelPatcher) -> Tensor:
        case = self.case
        prompt = tiny_models.conditioning(case.family, tokens=case.text_tokens, **case.sizes)
        empty = tiny_models.latent(case.family, case.side, case.frames)
        result: Tensor = tiny_models.sample(model, prompt, empty, steps=STEPS)
        return result

    def expected(self, key: str, x: Tensor, with_lora: bool) -> Tensor:
        rows = spread(self.shapes[key][0], PROBED_OUTPUTS)
        y = x @ portable.decoded(self.probed[key]).T
        if with_lora:
            up, down = (factor.float() for factor in strong_lora(*self.shapes[key]).values())
            y += contest.STRENGTH * x @ down.T @ up[rows].T
        bias = self.others.get(key.removesuffix("weight") + "bias")
        return y if bias is None else y + bias[rows]

    def checked_sample(self, model: ModelPatcher, compute: str, with_lora: bool, label: str) -> Tensor:
        seen: dict[str, tuple[Tensor, Tensor]] = {}

        def keep(key: str, layer: torch.nn.Module, inputs: tuple[Tensor], y: Tensor) -> None:
            """The last step's numbers. They stay on the device: waiting for it here would hide a race."""
            x = inputs[0].flatten(0, -2)
            tokens = spread(len(x), PROBED_TOKENS)
            seen[key] = x[tokens].clone(), y.flatten(0, -2)[tokens, spread(y.shape[-1], PROBED_OUTPUTS)].clone()

        with contextlib.ExitStack() as hooks:
            for key in self.probed:
                layer = model.model.diffusion_model.get_submodule(key.removesuffix(".weight"))
                hooks.enter_context(layer.register_forward_hook(partial(keep, key)))
            result = self.sample(model)
        errors = {
            key: tiny_models.relative_error(y.float().cpu(), self.expected(key, x.float().cpu(), with_lora))
            for key, (x, y) in seen.items()
        }
        wrong = [key for key, error in errors.items() if not error <= TOLERANCES[compute]]
        worst = wrong[0] if wrong else max(errors, key=errors.__getitem__)
        is_whole = len(seen) > len(self.probed) // 2  # a newer ComfyUI calls some layers past their hooks
        claim = f"{label}: {len(seen)} of {len(self.probed)} layers probed; {worst} is off by {errors[worst]:.2%}"
        require(is_whole and not wrong and bool(result.isfinite().all()), claim)
        return result


def unload() -> None:
    host.unload_all_models()
    fake_gpu.after_node()
    host.soft_empty_cache()


def check_resident(subject: Subject) -> None:
    for compute, with_lora in (("auto", False), ("auto", True), ("exact", False), ("exact", True)):
        label = f"{subject.case.family} in {subject.case.dtype}, {compute}{' with a LoRA' * with_lora}"
        model = subject.load(compute, with_lora)
        subject.checked_sample(model, compute, with_lora, label)
        seconds = meters.seconds({label: partial(subject.sample, model)}, DEVICE, 2)[label]
        print(f"    {seconds / STEPS:.3f} s a step", flush=True)
        unload()


def check_scratch(tokens: int, shape: tuple[int, int]) -> None:
    weight = contestants.random_weight(FORMATS["Q4_K"], *shape, DEVICE)
    x = torch.ones(tokens, shape[1], dtype=torch.float16, device=DEVICE)
    linear = partial(routes.linear, x, weight, fast=True)
    result_bytes = linear().nbytes  # this call also compiles
    scratch = meters.peak_bytes(linear, DEVICE) - result_bytes
    told = gpu.scratch_bytes(memory_needs.TOKENS, shape, x.dtype, True)
    require(
        scratch <= told < 400 << 20, f"{tokens} tokens by {shape}: {scratch >> 20} MiB of scratch; told {told >> 20}"
    )


@contextlib.contextmanager
def dynamic_vram(budget: int | None, activations: int) -> Iterator[None]:
    """With room for `budget` bytes of weights, or for all. Without a GPU, the device is the simulated one."""
    if DEVICE.type == "cuda":
        room = contextlib.nullcontext() if budget is None else streaming.capped(DEVICE, budget, activations)
    else:
        room = fake_gpu.device(dynamic=True, budget=1 << 30 if budget is None else budget)
    with room:
        yield
        unload()


def peak_activations(work: Callable[[], Tensor]) -> tuple[Tensor, int]:
    if DEVICE.type != "cuda":
        return work(), 0
    torch.cuda.reset_peak_memory_stats(DEVICE)
    return work(), torch.cuda.max_memory_allocated(DEVICE)


def check_streamed(subject: Subject) -> None:
    size = subject.path.stat().st_size
    for with_lora in (False, True):
        label = f"DynamicVRAM{' with a LoRA' * with_lora}"
        with dynamic_vram(None, 0):
            model = subject.load("auto", with_lora)
            resident, activations = peak_activations(partial(subject.checked_sample, model, "auto", with_lora, label))
        with dynamic_vram(size // 4, activations):
            model = subject.load("auto", with_lora)
            streamed = subject.checked_sample(model, "auto", with_lora, f"{label}, under a cap")
            share = streaming.not_resident(model) / size
            require(share > 0.25, f"{share:.0%} of the model was streamed")
            error = tiny_models.relative_error(streamed, resident)
            require(torch.equal(streamed, resident), f"the result is {error:.1e} away from the resident model's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["flux", "wan", "streamed"])
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU gets through in seconds")
    parser.add_argument("--allocator", help="the one that torch must be using on a GPU, such as cudaMallocAsync")
    parser.add_argument("--with-aimdo", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.check == "streamed" and DEVICE.type == "cuda":
        if not options.with_aimdo:
            raise SystemExit(
                real_gpu.run_with_aimdo("comfy_nibble.benchmarks.full_size", *sys.argv[1:], "--with-aimdo")
            )
        real_gpu.turn_on_dynamic_vram()
    print(meters.describe(DEVICE), checkup.routes_in_use(DEVICE), flush=True)
    if options.allocator and DEVICE.type == "cuda":
        require(torch.cuda.get_allocator_backend() == options.allocator, f"the allocator is {options.allocator}")
    case = (TINY if options.tiny else FULL)["wan" if options.check == "wan" else "flux"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
        subject = Subject(Path(folder, "model.gguf"), case)
        (check_streamed if options.check == "streamed" else check_resident)(subject)
        if options.check == "wan":  # its widest layers, for 81 frames at 720p
            tokens, narrow, wide = (64, 1024, 2048) if options.tiny else (75_600, 5120, 13_824)
            check_scratch(tokens, (wide, narrow))
            check_scratch(tokens, (narrow, wide))


if __name__ == "__main__":
    main()
