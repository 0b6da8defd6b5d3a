"""Whether `compute=auto` keeps its bound on trained models, how much work it does in 8 bits, and what measuring costs.

An error is that of the model's output against the unquantized model's, on inputs that no calibration saw. The files
come from the quantizer, and the choices from the code that a loaded model runs.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.overrides import TorchFunctionMode

from comfy_nibble import safety
from comfy_nibble.benchmarks import hardships
from comfy_nibble.benchmarks.chatter import silence_comfyui
from comfy_nibble.benchmarks.targets import at_least, at_most
from comfy_nibble.commands import comfyui
from comfy_nibble.kernels import attention
from comfy_nibble.loaders.files import kinds
from comfy_nibble.ops import compute, ggml, weights
from comfy_nibble.ops.auto import runs
from comfy_nibble.quantize import convert, families, presets, sources, tuning
from comfy_nibble.quantize.calibration.probes import Prober
from comfy_nibble.quantize.calibration.recorder import Recorder
from comfy_nibble.quantize.calibration.sums import Calibration
from comfy_nibble.quantize.encoding import Encoder, OutputTensor
from comfy_nibble.quantize.plans import Plan
from comfy_nibble.quantize.recipes import Recipe

if TYPE_CHECKING:
    from comfy_nibble.benchmarks.trained import Trained

BOUND = 1.05
TUNED_ON = ("demo", "tiny_wan", "flan_t5", "vit")
MODELS = (*TUNED_ON, "bert", "short_prompts", "dinov2")
FILES = ("plain", "calibrated", "sized")  # the last is calibrated, with the preset's size as its target
STEPS = 8


class Attending(TorchFunctionMode):
    """Each of torch's attentions gets the hardship, and then the route that `compute` gives it."""

    def __init__(self, hardship: str, compute: str = "exact") -> None:
        super().__init__()
        self.hardship = hardship
        self.compute = compute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        from comfy_nibble.ops.patcher import attending

        q, k, v = args
        call = hardships.of_attention(self.hardship, attention.Call(q, k, v, kwargs["attn_mask"], kwargs.get("scale")))
        return attention.attend(call, attending.takes_8_bits(self.compute, call, call.q.shape[1]))


@dataclass(eq=False)
class Quantized:
    """Stands for one of our Linear layers."""

    weight: Tensor
    fast: bool
    standing_run: runs.Run | None = None

    def multiply(self, bias: Tensor | None, x: Tensor) -> Tensor:
        return weights.multiply(x, self.weight, bias, runs.in_8_bits(self, x, self.weight))


@dataclass
class Result:
    error: float = 0.0
    shares: list[float] = field(default_factory=list)  # of each run's work, in 8 bits
    foreseen: list[float] = field(default_factory=list)  # each run's own estimate of its error over `exact`'s


def written(plan: Plan) -> dict[str, Tensor]:
    """The tensors that the file would hold in blocks, and the biases that were corrected for them."""

    def take(tensors: Iterator[OutputTensor]) -> None:
        for name, kind, shape, chunks in tensors:
            data = torch.cat([chunk.reshape(-1).view(torch.uint8) for chunk in chunks])
            found[name] = ggml.from_blocks(data, kind, shape)

    found: dict[str, Tensor] = {}
    encoder = Encoder(plan, lambda *_: None)
    for step in plan.steps:
        if step.type not in weights.NUMBERS or encoder.corrects(step):
            encoder.run(step, take)
    return found


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


