"""Every way of patching a model, one after another."""

import comfy.hooks
import comfy.model_management
import comfy.sample
import comfy.sd

from comfy_nibble.tests.support import tiny_models
from comfy_nibble.tests.support.host_models import MERGED, MLP, PATCHES, PLAIN, QKV, SIZES, lora, noise, patched, sample


def scheduled(file):
    hooks, keyframes = comfy.hooks.create_hook_lora(file, 0.7, 0), comfy.hooks.HookKeyframeGroup()
    for start, strength in ((0.0, 1.0), (0.3, 0.0), (0.6, 0.5)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(keyframes)
    return hooks


def two_prompts(model):
    positive, negative = (tiny_models.conditioning("flux", seed, 3, **SIZES) for seed in (0, 1))
    positive[0][1]["hooks"] = comfy.hooks.create_hook_lora(PLAIN, 0.7, 0)
    negative[0][1]["hooks"] = comfy.hooks.create_hook_lora(MERGED["diff"][1], 0.7, 0)
    start = noise(1, 16, 4, 4, scale=1)
    return comfy.sample.sample(model, start, 2, 2.0, "euler", "simple", positive, negative, start, disable_pbar=True)


def actions(load):
    """What a user does, in one sitting, so that each result also shows that the one before left no trace."""
    model = load()
    yield "no patch", sample(model)
    for name, files in PATCHES.items():
        yield name, sample(patched(model, *files))
    with_lora = patched(model, PLAIN)
    yield "another strength", sample(patched(model, PLAIN, strength=-0.5))
    sample(with_lora)
    with_lora.partially_unload(with_lora.offload_device, 300_000)  # as when a VAE needs the room
    yield "after a partial unload", with_lora.get_model_object(QKV)(noise(2, 128))
    comfy.model_management.unload_all_models()
    yield "after a reload", sample(with_lora)
    yield "bypass LoRA", sample(comfy.sd.load_bypass_lora_for_models(with_lora, None, PLAIN, 0.5, 0)[0])
    wrapped = with_lora.clone()
    wrapped.add_weight_wrapper(f"{QKV}.weight", lambda weight: weight * 0.5)
    yield "weight wrapper", sample(wrapped)
    yield "hook LoRA", sample(with_lora, hooks=comfy.hooks.create_hook_lora(lora(QKV, 384, 128, 2), 0.7, 0))
    yield "hook removed", sample(with_lora)
    yield "hook schedule", sample(model, 4, hooks=scheduled(PLAIN))
    yield "two hook groups", two_prompts(model)
    target = {f"{MLP}.weight": noise(512, 128)}
    yield "model as a hook", sample(model, hooks=comfy.hooks.create_hook_model_as_lora(target, None, 0.6, 0))
    yield "everything removed", sample(model)
