"""Calibration sees a layer that ComfyUI multiplies by without calling it."""

import comfy.ldm.flux.layers
import comfy.ops
import comfy.sd
import pytest
import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize.calibration import sampling
from comfy_nibble.tests.support import host_models
from comfy_nibble.tests.support.calibrating import small_run

as_in_a_node = host_models.as_in_a_node
DOWN = "double_blocks.0.img_mlp.2.weight"


class FusingMlp(torch.nn.Sequential):
    """As Wan's and LTX's are in later versions."""

    def forward(self, x):
        return comfy.ops.linear_input_act(self[2], self[0](x), "gelu_tanh")


@pytest.mark.parametrize("load", [load_model, comfy.sd.load_diffusion_model], ids=["ours", "comfyui"])
def test_a_fused_int8_layer_is_recorded_as_an_unfused_one_is(tmp_path, load):
    path = tmp_path / "int8.safetensors"
    host_models.write_native(path, host_models.flux_weights(), "int8_tensorwise")
    model = load(str(path))
    fused = comfy.ops.linear_input_act
    expected = sampling.calibrate(model, small_run(1)).layers[DOWN]

    model.model.diffusion_model.double_blocks[0].img_mlp.__class__ = FusingMlp
    found = sampling.calibrate(model, small_run(1)).layers[DOWN]

    torch.testing.assert_close(found.sums, expected.sums)
    assert comfy.ops.linear_input_act is fused