class Trial:
    """One model under one hardship."""

    def __init__(self, trained: "Trained", hardship: str) -> None:
        self.trained = trained
        self.hardship = hardship
        hardships.give(hardship, trained.model, trained.calibrating[0])
        self.parameters = dict(trained.model.named_parameters())
        tensors = [replace(sources.of_tensor(key, value.data), inner=key) for key, value in self.parameters.items()]
        family = families.family_of(self.parameters, families.DIFFUSION)
        self.source = sources.Source(hardship, tensors, family, kinds.DIFFUSION_MODEL)
        with Attending(hardship):
            self.expected = torch.cat([call() for run in trained.held_out for call in run])
        self._calibrations: dict[bool, Calibration] = {}

    def calibration(self, is_probed: bool) -> Calibration:
        if is_probed not in self._calibrations:
            calls = self.trained.calibrating
            with Attending(self.hardship), Recorder(self.trained.model) as recorder:
                prober = Prober(self.trained.model, recorder)
                outputs = [call() for call in calls]
                for index in (1, 4, 6) if is_probed else ():
                    prober.probe(calls[index], outputs[index])
                self._calibrations[is_probed] = Calibration("recorded", prober.layers())
        return self._calibrations[is_probed]

    def plan(self, preset: str, kind: str) -> Plan:
        make = partial(tuning.make, self.source, presets.preset_named(preset))
        if kind == "sized":
            return make(Recipe(size=convert.file_size(make()) + 128), calibration=self.calibration(is_probed=True))
        return make(calibration=self.calibration(is_probed=False)) if kind == "calibrated" else make()

    def results(self, preset: str, kind: str) -> dict[str, Result]:
        """By `compute`."""
        plan = self.plan(preset, kind)
        tensors = written(plan)
        return {choice: self.result(tensors, choice, plan.error_share) for choice in compute.CHOICES}

    def error_of_cores_int8(self, keys: Iterable[str]) -> float:
        """With those of these weights that are a Linear's in ComfyUI's rotated INT8, by kitchen's own matmul."""
        with contextlib.ExitStack() as stack, Attending(self.hardship):
            for key in keys:
                layer = self.trained.model.get_submodule(key.rpartition(".")[0])
                if isinstance(layer, torch.nn.Linear):
                    options = {"per_channel": True, "convrot": layer.in_features % 256 == 0}
                    weight = QuantizedTensor.from_float(layer.weight.data, "TensorWiseINT8Layout", **options)
                    forward = partial(_linear, weight, layer.bias)
                    stack.enter_context(mock.patch.object(layer, "forward", forward))
            return self._error([call() for run in self.trained.held_out for call in run])

    def _error(self, outputs: list[Tensor]) -> float:
        return float((torch.cat(outputs) - self.expected).norm() / self.expected.norm())

    def result(self, tensors: dict[str, Tensor], choice: str, error_share: float) -> Result:
        result = Result()
        outputs = []
        with self._loaded(tensors, choice, error_share) as subject, Attending(self.hardship, choice):
            for calls in self.trained.held_out:
                run = runs.Run(subject, is_single_call=len(calls) == 1)
                for call in calls:
                    with run.call() if choice == "auto" else contextlib.nullcontext():
                        outputs.append(call())
                result.shares.append(run.share_of_work())
                result.foreseen.append(run.budget.error_ratio)
        result.error = self._error(outputs)
        return result

    @contextlib.contextmanager
    def _loaded(self, tensors: dict[str, Tensor], choice: str, error_share: float) -> Iterator[runs.Subject]:
        owners = {key: self.trained.model.get_submodule(key.rpartition(".")[0]) for key in tensors}
        matrices = {
            key: tensor
            for key, tensor in tensors.items()
            if tensor.ndim == 2 and isinstance(owners[key], torch.nn.Linear)
        }
        types = [(ggml.packed(tensor).format, tensor.numel()) for tensor in matrices.values()]
        route = compute.expected_route(choice, types, error_share)
        names: dict[runs.Layer, str] = {}
        with contextlib.ExitStack() as stack:
            for key, tensor in tensors.items():
                if key in matrices:
                    layer = Quantized(tensor, fast=route == "fast")
                    names[layer] = key
                    forward = partial(layer.multiply, self.parameters.get(key.removesuffix("weight") + "bias"))
                    stack.enter_context(mock.patch.object(owners[key], "forward", forward))
                else:
                    stack.callback(setattr, self.parameters[key], "data", self.parameters[key].data)
                    self.parameters[key].data = weights.decoded(tensor)
            yield runs.Subject(names, error_share, may_round_layers=route != "exact")


def show_bound(options: argparse.Namespace) -> None:
    from comfy_nibble.benchmarks import trained

    for name in options.models:
        for hardship in options.hardships:
            trial = Trial(trained.MODELS[name](options.blocks), hardship)
            for kind in options.files:
                for preset in options.presets:
                    found = trial.results(preset, kind)
                    exact, auto, fast = found["exact"], found["auto"], found["fast"]
                    print(
                        f"{name:14}{hardship:14}{kind:11}{preset:7}exact errs {exact.error:6.2%}; fast "
                        f"{fast.error / exact.error:.3f}x; auto {at_most(auto.error / exact.error, BOUND, digits=3)}, "
                        f"foresaw {statistics.mean(auto.foreseen):.3f}x, {statistics.mean(auto.shares):4.0%} in 8 bits",
                        flush=True,
                    )


