"""The `compute` option: whether a model's GGML layers multiply in 8 bits."""

from collections.abc import Iterable

from comfy_nibble.kernels.formats import Format

CHOICES = ("auto", "exact", "fast")


def wants_fast(compute: str, weights: Iterable[tuple[Format, int]]) -> bool:
    """`weights` are the format and the number of weights of each GGML Linear in the model."""
    return compute == "fast"
