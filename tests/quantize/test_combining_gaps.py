"""Where two things are combined, neither is lost: patches in a saved model, and calibrations."""

import comfy.sd
import pytest
import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize import convert, from_model, plans, presets
from comfy_nibble.quantize.calibration.sums import LayerSums
from comfy_nibble.tests.support import host_models
from comfy_nibble.tests.support.host_models import MLP, assert_same, lora, noise, patched
from comfy_nibble.tests.support.quantizing import saved, values_in

as_in_a_node = host_models.as_in_a_node


@pytest.mark.parametrize("load", [comfy.sd.load_diffusion_model, load_model], ids=["comfyui", "ours"])
def test_a_lora_is_baked_on_top_of_a_weight_that_an_object_patch_replaces(load, tmp_path):
    source = saved(tmp_path / "flux.safetensors", host_models.flux_weights())
    replacement = noise(512, 128)
    file = lora(MLP, 512, 128, rank=4)
    model = patched(load(str(source)), file, strength=0.5)
    model.add_object_patch(f"{MLP}.weight", torch.nn.Parameter(replacement.clone(), requires_grad=False))

    convert.write(plans.make(from_model.for_saving(model), presets.preset_named("F16")), tmp_path / "saved.gguf")

    change = file[f"{MLP}.lora_up.weight"] @ file[f"{MLP}.lora_down.weight"] * file[f"{MLP}.alpha"] / 4
    found = values_in(tmp_path / "saved.gguf")[f"{MLP.removeprefix('diffusion_model.')}.weight"]
    assert_same(found, replacement + 0.5 * change, 1e-3)


def test_a_sum_of_calibrations_keeps_what_only_one_of_them_measured():
    inputs = {"in_sum2": torch.ones(32), "counts": torch.ones(1)}
    measured = {"signature": noise(64), "effect": torch.tensor([3.0, 2.0]), "noise": torch.tensor([5.0, 40.0])}
    imatrix = LayerSums(inputs)
    ours = LayerSums(inputs | measured)
    for total in (imatrix + ours, ours + imatrix):
        assert total.sums["counts"] == 2
        assert measured.keys() <= total.sums.keys()
        torch.testing.assert_close({leaf: total.sums[leaf] for leaf in measured}, measured)