def show_beside_int8(name: str, blocks: int) -> None:
    """The same layers are quantized on both sides. ComfyUI's attention is never in 8 bits, and that of `fast` is."""
    from comfy_nibble.benchmarks import trained

    trial = Trial(trained.MODELS[name](blocks), hardships.NAMES[0])
    plan = trial.plan("Q8_0", "plain")
    tensors = written(plan)
    exact, auto, fast = (trial.result(tensors, choice, plan.error_share).error for choice in ("exact", "auto", "fast"))
    with safety.paused(safety.Feature.ATTENTION):
        layers = trial.result(tensors, "fast", plan.error_share).error
    core = trial.error_of_cores_int8(tensors)
    print(
        f"{name:14}Q8_0: core's INT8 errs {core:.2%}; fast {at_most(fast / core, 1)} that, and its layers alone "
        f"{at_most(layers / core, 1)}; exact errs {exact:.2%}, and auto {at_most(auto / exact, BOUND, digits=3)} that",
        flush=True,
    )


def _two_steps(model: Any, sample: Callable[[Any], Tensor], rounds: int) -> tuple[float, float]:
    """The least seconds of a run's first step, and of its second."""
    seconds = []

    def timed(apply_model: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
        start = time.perf_counter()
        result = apply_model(call["input"], call["timestep"], **call["c"])
        float(result.flatten()[0])  # waits for the device
        seconds.append(time.perf_counter() - start)
        return result

    model.set_model_unet_function_wrapper(timed)
    for _ in range(1 + rounds):  # the first compiles the kernels
        sample(model)
    return min(seconds[2::2]), min(seconds[1::2])


def show_speed(options: argparse.Namespace, preset: str, path: Path) -> None:
    """On a Flux of full width with random weights. Measuring costs what a first step takes beyond a second."""
    from comfy_nibble.benchmarks import contest, step
    from comfy_nibble.loaders.model import load_model
    from comfy_nibble.tests.support import tiny_models

    sizes = step.SIZES["flux"]
    contest.write_model(path, "flux", sizes, preset)
    for name, tokens in itertools.product(options.dtypes, options.tokens):
        dtype = getattr(torch, name)
        text, side, _ = step.INPUTS[tokens]
        prompt = tiny_models.conditioning("flux", tokens=text, **sizes)
        sample = partial(tiny_models.sample, cond=prompt, empty=tiny_models.latent("flux", side), steps=2)
        auto, exact = (contest.computing_in(load_model(path, c, {"dtype": dtype}), dtype) for c in ("auto", "exact"))
        first, later = _two_steps(auto, sample, options.rounds)
        cost = at_most(100 * (first - later) / (STEPS * later), 3, "%")
        gain = at_least(min(_two_steps(exact, sample, 1)) / later, 1.7 if preset == "Q5_K" else None)
        print(f"flux {preset} {name}, {tokens} tokens: measuring is {cost} of {STEPS} steps; {gain} exact", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=TUNED_ON)
    parser.add_argument("--hardships", nargs="+", choices=hardships.NAMES, default=hardships.NAMES)
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES[:2])
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M", "Q5_K_M", "Q6_K"])
    parser.add_argument("--beside-int8", nargs="*", choices=MODELS, default=["demo", "flan_t5", "vit"])
    parser.add_argument("--blocks", type=int, default=4, help="of the 12 that T5 and ViT have")
    timing = parser.add_argument_group("timing")
    timing.add_argument("--timed", nargs="*", default=["Q5_K"], metavar="TYPE", help="GGML types, or Q4_K_M")
    timing.add_argument("--tokens", nargs="+", type=int, default=[1028], help="as in the step benchmark")
    timing.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    timing.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    comfyui.make_importable()
    silence_comfyui()
    with torch.no_grad():
        show_bound(options)
        for name in options.beside_int8:
            show_beside_int8(name, options.blocks)
    for preset in options.timed:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
            show_speed(options, preset, Path(folder, "flux.gguf"))


if __name__ == "__main__":
    main()
