"""A damaged scale shows only in the result. When a step is not finite, the file is searched for the cause."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from comfy_nibble.loaders.files import damage, dialects, open_model_file
from comfy_nibble.loaders.files.opening import fingerprint


def watch_steps(patcher: Any, fingerprints: dict[Path, Any]) -> None:
    """Makes the sampler's step raise and name the tensor. A search that found nothing is not repeated."""
    passed: set[bool] = set()

    def step(executor: Any, *args: Any, **kwargs: Any) -> Any:
        result = executor(*args, **kwargs)
        model, finite = executor.class_obj.inner_model, bool(result.isfinite().all())
        # In float16, ComfyUI's blocks turn NaN into 0 to survive overflow, so a finite result proves nothing.
        if finite not in passed and (not finite or model.get_dtype_inference() is torch.float16):
            for path, loaded in fingerprints.items():
                if fingerprint(path) == loaded:  # a file that was replaced says nothing about our weights
                    _search(path, only_blocks=finite)
            passed.add(finite)
        return result

    patcher.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "nibble", step)


def _search(path: Path, only_blocks: bool) -> None:
    file = open_model_file(path)
    tensors = {name: t for name, t in dialects.diffusion_tensors(file).items() if not (only_blocks and t.dtype)}
    damage.refuse_non_finite(replace(file, tensors=tensors))
