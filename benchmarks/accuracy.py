"""How much the 8-bit route adds to a quantized model's output error, on trained weights and real activations.

Each model's Linear layers are quantized, and its output is compared with the unquantized model's.
"""

import argparse
import contextlib
import pydoc_data.topics
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_nibble.benchmarks.targets import at_most
from comfy_nibble.commands import comfyui
from comfy_nibble.commands.layer_bench.contestants import noise
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.encode import encode
from comfy_nibble.kernels.formats import FORMATS, Packed
from comfy_nibble.ops.compute import wants_fast

Subject = tuple[torch.nn.Module, Callable[[], Tensor]]  # a model, and its output for fixed inputs
MIXES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
RAISED = r"\.(v|to_v|v_proj|value|wo|fc2|mlp\.2|img_mlp\.2|txt_mlp\.2|\d+\.output\.dense)$"  # Q6_K in a mix


def pictures() -> Tensor:
    from comfy_nibble.tests.support import ddpm

    drawn: Tensor = ddpm.draw(ddpm.model(ddpm.state_dict()), count=8, steps=8)
    return drawn.clamp(-1, 1)


def flan_t5() -> Subject:
    """Its feed-forward activations have outliers beyond the range of float16."""
    from transformers import AutoTokenizer, T5EncoderModel

    model = T5EncoderModel.from_pretrained("google/flan-t5-base")
    texts = [text for text in pydoc_data.topics.topics.values() if len(text) > 1000][:8]  # English that Python ships
    ids = AutoTokenizer.from_pretrained("google/flan-t5-base")(
        texts, truncation=True, max_length=77, return_tensors="pt"
    )
    return model, lambda: model(**ids).last_hidden_state


def vit() -> Subject:
    from transformers import ViTModel

    model = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)
    images = torch.nn.functional.interpolate(pictures()[:3], 224, mode="bicubic")
    return model, lambda: model(images).last_hidden_state


def ddpm_cifar() -> Subject:
    from comfy_nibble.tests.support import ddpm

    model = ddpm.published()
    times = torch.arange(50, 1000, 120)
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[times].view(-1, 1, 1, 1)
    noisy = kept.sqrt() * pictures() + (1 - kept).sqrt() * noise(8, 3, 32, 32, seed=3)
    return model, lambda: model(noisy, times).sample


def demo() -> Subject:
    import comfy.sd

    from comfy_nibble.demo import WEIGHTS
    from comfy_nibble.demo import model as toy
    from comfy_nibble.tests.support import tiny_models

    patcher = comfy.sd.load_diffusion_model(str(WEIGHTS))
    calls = []
    model = patcher.model.diffusion_model
    with model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True):
        for seed, subject in enumerate(toy.SUBJECTS[:3]):
            tiny_models.sample(patcher, toy.conditioning(subject), toy.latent(), seed, steps=6)
    return model, lambda: torch.cat([model(*args, **kwargs) for args, kwargs in calls])


def outliers_in_float16() -> Subject:
    """One Gaussian layer, with 8 input channels 50 times the rest and close to float16's largest number."""
    model = torch.nn.Sequential(torch.nn.Linear(3072, 1024, bias=False))
    model.load_state_dict({"0.weight": noise(1024, 3072) / 200})
    x = noise(512, 3072, seed=2)
    x[:, ::384] *= 50
    x *= 60000 / x.abs().max()
    return model.half(), lambda: model(x.half()).float()


SUBJECTS = {f.__name__: f for f in (demo, ddpm_cifar, flan_t5, vit, outliers_in_float16)}


def quantized_layers(model: torch.nn.Module, preset: str) -> dict[Any, Packed]:
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features % 256 == 0 and re.search(r"\d", name):
            fmt = FORMATS["Q6_K" if preset in MIXES and re.search(RAISED, name) else MIXES.get(preset, preset)]
            found[layer] = Packed(fmt, encode(layer.weight, fmt))
    return found


@contextlib.contextmanager
def routed(weights: dict[Any, Packed], fast: bool) -> Iterator[None]:
    for layer, weight in weights.items():
        layer.forward = partial(routes.linear, weight=weight, bias=layer.bias, fast=fast)
    yield
    for layer in weights:
        del layer.forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--presets", nargs="+", default="Q3_K Q4_0 Q4_K Q4_K_M Q5_0 Q5_K Q5_K_M Q6_K Q8_0".split())
    options = parser.parse_args()
    comfyui.make_importable()
    for name in options.models:
        with torch.inference_mode():
            model, output = SUBJECTS[name]()
            expected = output()
            for preset in options.presets:
                weights = quantized_layers(model, preset)
                errors = []
                for fast in (False, True):
                    with routed(weights, fast):
                        errors.append(float((output() - expected).norm() / expected.norm()))
                auto = wants_fast("auto", [(w.format, layer.weight.numel()) for layer, w in weights.items()])
                ratio = at_most(errors[1] / errors[0], 1.05 if auto else None, digits=3)
                chosen = "fast" if auto else "exact"
                print(
                    f"{name:20}{preset:7} exact errs {errors[0]:6.2%}; auto is {chosen:5}; fast errs {ratio}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
