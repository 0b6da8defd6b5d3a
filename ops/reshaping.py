"""Goes: see weights.py."""

from comfy_nibble.ops.weights import decoded as dense
from comfy_nibble.ops.weights import gathered, reshaped
from comfy_nibble.ops.weights import shape_fits as fits

__all__ = ["dense", "fits", "gathered", "reshaped"]
