"""The `compute` option: whether a model's GGML layers multiply in 8 bits."""

from collections.abc import Iterable

from comfy_nibble.kernels.formats import Format

CHOICES = ("auto", "exact", "fast")

# Rotated INT8 adds up to 1.25% of error in quadrature, which is 5% more than a file's own error at 3.9%. The margin
# is for trained models, whose outliers and sensitive layers bend that sum: see benchmarks/accuracy.py.
LEAST_ERROR_FOR_FAST = 0.045


def typical_error(fmt: Format) -> float:
    """Relative RMS error of the best encoders at this size: 7.1% for Q4_K, halving with each further bit."""
    return float(1.6 * 2 ** (-8 * fmt.block_bytes / fmt.block_weights))


def wants_fast(compute: str, weights: Iterable[tuple[Format, int]]) -> bool:
    """`weights` are the format and the number of weights of each GGML Linear in the model."""
    if compute != "auto":
        return compute == "fast"
    return sum(count * (typical_error(fmt) ** 2 - LEAST_ERROR_FOR_FAST**2) for fmt, count in weights) > 0
