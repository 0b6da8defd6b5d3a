"""The presets mean the same on every diffusion model that the installed ComfyUI has.

NIBBLE_EVERY_FAMILY=1 writes and loads a small file of each, in place of a seeded sample.
"""

import os
import random
import warnings

import comfy.sd
import comfy.supported_models
import comfyui_version
import pytest

from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize import built_model, convert, from_model, plans, presets, sources
from comfy_nibble.tests.support import all_families, host_models
from comfy_nibble.tests.support.all_families import FAMILIES
from comfy_nibble.tests.support.quantizing import saved, types_in
from comfy_nibble.tests.support.tiny_models import relative_error

as_in_a_node = host_models.as_in_a_node

UNUSUAL = ["Krea2", "Omnigen2", "LongCatImage", "PixelDiTT2I", "CogVideoX_T2V"]
SMALL = [name for name in FAMILIES if name not in all_families.ALWAYS_LARGE]
LATER = [name for name in SMALL if name in all_families.LATER]
SAMPLE = UNUSUAL + LATER + random.Random(2).sample(sorted(set(SMALL) - {*UNUSUAL, *LATER}), 3)
WRITTEN = SMALL if os.environ.get("NIBBLE_EVERY_FAMILY") else SAMPLE


@pytest.mark.filterwarnings("default:Not yet in")
def test_each_of_comfyuis_classes_is_listed():
    """A class of a later ComfyUI than the list knows is no fault of the pack's, so it only gets a warning."""
    listed = {name.partition(":")[0] for name in FAMILIES} | all_families.NOT_DIFFUSION
    installed = {model.__name__ for model in comfy.supported_models.models}
    release = tuple(map(int, comfyui_version.__version__.split(".")[:2]))
    if release > all_families.LISTED_UP_TO and (unlisted := installed - listed):
        warnings.warn(f"Not yet in tests/support/all_families.py: {', '.join(sorted(unlisted))}", stacklevel=1)
        installed -= unlisted
    assert listed == installed


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_transformer])
def test_q4_k_m_takes_at_most_6_6_bits_a_weight_at_the_published_size(name):
    source = all_families.source_of_shapes(name)
    weights = sum(weight.numel for weight in source.weights)
    for known in (source, built_model.examined(source)):
        bits = 8 * plans.make(known, presets.preset_named("Q4_K_M")).size / weights
        print(f"{name}: {weights / 1e9:.2f} billion weights, {bits:.2f} bits")
        assert 4.5 < bits <= 6.6


def written(source, preset, folder):
    preset = presets.preset_named(preset)
    target = folder / f"{preset.name}-{source.is_live}{convert.suffix(preset)}"
    report = convert.write(plans.make(built_model.examined(source), preset), target)
    assert report.check is None
    return target


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITTEN)
def test_each_file_that_we_write_loads_and_matches_its_source(name, tmp_path, monkeypatch):
    all_families.shrink_detection(monkeypatch, name)
    path = saved(tmp_path / "model.safetensors", all_families.state_dict(name), **all_families.metadata(name))
    original = comfy.sd.load_diffusion_model(str(path))
    assert type(original.model.model_config).__name__ == name.partition(":")[0]
    from_file = sources.of_file(open_model_file(path))
    blocks = written(from_file, "Q4_K_M", tmp_path)
    native = written(from_file, "nvfp4", tmp_path)
    loaded = {0.1: load_model(blocks, "exact"), 0.15: comfy.sd.load_diffusion_model(str(native))}
    if name == "Stable_Zero123":  # it is built with a layer that lies outside the diffusion model
        with pytest.raises(NibbleError, match="cc_projection"):
            written(from_model.for_saving(load_model(path)), "Q8_0", tmp_path)
    else:
        loaded[0.01] = load_model(written(from_model.for_saving(load_model(path)), "Q8_0", tmp_path), "exact")
    exact = weights_of(original)
    unquantized = all_families.sample(original, name) if FAMILIES[name].latent else None
    for limit, model in loaded.items():
        assert type(model.model.model_config) is type(original.model.model_config)
        decoded = weights_of(model)
        assert max(relative_error(decoded[key], exact[key]) for key in exact) < limit
        if FAMILIES[name].latent:
            original.model.diffusion_model.load_state_dict(decoded, strict=False)
            expected = all_families.sample(original, name)
            assert (
                relative_error(all_families.sample(model, name), expected) < relative_error(unquantized, expected) / 5
            )
    assert "BF16" not in types_in(blocks).values()


def weights_of(model):
    return {key: weight.dequantize().clone() for key, weight in model.model.diffusion_model.named_parameters()}
