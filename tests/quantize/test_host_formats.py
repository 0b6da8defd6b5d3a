"""A format that only the installed ComfyUI knows is used where it is passed in, and nowhere else."""

import json
import subprocess
import sys

import comfy.ops
import comfy.quant_ops
import pytest
import torch
from comfy_kitchen import tensor as kitchen
from safetensors.torch import load_file

from comfy_nibble import cli
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.nodes.quantize import MakeRecipe, QuantizeFile
from comfy_nibble.ops import weights
from comfy_nibble.ops.host import native_formats
from comfy_nibble.quantize import native, presets, proven_formats, recipes, sources
from comfy_nibble.tests.support.quantizing import QKV, saved, toy


@pytest.fixture(autouse=True)
def newer_comfyui(monkeypatch):
    """Its new format has one of today's layouts."""
    known = comfy.quant_ops.QUANT_ALGOS
    monkeypatch.setitem(known, "future8", known["float8_e4m3fn"])
    load = comfy.ops._load_quantized_module

    def load_future8_too(module, super_load, state_dict, prefix, *args, **kwargs):
        marker = state_dict.get(f"{prefix}comfy_quant")
        if marker is not None and json.loads(marker.numpy().tobytes())["format"] == "future8":
            state_dict[f"{prefix}comfy_quant"] = weights.marker_tensor({"format": "float8_e4m3fn"})
        load(module, super_load, state_dict, prefix, *args, **kwargs)

    monkeypatch.setattr(comfy.ops, "_load_quantized_module", load_future8_too)
    proven_formats.round_trips.cache_clear()
    yield
    proven_formats.round_trips.cache_clear()


def offered():
    return QuantizeFile.define_schema().inputs[1].options


def test_importing_comfyui_adds_no_preset_and_no_type():
    assert "future8" not in presets.presets()
    with pytest.raises(NibbleError, match="is not a rule"):
        recipes.parse("qkv = future8")


def test_the_nodes_offer_it():
    assert {*presets.presets(), "future8"} <= set(offered())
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
    with pytest.raises(NibbleError, match=r"out\.safetensors .*cannot be decoded"):
        qkv().values()


@pytest.mark.parametrize("layout", ["TensorCoreAWQW4A16Layout", "TensorWiseINT8Layout", "NoSuchLayout"])
def test_a_format_that_cannot_be_written_or_loaded_is_not_offered(layout, monkeypatch):
    monkeypatch.setitem(comfy.quant_ops.QUANT_ALGOS, "odd4", {"comfy_tensor_layout": layout})
    assert "odd4" not in offered()
    with pytest.raises(NibbleError, match="is not a rule"):
        MakeRecipe.execute(0, "qkv = odd4")


def test_a_format_that_comfyui_reads_as_other_weights_is_refused(tmp_path, monkeypatch, capsys):
    known = comfy.quant_ops.QUANT_ALGOS
    monkeypatch.setitem(known, "int8_tensorwise", known["int8_tensorwise"] | {"storage_t": torch.uint8})
    assert "int8" not in offered()
    assert cli.main(["quantize", str(saved(tmp_path / "toy.safetensors", toy())), "--to", "int8"]) == 1
    assert "'int8' is not a preset" in capsys.readouterr().err


def test_six_bit_codes_are_asked_of_the_layout_that_also_makes_four(monkeypatch):
    asked = {}

    class Layout(kitchen.TensorWiseINT8Layout):
        @classmethod
        def quantize(cls, tensor, **options):
            asked.update(options)
            return super().quantize(tensor)

    monkeypatch.setattr(kitchen, "get_layout_class", lambda name: Layout)
    native.encode("w6a8_int8", torch.ones(32, 256), 1.0, {"w6a8_int8": "AsymW4A8Int8Layout"})
    assert asked == {"bits": 6}


TYPOS = """
import runpy, sys
runpy.run_path(sys.argv[1])
from comfy_nibble import cli
for typo in (["--recipe", "type.txt"], ["--recipe", "line.txt"], ["-o", "out.guff"], ["--to", "int8", "--size", "1GB"]):
    assert cli.main(["quantize", "toy.safetensors", "--to", "Q8_0", *typo]) == 1
assert "comfy" not in sys.modules
"""


@pytest.mark.slow
def test_the_command_refuses_a_typo_before_it_imports_comfyui(tmp_path):
    saved(tmp_path / "toy.safetensors", toy())
    (tmp_path / "type.txt").write_text("qkv = Q4K")
    (tmp_path / "line.txt").write_text("qkv int8")
    done = subprocess.run([sys.executable, "-c", TYPOS, PACK / "__init__.py"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"is not a rule") == 2
