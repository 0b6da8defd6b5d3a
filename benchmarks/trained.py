"""Small trained models, each with inputs to calibrate on and others to be judged by. Needs ComfyUI."""

import functools
import pydoc_data.topics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.sd
import torch
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor

from comfy_nibble.demo import WEIGHTS
from comfy_nibble.demo import model as toy
from comfy_nibble.ops.host.attention import OVERRIDE
from comfy_nibble.quantize.calibration.runs import SamplerRun

ModelCall = Callable[[], Tensor]


@dataclass
class Trained:
    """Its attention goes through torch's `scaled_dot_product_attention`."""

    model: torch.nn.Module
    calibrating: list[ModelCall]
    held_out: list[list[ModelCall]]  # by run


def sampled(patcher: Any, calibrating: Sequence[SamplerRun], held_out: Sequence[SamplerRun]) -> Trained:
    """The calls are the steps along the unquantized model's paths."""
    model = patcher.model.diffusion_model
    options = patcher.model_options["transformer_options"]
    options[OVERRIDE] = lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)

    def steps(run: SamplerRun) -> list[ModelCall]:
        calls: list[ModelCall] = []

        def note(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            calls.append(partial(model, *args, **kwargs))

        with model.register_forward_pre_hook(note, with_kwargs=True):
            run.sample(patcher, lambda step, x, sigma, own, predict: own())
        return calls

    return Trained(model, [call for run in calibrating for call in steps(run)], list(map(steps, held_out)))


def demo(blocks: int) -> Trained:
    runs = [
        SamplerRun(toy.conditioning(name), {"samples": toy.latent(2)}, seed, 8)
        for seed, name in enumerate(toy.SUBJECTS)
    ]
    held_out = [replace(run, seed=100 + run.seed, steps=7) for run in runs[3:]]
    return sampled(comfy.sd.load_diffusion_model(str(WEIGHTS)), runs[:4], held_out)


@functools.cache
def _wan_runs() -> tuple[list[SamplerRun], list[SamplerRun]]:
    from comfy_nibble.benchmarks import tiny_wan

    clip = tiny_wan.clip()
    return tiny_wan.calibrating_runs(clip, 6), tiny_wan.held_out_runs(clip, 4)


def tiny_wan(blocks: int) -> Trained:
    from comfy_nibble.benchmarks.tiny_wan import weights

    return sampled(comfy.sd.load_diffusion_model(str(weights())), *_wan_runs())


def _encoder(model: Any, calibrating: Tensor, held_out: Tensor, runs: int = 2) -> Trained:
    """Each held-out batch is a run of one call, as a prompt is."""

    def output(inputs: Tensor) -> Any:
        return model(inputs).last_hidden_state

    judged: list[list[ModelCall]] = [[partial(output, batch)] for batch in held_out.chunk(runs)]
    return Trained(model, [partial(output, batch) for batch in calibrating.split(2)], judged)


def _help_topics(name: str, tokens: int) -> Tensor:
    """English that Python ships, in this model's tokens."""
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()  # it would list the blocks that are left out
    texts = [text for text in pydoc_data.topics.topics.values() if len(text) > 1000]
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids: Tensor = tokenizer(texts, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    return ids


def flan_t5(blocks: int) -> Trained:
    """Its feed-forward activations have outliers beyond the range of float16."""
    from transformers import T5EncoderModel

    name = "google/flan-t5-base"
    ids = _help_topics(name, 96)
    return _encoder(T5EncoderModel.from_pretrained(name, num_layers=blocks), ids[6:38], ids[:6])


def bert(blocks: int) -> Trained:
    from transformers import BertModel

    name = "google-bert/bert-base-uncased"
    ids = _help_topics(name, 96)
    model = BertModel.from_pretrained(name, add_pooling_layer=False, num_hidden_layers=blocks)
    return _encoder(model, ids[6:38], ids[:6])


def short_prompts(blocks: int) -> Trained:
    """SmolLM2, on one prompt of 20 tokens at a time. As in a text encoder, its attention is not ours."""
    from transformers import AutoModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = _help_topics(name, 96)
    model = AutoModel.from_pretrained(name, num_hidden_layers=blocks, attn_implementation="eager").float()
    return _encoder(model, ids[12:44], ids[:12, :20], runs=12)


@functools.cache
def _pictures() -> Tensor:
    from comfy_nibble.tests.support import ddpm

    drawn = ddpm.draw(ddpm.model(ddpm.state_dict()), count=10, steps=4).clamp(-1, 1)
    pictures: Tensor = torch.nn.functional.interpolate(drawn, 224, mode="bicubic")
    return pictures


def _on_pictures(model: Any) -> Trained:
    held_out, calibrating = _pictures().tensor_split([2])
    return _encoder(model, torch.cat((calibrating, calibrating.flip(-1))), held_out)


def vit(blocks: int) -> Trained:
    from transformers import ViTModel, logging

    logging.set_verbosity_error()
    name = "google/vit-base-patch16-224"
    return _on_pictures(ViTModel.from_pretrained(name, add_pooling_layer=False, num_hidden_layers=blocks))


def dinov2(blocks: int) -> Trained:
    from transformers import Dinov2Model, logging

    logging.set_verbosity_error()
    return _on_pictures(Dinov2Model.from_pretrained("facebook/dinov2-small", num_hidden_layers=blocks))


# Each takes the blocks of an encoder.
MODELS = {build.__name__: build for build in (demo, tiny_wan, flan_t5, vit, bert, short_prompts, dinov2)}
