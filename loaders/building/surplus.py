"""Which of the weights that a built model left unused mean that the file holds another model. Needs no ComfyUI.

Published files carry spare tensors, such as a loss network or a head for training. Blocks are never spare.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files.model_file import listed

_MEMBER = re.compile(r"(?:^|(?<=\.))(?:block)?\d+\.")
_IN_A_MAIN_BLOCK = re.compile(r"\w*(blocks|layers|refiner)\.(block)?\d+\.[^.]+\.")
# Merges leave these in blocks: a LoRA's halves, and in Wan 2.2 the image attention of Wan 2.1.
_STRAY = re.compile(r"[._]lora[._]|\.cross_attn\.[kv]_img\.")


def is_layer_weight(name: str, tensor: object) -> bool:
    """A Linear's or a convolution's, and not a stand-in for detection."""
    return name.endswith(".weight") and isinstance(tensor, Tensor) and tensor.ndim > 1 and not tensor.is_meta


def refuse(path: Path, unused: Collection[str], used: Iterable[str]) -> None:
    """`unused` and `used` are names of weights, in one spelling."""
    candidates = [name for name in unused if not _STRAY.search(name)]
    if not candidates:
        return
    built = {place for name in used for place in _places(name)}
    stacks = {stack for stack, _ in built}

    def is_past_a_stack(name: str) -> bool:
        return any(stack in stacks and (stack, member) not in built for stack, member in _places(name))

    if names := [name for name in candidates if is_past_a_stack(name) or _IN_A_MAIN_BLOCK.match(name)]:
        raise ModelFileError(
            path,
            f"has {len(names):,} layers that the model which this ComfyUI builds from it has no place for: "
            f"{listed(names)}. It is a larger or another variant. Update ComfyUI, or use the node pack that it was "
            "made for.",
        )


def _places(name: str) -> Iterator[tuple[str, str]]:
    """Each numbered sequence that the weight lies in, with its member."""
    return ((name[: match.start()], match[0]) for match in _MEMBER.finditer(name))
