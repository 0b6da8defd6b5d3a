"""Building a CLIP, from text encoder files or from a checkpoint."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy.text_encoders.hidream import HiDreamTEModel
from comfy.text_encoders.llama import Llama2_
from torch import Tensor
from torch.nn import Module

from comfy_nibble.kernels.formats import FLOATS
from comfy_nibble.loaders.building.lazy_decoding import Carrier
from comfy_nibble.loaders.building.tracking import Tracking
from comfy_nibble.loaders.files.model_file import ModelFile
from comfy_nibble.loaders.text import conventions, language_models, mistral, tokenizers
from comfy_nibble.ops import arranged
from comfy_nibble.ops.modules import layers

SPARE_ROWS = 1024  # vocabularies of one model differ by their padding and a few added tokens, never by more
# Only CLIP-G's projection is always used. SD 2 stops at the layer before its last, which diffusers' files leave out.
OPTIONAL = r"logit_scale$|^(?!clip_g\.).*text_projection\.weight$|^clip_h\..*\.layers\.23\."
TOWERS = {"image": ("visual", "vision_model", "multi_modal_projector"), "audio": ("audio_model", "audio_projector")}


def _fill(wrapper: Any, file: ModelFile) -> None:
    """`wrapper` is ComfyUI's SDTokenizer. The whole JSON is written only if the encoder is saved."""
    tokenizer = wrapper.tokenizer.tokenizer
    wrapper.inv_vocab.update(enumerate(tokenizers.fill(tokenizer, file)))
    wrapper.state_dict = functools.partial(tokenizers.saved, tokenizer)


class TextLoading(Tracking):
    _vocabulary_in: ModelFile | None = None  # if ComfyUI was given a tokenizer that is still empty

    def text_options(self) -> dict[str, Any]:
        """Encoders compute in float32. Any other dtype would only round a GGUF's norms, and decode its blocks."""
        has_blocks = any(file.container == "GGUF" for file in self._files)
        # A string equals no torch.device, so ComfyUI does not load the CLIP at once and fill absent parts with zeros.
        options = self.options(text_encoder=True) | {"initial_device": "cpu"}
        return options | ({"dtype": torch.float32} if has_blocks else {})

    def tokenizer(self, file: ModelFile, key: str) -> Tensor:
        if key == "tokenizer_json":
            self._vocabulary_in = file
        return tokenizers.rebuilt(file, key)

    def offer(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if any(name.endswith("tekken_model") for name in state_dict):
            self.enter_context(mistral.converter_for_comfyui())
        return super().offer(state_dict)

    def adapted(self, module: Any, key: str, tensor: Tensor) -> Tensor:
        """ComfyUI has one size of vocabulary for each class. A table with a few rows more or fewer stays mapped."""
        is_table = isinstance(module, layers.Embedding) and len(module.weight) > layers.POSITIONS
        if not (is_table or key.endswith("lm_head.weight")) or tensor.ndim != 2:
            return tensor
        rows, table = len(module.weight), tensor.content() if isinstance(tensor, Carrier) else tensor
        if not 0 < abs(rows - len(table)) <= SPARE_ROWS or tensor.dtype not in FLOATS.values():
            return tensor
        table = conventions.as_blocks(table)
        fitted: Tensor = table[:rows] if rows < len(table) else arranged.of([table], arranged.Pad(rows - len(table)))
        return fitted

    def finish_clip(self, clip: Any, reload: Callable[..., Any], about_towers: str = "") -> None:
        """`about_towers` is added to the refusal of an image."""
        if self._vocabulary_in:
            _fill(getattr(clip.tokenizer, clip.tokenizer.clip), self._vocabulary_in)
        for wrapper in list(clip.cond_stage_model.modules()):
            transformer = wrapper._modules.get("transformer")
            if transformer is not None:
                language_models.equip(transformer, self._remove_absent(transformer, about_towers), self.searcher())
                self.watch(transformer)
                self._forget_later_blocks(transformer)
        projects_clip_l = isinstance(clip.cond_stage_model, HiDreamTEModel)
        self.finish(clip.patcher, reload, r"logit_scale$" if projects_clip_l else OPTIONAL)

    def _forget_later_blocks(self, transformer: Module) -> None:
        """An encoder that reads a middle layer is built without the later blocks and the final norm."""
        for model in transformer.modules():
            if isinstance(model, Llama2_) and model.norm is None:
                self._unplaced.pop(model.layers, None)

    def _remove_absent(self, transformer: Any, about_towers: str) -> dict[str, str]:
        """A file may leave out a whole part that prompts do not need. Returns what then has to be refused, and why."""
        refusals, model = {}, getattr(transformer, "model", None)
        for medium, names in TOWERS.items():
            parts = [name for name in names if name in transformer._modules]
            if not any(self.supplied_any(transformer._modules[name]) for name in parts):
                for name in parts:
                    setattr(transformer, name, None)
                tower = "vision" if medium == "image" else medium
                refusals[medium] = (
                    f"{self.path} was loaded without its {tower} tower, so it cannot encode the {medium}. Download the "
                    f"model's mmproj file into the same folder, or choose it as mmproj. {about_towers}".strip()
                )
        if model is None:
            return refusals
        if hasattr(model, "lm_head") and not self.supplied_any(model.lm_head):
            del model.lm_head
            refusals["text"] = f"{self.path} has no output layer (lm_head), so it cannot write text. Use a whole file."
        if shared := getattr(getattr(model, "config", None), "num_kv_shared_layers", 0):
            for attention in (layer.self_attn for layer in model.layers[-shared:]):  # they reuse earlier layers' keys
                for name in ("k_proj", "v_proj", "k_norm"):
                    if getattr(attention, name) is not None and not self.supplied_any(getattr(attention, name)):
                        setattr(attention, name, None)
        return refusals
