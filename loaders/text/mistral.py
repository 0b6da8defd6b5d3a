"""ComfyUI 0.30 builds Mistral's tokenizer with a converter whose arguments transformers has since changed."""

import base64
import contextlib
import inspect
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from comfy_nibble.loaders.text.tokenizers import WORDS


def converter_if_needed(*state_dicts: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """For the time in which ComfyUI loads these."""
    has_tekken = any(name.endswith("tekken_model") for names in state_dicts for name in names)
    return converter_for_comfyui() if has_tekken else contextlib.nullcontext()


@contextlib.contextmanager
def converter_for_comfyui() -> Iterator[None]:
    """For a while, transformers' converter takes a vocabulary, as it used to, as well as a file.

    ComfyUI imports the converter at each call, and neither library has a hook to give it another.
    """
    try:
        from transformers.integrations import mistral
    except ImportError:  # an early transformers, where ComfyUI looks elsewhere
        yield
        return
    module: Any = mistral
    own = module.MistralConverter

    def converter(*args: Any, vocab: dict[Any, int] | None = None, **kwargs: Any) -> Any:
        if vocab is None:
            return own(*args, **kwargs)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tekken.json")
            path.write_text(_tekken(list(vocab), len(kwargs["additional_special_tokens"])))
            return own(str(path))

    module.MistralConverter = own if "vocab" in inspect.signature(own).parameters else converter
    try:
        yield
    finally:
        module.MistralConverter = own


def _tekken(tokens: list[Any], specials: int) -> str:
    """`tokens` are in the order of their ids: the special ones as text, then the others as bytes."""
    return json.dumps(
        {
            "config": {"pattern": WORDS["tekken"]},
            "special_tokens": [{"rank": n, "token_str": token} for n, token in enumerate(tokens[:specials])],
            "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in tokens[specials:]],
        }
    )
