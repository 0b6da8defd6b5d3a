"""A damaged scale shows only in the result. When a result is not finite, the files are searched for the cause."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from comfy_nibble.loaders.building.finite_outputs import FiniteOutputs
from comfy_nibble.loaders.files import damage, dialects
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor
from comfy_nibble.loaders.files.opening import open_model_file
from comfy_nibble.loaders.identity import Identity
from comfy_nibble.ops.host.types import Executor, ModelPatcher

Suspects = Callable[[ModelFile], dict[str, StoredTensor]]  # which of a file's tensors to search


class NanGuard:
    """It raises, and names the damaged tensor. A search that found nothing is not repeated."""

    def __init__(self, files: Sequence[Identity]) -> None:
        self._files = files
        self._passed: set[Suspects] = set()
        self._has_watched_layers = False

    def watch_steps(self, patcher: ModelPatcher) -> None:
        """Of a diffusion model."""
        patcher.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "nibble", self._step)

    def watch_outputs(self, module: Module) -> None:
        """Of a text encoder or a ControlNet."""
        module.register_forward_hook(self._after_forward)

    def check(self, result: Tensor) -> None:
        if not result.isfinite().all():
            self._search(_all_tensors)

    def _step(self, executor: Executor, *args: Any, **kwargs: Any) -> Tensor:
        patcher = executor.class_obj.model_patcher
        step = partial(executor, *args, **kwargs)
        # In float16, ComfyUI's blocks turn NaN into 0 to survive overflow, so a finite result proves nothing.
        hides_nan = patcher.model.get_dtype_inference() is torch.float16
        result: Tensor = self._watching_layers(patcher, step) if hides_nan and not self._has_watched_layers else step()
        if not result.isfinite().all():
            self._search(dialects.diffusion_tensors)
        return result

    def _watching_layers(self, patcher: ModelPatcher, step: Callable[[], Tensor]) -> Tensor:
        """Only the weights that the step does not vouch for are read, since the file may have left the RAM."""
        with FiniteOutputs(patcher.model.diffusion_model, patcher.load_device) as outputs:
            result = step()
        self._search(partial(_blocks_other_than, outputs.sound_weights()))
        self._has_watched_layers = True
        return result

    def _after_forward(self, module: Module, inputs: object, result: object) -> None:
        outputs = result[:2] if isinstance(result, tuple) else result  # a third is a cache, partly unwritten
        are_finite = [output.isfinite().all() for output in tree_leaves(outputs) if isinstance(output, Tensor)]
        if not torch.stack(are_finite).all():  # one wait for the device, however many outputs there are
            self._search(_all_tensors)

    def _search(self, suspects: Suspects) -> None:
        if suspects in self._passed:
            return
        for identity in self._files:
            if identity.is_current():  # a file that was replaced says nothing about our weights
                file = open_model_file(identity.path)
                damage.refuse_non_finite(replace(file, tensors=suspects(file)))
        self._passed.add(suspects)


def _all_tensors(file: ModelFile) -> dict[str, StoredTensor]:
    return file.tensors


def _blocks_other_than(names: Collection[str], file: ModelFile) -> dict[str, StoredTensor]:
    tensors = dialects.diffusion_tensors(file)
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype is None and name not in names}
