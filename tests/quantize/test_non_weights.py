"""A tensor that is no weight comes out of every writer with the bytes and the dtype that it went in with."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files import non_weights, open_model_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize import built_model, cache, convert, from_model, in_memory, plans, presets
from comfy_nibble.tests.support import gguf_files, host_models, later_comfyui, tiny_models
from comfy_nibble.tests.support.quantizing import quantize, saved, toy

as_in_a_node = host_models.as_in_a_node

CONFIG = "double_blocks.0.comfy_attention.config"
TEXT = '{"attention":"comfy_kitchen_int8","note":"模型"}'.encode()  # not as json.dumps spells it
EXTRAS = {
    CONFIG: torch.tensor(list(TEXT), dtype=torch.uint8),
    "vocabulary": torch.arange(512).to(torch.uint8).view(2, 256),
    "is_distilled": torch.tensor([True, False]),
    "offsets": torch.tensor([-3, 7], dtype=torch.int8),
    "codes": torch.tensor([65535, 1], dtype=torch.uint16),
    "steps": torch.tensor([4, 8], dtype=torch.int32),
    "seed": torch.tensor([2**62 + 1]),
    "__flag__": torch.empty(0),
}


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "flux.safetensors", host_models.flux_weights() | EXTRAS)


def save(model, preset, folder):
    preset = presets.preset_named(preset)
    target = folder / f"saved{convert.suffix(preset)}"
    convert.write(plans.make(built_model.examined(from_model.for_saving(model)), preset), target)
    return target


WRITERS = {
    "file": lambda path, preset: quantize(path, preset)[0],
    "through a GGUF": lambda path, preset: quantize(quantize(path, "BF16")[0], preset)[0],
    "cache": lambda path, preset: cache.quantized(path, preset, path.parent / "cache"),
    "model": lambda path, preset: save(load_model(path), preset, path.parent),
}


def bytes_in(path):
    """By outside readers."""
    if path.suffix == ".gguf":
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(path).items() if name in EXTRAS}


def config_of(model):
    return model.model.diffusion_model.double_blocks[0].comfy_attention.config


def assert_kept(path):
    stored = bytes_in(path)
    read = open_model_file(path).state_dict()
    for name, tensor in EXTRAS.items():
        assert stored[name] == tensor.numpy().tobytes(), name
        assert (read[name].dtype, read[name].shape) == (tensor.dtype, tensor.shape), name


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["Q8_0", "int8"])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_keeps_them_and_the_model_reads_its_json(source, writer, preset, monkeypatch):
    later_comfyui.give_flux_preferences(monkeypatch)
    output = WRITERS[writer](source, preset)
    assert output != source
    assert_kept(output)
    assert config_of(load_model(output)) == json.loads(TEXT)


def test_a_comfyui_that_has_no_place_for_them_saves_them_too(source, tmp_path):
    assert_kept(save(load_model(source), "Q8_0", tmp_path))


def test_a_model_without_a_file_saves_what_its_modules_hold(tmp_path, monkeypatch):
    later_comfyui.give_flux_preferences(monkeypatch)
    dense = tiny_models.load_dense(host_models.flux_weights() | {CONFIG: EXTRAS[CONFIG]})
    quantized, _ = in_memory.quantized(dense, presets.preset_named("Q8_0"))
    assert config_of(load_model(save(quantized, "Q4_0", tmp_path))) == json.loads(TEXT)


def test_json_that_was_written_as_floats_loads_and_is_mended(tmp_path, monkeypatch):
    later_comfyui.give_flux_preferences(monkeypatch)
    path = tmp_path / "old.gguf"
    gguf_files.write(path, host_models.flux_weights() | {CONFIG: EXTRAS[CONFIG].float()})
    assert config_of(load_model(path)) == json.loads(TEXT)
    assert bytes_in(quantize(path, "Q4_0")[0])[CONFIG] == TEXT


@pytest.mark.parametrize("numbers", [[123, 0, 125], [91, 49.5, 93], [91, 305, 93], [123, torch.nan, 125], [49, 50]])
def test_floats_that_are_no_json_stay_floats(numbers):
    floats = torch.tensor(numbers, dtype=torch.float32)
    assert non_weights.with_json_as_bytes("block.frequencies", floats) is floats


def test_a_noted_type_of_another_width_is_refused(tmp_path):
    path = tmp_path / "a.gguf"
    gguf_files.write(path, toy(), metadata={"nibble.dtype.blocks.0.norm.weight": "U8"})
    with pytest.raises(ModelFileError, match=r"a\.gguf is damaged: 'blocks.0.norm.weight'"):
        open_model_file(path)
