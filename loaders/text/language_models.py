"""What we add to ComfyUI's language models: logits from the packed table, and refusals for parts that are absent."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.building.nan_guard import NanGuard
from comfy_nibble.ops import weights
from comfy_nibble.ops.modules import layers

TEXT = "text"


@dataclass(frozen=True)
class LanguageModelSupervisor:
    """For `text_encoders.supervise`."""

    refusals: dict[str, str]  # by what cannot be taken ("image", "audio") or made (TEXT)
    nan_guard: NanGuard

    def before_embedding(self, medium: str) -> None:
        """ComfyUI would run a tower that nothing filled, or leave the image out without a word."""
        self._require(medium)

    def before_sampling(self, logits: Tensor) -> None:
        self.nan_guard.check(logits.max())

    def logits(self, last: Tensor, output_layer: Module | None, table: Module, block_layer: Module) -> Tensor | None:
        """ComfyUI's own decodes the whole table for each token, unless it is unpatched and of the input's dtype."""
        self._require(TEXT)
        if output_layer is not None:
            logits: Tensor = output_layer(last)
            return logits
        if not isinstance(table, layers.Embedding) or not table.is_packed or table.must_merge():
            return None
        in_8_bits = isinstance(block_layer, layers.Linear) and block_layer.fast
        with table.fetched(last) as (weight, _):
            logits = weights.multiply(last, weight, None, in_8_bits)
        for branch in table.branches:
            branch.add(logits, last)
        return logits

    def _require(self, ability: str) -> None:
        if ability in self.refusals:
            raise NibbleError(self.refusals[ability])
