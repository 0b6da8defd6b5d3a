"""What we add to ComfyUI's language models: logits from the stored table, and refusals for parts that are absent."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from comfy.text_encoders.llama import BaseGenerate, BaseQwen3
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.ops import weights

if TYPE_CHECKING:
    Host = Any
else:
    Host = object


class Logits(Host):
    """ComfyUI's own decodes the whole table for each token, unless it is unpatched and of the activations' dtype."""

    def logits(self, x: Tensor) -> Any:
        if "text" in self.nibble_refusals:
            raise NibbleError(self.nibble_refusals["text"])
        last, table = x[:, -1:], self.model.embed_tokens
        if hasattr(self.model, "lm_head"):
            return self.model.lm_head(last)
        if not table.is_stored or table.must_merge():
            return super().logits(x)
        with table.fetched(last) as (weight, _):
            logits = weights.multiply(last, weight, None, self.model.layers[0].mlp.down_proj.fast)
        for branch in table.branches:
            branch.add(logits, last)
        return logits


class Guarded(Host):
    """ComfyUI would run a tower that nothing filled, or leave the image out without a word."""

    nibble_refusals: dict[str, str]  # by what cannot be taken ("image", "audio") or made ("text")
    nibble_search: Callable[[], None]

    def preprocess_embed(self, embed: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if embed["type"] in self.nibble_refusals:
            raise NibbleError(self.nibble_refusals[embed["type"]])
        inherited = getattr(super(), "preprocess_embed", None)
        return inherited(embed, *args, **kwargs) if inherited else (None, None)

    def sample_token(self, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not logits.max().isfinite():
            self.nibble_search()
        return super().sample_token(logits, *args, **kwargs)


@functools.cache
def _before(host: type) -> type:
    return type(host.__name__, (Logits, host), {})


def equip(transformer: Module, refusals: dict[str, str], search: Callable[[], None]) -> None:
    """Our logits go just above ComfyUI's, so that a model that adjusts them, as Gemma 4 does, still can."""
    own = type(transformer)
    logits = [_before(host) for host in own.__mro__ if host in (BaseQwen3, BaseGenerate)][:1]
    transformer.__class__ = type(own.__name__, (Guarded, own, *logits), {})
    vars(transformer).update(nibble_refusals=refusals, nibble_search=search)
