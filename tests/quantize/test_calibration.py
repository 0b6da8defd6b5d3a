"""Recording, the files, and which model a calibration belongs to."""

import struct
import subprocess
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

from comfy_nibble import cli
from comfy_nibble.commands.layer_bench.contestants import noise
from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels import meters
from comfy_nibble.kernels.encode import encode, hessian
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.quantize import presets, recipes, sources, tuning
from comfy_nibble.quantize.calibration import imatrix as files
from comfy_nibble.quantize.calibration import matching, probes, recorder
from comfy_nibble.quantize.calibration.recorder import Recorder
from comfy_nibble.quantize.calibration.sums import Calibration
from comfy_nibble.tests.support import text_families, text_models
from comfy_nibble.tests.support.quantizing import DOWN, QKV, keys_in, saved, toy

UP = "blocks.1.mlp.up.weight"


class Branches(torch.nn.Module):
    """Layers side by side, whose share of the output is known."""

    def __init__(self, gains=(1.0, 3.0), seed=0):
        super().__init__()
        self.gains, self.blocks = gains, torch.nn.ModuleList()
        for index in range(len(gains)):
            self.blocks.append(torch.nn.ModuleDict({"q": torch.nn.Linear(288, 96, bias=False).requires_grad_(False)}))
            self.blocks[-1].q.weight.copy_(noise(96, 288, seed=seed + index + 1))

    def forward(self, x):
        return sum(gain * block.q(x) for gain, block in zip(self.gains, self.blocks, strict=True))


def calibrated(model, x):
    with Recorder(model) as recording:
        prober = probes.Prober(model, recording)
        prober.probe(lambda: model(x), model(x))
        return Calibration("test", prober.layers())


def source_of(path):
    return sources.of_file(open_model_file(path))


def write_dat(path, entries, calls=3):
    """As llama.cpp and stable-diffusion.cpp lay it out."""
    parts = [struct.pack("<i", len(entries))]
    for name, means in entries.items():
        parts += struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", calls, len(means))
        parts.append((means * calls).numpy().tobytes())
    path.write_bytes(b"".join(parts) + struct.pack("<i", calls))
    return path


def toy_imatrix(prefix=""):
    return {prefix + name: noise(toy()[name].shape[1], seed=len(name)).exp() for name in (QKV, UP, DOWN)}


