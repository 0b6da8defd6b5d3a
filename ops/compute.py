"""The `compute` option: whether a model's GGML layers multiply in 8 bits."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from comfy_nibble.kernels.formats import Format

CHOICES = ("auto", "exact", "fast")

# Rotated INT8 adds up to 1.25% of error in quadrature, which is 5% more than a file's own error at 3.9%. The margin
# is for trained models, whose outliers and sensitive layers bend that sum: see benchmarks/accuracy.py.
LEAST_ERROR_FOR_FAST = 0.045
# Calibration lowers the error by more than these, and uses up that margin. With them `fast` ends where it was measured
# to pass the bound: see benchmarks/quality.py.
_WITH_FEEDBACK = 0.8
_WITH_MEASURED_TYPES = 0.45
SHARE_KEY = "nibble.error_share"


def typical_error(fmt: Format) -> float:
    """Relative RMS error of the best encoders at this size: 7.1% for Q4_K, halving with each further bit."""
    bits = 8 * fmt.block_bytes / fmt.block_weights
    wasted_bits = 0.5 if fmt.name == "Q4_1" else 0.0  # its wide scales make it no better than Q4_K
    return float(1.6 * 2 ** (wasted_bits - bits))


def calibrated_share(weights: Sequence[tuple[Format, int]], sized: bool) -> float:
    """Of the error that its types suggest, the share that `auto` counts on in a model made with error feedback."""
    if not sized:
        return _WITH_FEEDBACK
    # A size target puts the coarse types where they do little harm, so the error follows the mean of the bits.
    total = sum(count for _, count in weights)
    by_mean = math.exp(sum(count * math.log(typical_error(fmt)) for fmt, count in weights) / total)
    by_types = math.sqrt(sum(count * typical_error(fmt) ** 2 for fmt, count in weights) / total)
    return round(_WITH_MEASURED_TYPES * by_mean / by_types, 3)


def share_in(metadata: Mapping[str, object]) -> float:
    text = str(metadata.get(SHARE_KEY))
    return float(text) if re.fullmatch(r"0\.[0-9]+", text) else 1.0


def wants_fast(compute: str, weights: Iterable[tuple[Format, int]], share: float = 1.0) -> bool:
    """`weights` are the format and the number of weights of each GGML Linear in the model."""
    if compute != "auto":
        return compute == "fast"
    excess_variance = 0.0
    for fmt, count in weights:
        excess_variance += count * ((share * typical_error(fmt)) ** 2 - LEAST_ERROR_FOR_FAST**2)
    return excess_variance > 0
