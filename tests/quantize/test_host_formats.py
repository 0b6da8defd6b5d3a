"""A format that only the installed ComfyUI knows is used where it is passed in, and nowhere else."""

import comfy.quant_ops
import pytest
import torch
from safetensors.torch import load_file

from comfy_nibble import cli
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.nodes.quantize import MakeRecipe, QuantizeFile
from comfy_nibble.ops.host import native_formats
from comfy_nibble.quantize import presets, recipes, sources
from comfy_nibble.tests.support.quantizing import QKV, saved, toy


@pytest.fixture(autouse=True)
def newer_comfyui(monkeypatch):
    """Its new format has one of today's layouts."""
    known = comfy.quant_ops.QUANT_ALGOS
    monkeypatch.setitem(known, "future8", known["float8_e4m3fn"])


def test_importing_comfyui_adds_no_preset_and_no_type():
    assert "future8" not in presets.presets()
    with pytest.raises(NibbleError, match="is not a rule"):
        recipes.parse("qkv = future8")


def test_the_nodes_offer_it():
    assert "future8" in QuantizeFile.define_schema().inputs[1].options
    assert MakeRecipe.execute(0, "qkv = future8")[0].rules == (recipes.Rule("qkv", "future8"),)


@pytest.mark.parametrize("preset", ["future8", "int8"])
def test_the_command_writes_it_and_a_source_reads_it_back(tmp_path, preset):
    source = saved(tmp_path / "toy.safetensors", toy())
    output = tmp_path / "out.safetensors"
    rules = tmp_path / "rules.txt"
    rules.write_text("qkv = future8")
    assert cli.main(["quantize", str(source), "--to", preset, "--recipe", str(rules), "-o", str(output)]) == 0

    def qkv(*host_formats):
        found = sources.of_file(open_model_file(output), *host_formats).weights
        return next(weight for weight in found if weight.name == QKV)

    stored = load_file(output)
    assert qkv().type == "future8"
    assert torch.equal(qkv(native_formats.registered_formats()).values(), stored[QKV].float() * stored[f"{QKV}_scale"])
    with pytest.raises(NibbleError, match="cannot be decoded"):
        qkv().values()