def test_the_sums_are_the_documented_products_and_the_model_is_left_as_it_was():
    model, x = Branches(), noise(2, 50, 288)
    before, sums = model(x), calibrated(model, x).layers["blocks.0.q.weight"].sums
    whole, column = x.flatten(0, 1).T @ x.flatten(0, 1), torch.arange(288)
    folding = torch.zeros(288, 256).index_put((column, column % 256), hessian.signs(288))
    torch.testing.assert_close(sums["in_sum2"], whole.diagonal())
    torch.testing.assert_close(sums["blocks"], whole.gather(1, column[:, None] // 32 * 32 + torch.arange(32)))
    torch.testing.assert_close(sums["sketch"], whole @ folding, atol=1e-3, rtol=1e-4)
    assert sums["counts"] == 100
    assert torch.equal(model(x), before)
    assert not model.blocks[0].q._forward_hooks


@pytest.mark.parametrize(
    "gains",
    [torch.ones(288), torch.ones(288).index_fill(0, torch.tensor(7), 300), 1.0 * (torch.arange(288) < 90)],
    ids=["even", "one huge channel", "mostly zero"],
)
def test_a_probe_measures_each_layers_share_of_the_output(gains):
    model, x = Branches(), noise(400, 288) * gains
    norms = [(gain * block.q.weight).square().sum() for gain, block in zip(model.gains, model.blocks, strict=True)]
    expected = [float(norm / model(x).square().sum(1).mean()) for norm in norms]
    assert [layer.sensitivity for layer in calibrated(model, x).layers.values()] == pytest.approx(expected, rel=0.15)


def test_sums_and_disturbances_do_not_depend_on_how_tokens_are_split():
    model, x, outputs = Branches(), noise(60, 288), []
    whole, first, second = (calibrated(model, part) for part in (x, x[:25], x[25:]))
    total = matching.added(first, second, "it").layers["blocks.1.q.weight"].sums
    for leaf in ("in_sum2", "counts", "blocks", "sketch", "noise"):
        torch.testing.assert_close(total[leaf], whole.layers["blocks.1.q.weight"].sums[leaf], atol=1e-3, rtol=1e-4)
    assert first.layers["blocks.1.q.weight"].sums["counts"] == 25
    for parts in (1, 3):
        with Recorder(model) as recording:
            recording.select(["blocks.0.q.weight"])
            outputs.append(torch.cat([model(part) for part in x.chunk(parts)]))
    torch.testing.assert_close(*outputs, atol=1e-2, rtol=1e-3)


def test_a_deep_model_is_probed_in_a_bounded_number_of_groups():
    groups = probes.groups(Branches([1.0] * 100))
    assert len(groups) == probes.MOST_GROUPS
    assert len(groups[0]) == len(groups[-1]) == 1
    assert sum(groups, []) == [f"blocks.{index}.q.weight" for index in range(100)]


def test_a_model_that_overflows_gives_no_calibration():
    with pytest.raises(NibbleError, match="blocks.0.q.weight.*NaN"):
        calibrated(Branches(), torch.full((4, 288), torch.inf))


def test_a_file_is_an_imatrix_that_holds_shared_inputs_once(tmp_path):
    calibration = calibrated(Branches(), noise(40, 288))
    files.save(calibration, path := tmp_path / "c.gguf")
    loaded, names = files.load(path), {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    for name, layer in calibration.layers.items():
        torch.testing.assert_close(loaded.layers[name].sums, layer.sums, rtol=0, atol=0)
    assert {"blocks.1.q.weight.in_sum2", "blocks.1.q.weight.counts", "blocks.0.q.weight.sketch"} <= names
    assert "blocks.1.q.weight.sketch" not in names
    assert keys_in(path).items() >= {"general.type": "imatrix", "nibble.calibration.version": 1}.items()
    with pytest.raises(NibbleError, match="already exists"):
        files.save(calibration, path)


@pytest.fixture(scope="module")
def imatrices(tmp_path_factory):
    """llama.cpp's own, in both of its formats."""
    folder = tmp_path_factory.mktemp("imatrix")
    (folder / "text").write_text(Path(files.__file__).read_text(encoding="utf-8")[:400], encoding="utf-8")
    for ending in ("gguf", "dat"):
        command = [
            text_models.program("llama-imatrix"),
            "-m",
            text_models.path("smollm2"),
            "-f",
            folder / "text",
            "-t",
            "1",
        ]
        command += ["-c", "16", "--chunks", "1", "--no-ppl", "--output-format", ending, "-o", folder / f"i.{ending}"]
        subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_both_of_llama_cpps_formats_are_read_and_fit_either_spelling(imatrices, tmp_path):
    new, old = (files.load(imatrices / name) for name in ("i.gguf", "i.dat"))
    assert len(new.layers) == 30 * 7
    for name, layer in new.layers.items():
        torch.testing.assert_close(old.layers[name].importance, layer.importance)
    original = Path(hf_hub_download(text_families.REAL["smollm2"], "model.safetensors"))
    for path, name in ((text_models.path("smollm2"), "blk.3.ffn_down"), (original, "model.layers.3.mlp.down_proj")):
        found = {weight.name: layer for weight, layer in matching.for_source(new, source_of(path)).items()}
        assert len(found) == 30 * 7
        assert found[f"{name}.weight"] is new.layers["blk.3.ffn_down.weight"]


def test_llama_cpp_reads_our_file(tmp_path):
    files.save(calibrated(Branches(), noise(40, 288)), path := tmp_path / "c.gguf")
    command = [text_models.program("llama-imatrix"), "--in-file", path, "-o", tmp_path / "copy.gguf", "--in-file", path]
    subprocess.run([*command, "-m", text_models.path("smollm2")], check=True, capture_output=True)
    ours, copy = (files.load(file).layers["blocks.1.q.weight"].sums for file in (path, tmp_path / "copy.gguf"))
    torch.testing.assert_close(copy, {leaf: 2 * ours[leaf] for leaf in ("in_sum2", "counts")})


def test_stable_diffusion_cpps_file_reaches_the_encoder(tmp_path, capsys):
    entries = toy_imatrix("model.diffusion_model.") | {"text_encoders.t5xxl.blocks.0.q.weight": torch.ones(64)}
    source, imatrix = saved(tmp_path / "toy.safetensors", toy()), write_dat(tmp_path / "sd.dat", entries, 2)
    command = ["quantize", str(source), "--to", "Q4_0", "--calibration", str(imatrix)]
    assert cli.main(command) == 0
    assert "importance on 3 of 3" in capsys.readouterr().out
    [made] = (tensor for tensor in gguf.GGUFReader(tmp_path / "toy-Q4_0.gguf").tensors if tensor.name == QKV)
    assert np.array_equal(made.data, encode(toy()[QKV], FORMATS["Q4_0"], toy_imatrix()[QKV]).numpy())
    assert keys_in(tmp_path / "toy-Q4_0.gguf")["nibble.calibration"] == "sd.dat"
    kept = imatrix.rename(tmp_path / "sd.gguf")
    assert cli.main([*command[:-1], str(kept), "-o", str(kept), "--overwrite"]) == 1
    assert files.load(kept)


def test_an_imatrix_is_added_to_as_uncorrelated_inputs(tmp_path):
    ours = calibrated(Branches(), noise(40, 288))
    imatrix = files.load(write_dat(tmp_path / "i.dat", {f"model.{name}": torch.ones(288) for name in ours.layers}))
    before, after = (found.layers["blocks.0.q.weight"].sums for found in (ours, matching.added(imatrix, ours, "it")))
    assert after["counts"] == 43
    torch.testing.assert_close(after["blocks"] - before["blocks"], 3 * torch.eye(32).repeat(9, 1))


def test_another_models_calibration_is_refused_and_a_fine_tunes_is_not(tmp_path):
    def source(model, change=0.0):
        tensors = {name: weight + change * noise(96, 288, seed=77) for name, weight in model.state_dict().items()}
        return source_of(saved(tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors", tensors))

    calibration = calibrated(Branches(), noise(40, 288))
    assert len(matching.for_source(calibration, source(Branches(), 0.4))) == 2
    narrow = source_of(saved(tmp_path / "narrow.safetensors", {name: noise(96, 256) for name in calibration.layers}))
    for other, cause in (
        (source(Branches(seed=5)), "unrelated weights"),
        (source(Branches([1.0] * 6)), "2 are the same"),
        (source(Branches([1.0])), "1 are the same"),
        (source_of(saved(tmp_path / "toy.safetensors", toy())), "0 are the same"),
        (narrow, "256 inputs, not 288"),
    ):
        with pytest.raises(NibbleError, match=f"'test' is not for {other.name}.*{cause}"):
            matching.for_source(calibration, other)
    with pytest.raises(NibbleError, match="unrelated weights"):
        matching.added(calibration, calibrated(Branches(seed=5), noise(40, 288)), "it")


def test_layers_that_comfyui_renames_are_found_by_their_weights(tmp_path):
    calibration, (first, second) = calibrated(Branches(), noise(40, 288)), Branches().state_dict().values()
    path = saved(tmp_path / "m.safetensors", {"layers.1.to_q.weight": second, "layers.0.to_q.weight": first})
    found = {weight.name: layer for weight, layer in matching.for_source(calibration, source_of(path)).items()}
    assert all(found[f"layers.{k}.to_q.weight"] is calibration.layers[f"blocks.{k}.q.weight"] for k in range(2))


def test_bad_files_are_refused_by_name(tmp_path, monkeypatch):
    calibration = calibrated(Branches(), noise(40, 288))
    files.save(calibration, good := tmp_path / "good.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 2)
        files.save(calibration, tmp_path / "newer.gguf")
    dat = write_dat(tmp_path / "good.dat", toy_imatrix()).read_bytes()
    contents = {
        "is empty": b"",
        "is not a calibration": b"<html>Sign in</html>",
        "is not a calibration, or is incomplete": dat[:-100],
        "is not a calib": saved(tmp_path / "toy.safetensors", toy()).read_bytes(),
        "is incomplete": good.read_bytes()[:-500],
        "NaN": write_dat(tmp_path / "x", {QKV: torch.full((256,), torch.nan)}).read_bytes(),
        "negative": write_dat(tmp_path / "x", {QKV: -torch.ones(256)}).read_bytes(),
        "no statistics": write_dat(tmp_path / "x", {}).read_bytes(),
        "version 2.*Update": (tmp_path / "newer.gguf").read_bytes(),
        "layers that it lacks": good.read_bytes().replace(b'": "blocks.0', b'": "blocks.7'),
        "entry for.*incomplete": good.read_bytes().replace(b".counts", b".others"),
        "ends in zeros": good.read_bytes()[:-5000] + bytes(5000),
    }
    for cause, data in contents.items():
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(NibbleError, match=f"^bad .*{cause}"):
            files.load(tmp_path / "bad")


class WithSound(Branches):
    """As in LTX-2, most of each block is idle while there is no sound."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        for index, block in enumerate(self.blocks):
            block.update({name: Branches([1], seed + 9 * index + k).blocks[0].q for k, name in enumerate("abc", 20)})

    def forward(self, x):
        sound = [block[name](x) for block in self.blocks for name in "abc"] if x.ndim == 3 else []
        return super().forward(x) + sum(sound)


def test_a_branch_that_the_prompts_leave_idle_does_not_make_it_another_model(tmp_path):
    model = WithSound()
    silent, loud = calibrated(model, noise(40, 288)), calibrated(model, noise(1, 30, 288))
    assert len(matching.for_source(silent, source_of(saved(tmp_path / "m.safetensors", model.state_dict())))) == 2
    with pytest.raises(NibbleError, match="unrelated weights"):
        matching.for_source(silent, source_of(saved(tmp_path / "other.safetensors", WithSound(5).state_dict())))
    for earlier, later in ((silent, loud), (loud, silent)):
        total = matching.added(earlier, later, "it", dict.fromkeys(loud.layers, 288)).layers
        assert [total[f"blocks.1.{name}.weight"].sums["counts"] for name in "qa"] == [70, 30]


def test_a_layer_that_saw_only_zeros_is_sized_as_one_that_was_never_run(tmp_path):
    source, known = source_of(saved(tmp_path / "toy.safetensors", toy())), toy_imatrix()

    def types(name, entries):
        calibration, recipe = files.load(write_dat(tmp_path / name, entries)), recipes.parse("", 400_000)
        return [
            step.type for step in tuning.make(source, presets.preset_named("Q4_0"), recipe, None, calibration).steps
        ]

    assert types("zeros", known | {UP: 0 * known[UP]}) == types("absent", {name: known[name] for name in (QKV, DOWN)})


def test_the_room_that_a_probe_takes_does_not_grow_with_the_sequence(monkeypatch):
    monkeypatch.setattr(recorder, "_SLAB", 1 << 15)
    layer, extra = torch.nn.Sequential(torch.nn.Linear(64, 512).requires_grad_(False)), []
    with Recorder(layer) as recording:
        recording.select(["0.weight"])
        for tokens in (1024, 1024, 4096):
            extra.append(meters.peak_bytes(partial(layer, noise(tokens, 64)), torch.device("cpu")) - tokens * 512 * 4)
    assert extra[1] == extra[2] < 8 * 4 * recorder._SLAB


def test_a_long_sequence_is_added_up_before_it_leaves_the_device(monkeypatch):
    model, x, sent = Branches([1.0]), noise(100, 288), []
    whole = calibrated(model, x).layers["blocks.0.q.weight"].sums
    monkeypatch.setattr(recorder, "_SLAB", 30 * 288)
    monkeypatch.setattr(Recorder, "_add", lambda *a, add=Recorder._add, **terms: (sent.extend(terms), add(*a, **terms)))
    torch.testing.assert_close(calibrated(model, x).layers["blocks.0.q.weight"].sums, whole, atol=1e-3, rtol=1e-4)
    assert sent.count("sketch") == 1


def test_a_probe_that_overflows_float16_does_not_cost_the_calibration(monkeypatch):
    monkeypatch.setattr(probes, "groups", lambda _: [["0.weight", "1.weight"]])
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2))).half().requires_grad_(False)
    model.load_state_dict({"0.weight": torch.eye(64), "1.weight": torch.eye(64)})
    layers = calibrated(model, torch.full((4, 64), 60000.0).half()).layers
    assert [layer.sums["effect"].tolist() for layer in layers.values()] == [[0.5, 1]] * 2
    assert layers["1.weight"].importance.tolist() == pytest.approx([60000.0**2] * 64)
