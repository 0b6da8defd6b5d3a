"""A layer that gets a new weight keeps nothing of the old one."""

import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

from comfy_nibble.ops import weights
from comfy_nibble.ops.modules import layers
from comfy_nibble.tests.support.host_models import assert_same, noise


def in_nvfp4(values):
    """A layer's state dict, and the values that it holds."""
    packed = QuantizedTensor.from_float(values, QUANT_ALGOS["nvfp4"]["comfy_tensor_layout"])
    marker = weights.marker_tensor({"format": "nvfp4", "full_precision_matrix_mult": True})
    return packed.state_dict("weight") | {"comfy_quant": marker}, packed.dequantize()


@torch.inference_mode()
def test_a_new_weight_is_not_smoothed_by_the_old_ones_scale():
    x = noise(3, 256)
    smoothing = noise(256, scale=1).exp()
    layer = layers.Linear(256, 128, bias=False)

    old, old_values = in_nvfp4(noise(128, 256))
    layer.load_state_dict(old | {"pre_quant_scale": smoothing}, strict=False)
    assert_same(layer(x), (x * smoothing) @ old_values.T)

    new, new_values = in_nvfp4(-noise(128, 256))
    layer.load_state_dict(new, strict=False)
    assert_same(layer(x), x @ new_values.T)
