"""A node's forecast is what its run then does: the same refusal, or the same size."""

import gc
import os
import shutil
import sys
from pathlib import Path

import comfy.model_management
import comfy_kitchen
import folder_paths
import nodes
import psutil
import pytest
import safetensors.torch
import torch

from comfy_nibble import safety
from comfy_nibble.demo import WEIGHTS
from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.gpu import device as cards
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.nodes import NODES, folders
from comfy_nibble.nodes.panel import answers
from comfy_nibble.ops.modules import model_state
from comfy_nibble.quantize import cache_folder
from comfy_nibble.quantize.calibration import automatic, made_up
from comfy_nibble.tests.support import all_families, bad_files, every_kind, fake_gpu, host_models, tiny_models
from comfy_nibble.tests.support.quantizing import quantize
from comfy_nibble.tests.support.small_pipeline import hollow
from comfy_nibble.tests.support.workflows import node

as_in_a_node = host_models.as_in_a_node
CLASSES = {kind.define_schema().node_id: kind for kind in NODES}
EVERY_FILE = bool(os.environ.get("NIBBLE_EVERY_FILE"))
DEMO = "demo.safetensors"
IN_MEMORY = 0.03  # of a tiny model: its small tensors take the device's dtype, which on a CPU is float32


def use_as_every_model_folder(path, monkeypatch):
    for name in folders.MODEL_FOLDERS:
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, ([str(path)], {".safetensors", ".ckpt"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setattr(folder_paths, "models_dir", str(path.parent / f"{path.name}-models"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "files").mkdir()
    use_as_every_model_folder(path, monkeypatch)
    shutil.copy(WEIGHTS, path / DEMO)
    return path


def forecasts(prompt):
    return answers.for_prompt(prompt)["nodes"]


def forecast(kind, **inputs):
    return forecasts({"1": node(kind, **inputs)})["1"]


def run(prompt, last):
    """That node's first output, or the message with which the run stops."""

    def output(key):
        kind, inputs = prompt[key]["class_type"], prompt[key]["inputs"]
        values = {name: output(value[0]) if isinstance(value, list) else value for name, value in inputs.items()}
        if kind == "UNETLoader":
            return nodes.UNETLoader().load_unet(**values)[0]
        return CLASSES[kind].execute(**values).args[0]

    try:
        return output(last), ""
    except NibbleError as error:
        return None, str(error)


def bytes_in(*loaded):
    """Of the weights of whatever a loader gives."""
    present = [each for each in loaded if each and getattr(each, "first_stage_model", each)]  # a VAE may be empty
    patchers = [getattr(each, "patcher", getattr(each, "control_model_wrapped", each)) for each in present]
    return sum(patcher.model_size() for patcher in patchers)


# ---- Every loader

# The loader, its input, the files that it takes, and its other inputs.
LOADERS = {
    "model": ("NibbleLoadModel", "model_name", ["flux.gguf", "wan.gguf", "checkpoint.safetensors"], {}),
    "add-on": ("NibbleLoadModel", "add_on", ["vace.gguf"], {"model_name": "wan.gguf"}),
    "text encoder": ("NibbleLoadTextEncoder", "name1", ["t5.safetensors"], {"type": "sd3"}),
    "checkpoint": ("NibbleLoadCheckpoint", "ckpt_name", ["checkpoint.safetensors", "flux.gguf"], {}),
    "image-only": ("NibbleLoadImageOnlyCheckpoint", "ckpt_name", ["checkpoint.safetensors"], {}),
    "VAE": ("NibbleLoadVAE", "vae_name", ["vae.gguf"], {}),
    "ControlNet": ("NibbleLoadControlNet", "control_net_name", ["controlnet.safetensors"], {}),
    "model patch": ("NibbleLoadModelPatch", "patch_name", ["patch.safetensors"], {}),
    "CLIP vision": ("NibbleLoadCLIPVision", "clip_name", ["vision.safetensors"], {}),
    "LTX-2 text": ("NibbleLoadLTXTextEncoder", "ckpt_name", ["ltx.safetensors"], {"name1": "gemma.safetensors"}),
    "LTX-2 audio": ("NibbleLoadLTXAudioVAE", "ckpt_name", ["ltx.safetensors"], {}),
}
WRONG = ["mmproj.gguf", "vace.gguf", "checkpoint.safetensors", "vae.gguf", "t5.safetensors", "lora.safetensors"]
BROKEN = ["cut.gguf", "page.gguf", "deleted.gguf"]


@pytest.fixture(scope="module")
def one_of_each(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield every_kind.written(tmp_path_factory.mktemp("kinds"), monkeypatch)


@pytest.fixture
def kinds(one_of_each, monkeypatch):
    use_as_every_model_folder(one_of_each, monkeypatch)
    return one_of_each


def test_each_loader_is_tried():
    loaders = {name for name in CLASSES if name.startswith("NibbleLoad")} - {"NibbleLoadCalibration"}
    assert {kind for kind, *_ in LOADERS.values()} == loaders


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_gives_the_size_that_was_forecast(kinds, loader):
    kind, name, good, others = LOADERS[loader]
    can_quantize = "quantize" in CLASSES[kind].INPUT_TYPES().get("optional", {})
    cases = [{name: file} for file in good]
    if can_quantize and (EVERY_FILE or loader in ("add-on", "model patch")):
        cases += [{name: file, "quantize": "Q4_0"} for file in good]
    for inputs in cases:
        expected = forecast(kind, **inputs, **others)
        assert expected["problem"] == ""
        assert bytes_in(*CLASSES[kind].execute(**inputs, **others).args) == pytest.approx(
            expected["size"], rel=IN_MEMORY
        )


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_refuses_what_was_forecast(kinds, loader):
    kind, name, good, others = LOADERS[loader]
    can_quantize = "quantize" in CLASSES[kind].INPUT_TYPES().get("optional", {})
    for file in [file for file in WRONG + BROKEN if file not in good]:
        for more in [{}, {"quantize": "Q4_0"}] if can_quantize else [{}]:
            prompt = {"1": node(kind, **{name: file}, **others, **more)}
            _, refusal = run(prompt, "1")
            assert file in refusal
            assert forecasts(prompt)["1"]["problem"] == refusal


def test_an_add_on_that_the_model_has_no_place_for_is_refused_before_any_quantizing(kinds, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    for more in {}, {"quantize": "Q4_0"}:
        prompt = {"1": node("NibbleLoadModel", model_name="flux.gguf", add_on="vace.gguf", **more)}
        assert (
            "vace.gguf adds nothing that flux.gguf can use" in forecasts(prompt)["1"]["problem"] == run(prompt, "1")[1]
        )
    assert not folders.cache_root().exists()


def cached_entries():
    return cache_folder.entries(folders.cache_root() / cache_folder.LAYOUT)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"name1": "t5.safetensors", "mmproj": "t5.safetensors"}, "is not a vision tower"),
        ({"name1": "t5.safetensors", "mmproj": "mmproj.gguf"}, "is the vision tower of another model"),
        ({"name1": "t5.safetensors", "name2": "mmproj.gguf"}, "Choose it as mmproj"),
    ],
)
def test_a_wrong_vision_tower_is_forecast(kinds, inputs, cause):
    prompt = {"1": node("NibbleLoadTextEncoder", type="sd3", **inputs)}
    assert cause in forecasts(prompt)["1"]["problem"] == run(prompt, "1")[1]


# Only the built model, or a step, shows these.
SEEN_IN_THE_RUN = {
    *bad_files.SEEN_IN_A_STEP, "missing_weight", "missing_bias", "missing_norm", "missing_embedder", "garbled_name",
    "transposed_weight",
}  # fmt: skip


def test_damaged_and_odd_diffusion_models_get_the_loaders_verdict(folder):
    good = bad_files.good_file(folder / "good.gguf")
    for case in [case for case in bad_files.BAD if case not in SEEN_IN_THE_RUN]:
        prompt = {"1": node("NibbleLoadModel", model_name=bad_files.write(case, good, folder).name)}
        assert forecasts(prompt)["1"]["problem"] == run(prompt, "1")[1] != "", case
    for case in bad_files.ODD:
        assert forecast("NibbleLoadModel", model_name=bad_files.write(case, good, folder).name)["problem"] == "", case


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's mappings")
def test_no_file_stays_open_so_windows_can_delete_it(kinds, tmp_path, monkeypatch):
    use_as_every_model_folder(copies := tmp_path / "copies", monkeypatch)
    copies.mkdir()
    names = ["flux.gguf", "vae.gguf", "cut.gguf", "t5.safetensors"]
    for name in names:
        shutil.copy(kinds / name, copies)
    gc.disable()
    try:
        for name in names:
            forecast("NibbleLoadModel", model_name=name, quantize="Q4_0")
            forecast("NibbleLoadTextEncoder", name1=name)
            forecasts(quantizing("NibbleQuantizeFile", name, "Q4_0", 1e-6))
        process = psutil.Process()
        assert [each.path for each in (*process.open_files(), *process.memory_maps()) if str(copies) in each.path] == []
    finally:
        gc.enable()


# ---- Quantizing


def quantizing(kind, name, preset, size=None, rules="", **loader):
    prompt = {"1": node(kind, preset=preset, effort="quick")}
    inputs = prompt["1"]["inputs"]
    if kind == "NibbleQuantizeFile":
        inputs["source"] = f"diffusion_models/{name}"
    else:
        prompt["loader"] = node("NibbleLoadModel", model_name=name, **loader)
        inputs["model"] = ["loader", 0]
    if kind == "NibbleSaveModel":
        inputs["filename_prefix"] = "saved"
    if size is not None:
        prompt["recipe"] = node("NibbleRecipe", target_size_gb=size, rules=rules)
        inputs["recipe"] = ["recipe", 0]
    return prompt


def weights_in(result):
    if not isinstance(result, str):
        return result.model_size()
    return sum(tensor.size for tensor in open_model_file(result).tensors.values())


QUANTIZERS = ["NibbleQuantizeFile", "NibbleQuantizeModel", "NibbleSaveModel"]


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize(
    ("preset", "size", "rules", "cause"),
    [
        ("Q4_K_M", 0.0001, "", "cannot be made as small as 0.1MB"),
        ("lowrank_int4", 0.0001, "", "cannot be made as small as"),
        ("fp8_e4m3", 0.05, "", "A size target mixes GGUF types"),
        ("Q8_0", 0, "single_blocks", "is not a rule"),
    ],
)
def test_a_recipe_that_cannot_be_met_is_refused_before_the_run(folder, monkeypatch, kind, preset, size, rules, cause):
    monkeypatch.setattr("comfy_nibble.nodes.quantize._calibrated", lambda *_: None)  # it changes no size
    prompt = quantizing(kind, DEMO, preset, size, rules)
    problem, refusal = forecasts(prompt)["1"]["problem"], run(prompt, "1")[1]
    assert cause in problem
    # A loaded model's small tensors are in the device's dtype, which moves the least size a little.
    compared = None if kind == "NibbleQuantizeFile" else refusal.find("The smallest")
    assert problem[:compared] == refusal[:compared]


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_the_forecast_size_is_the_results(folder, kind):
    for prompt in quantizing(kind, DEMO, "Q4_0"), quantizing(kind, DEMO, "Q4_0", 0, "single_blocks = keep"):
        expected = forecasts(prompt)["1"]["size"]
        tolerance = 0 if kind == "NibbleQuantizeFile" else IN_MEMORY
        assert weights_in(run(prompt, "1")[0]) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("target", [0.004, 0.05])
def test_a_size_target_is_forecast_no_larger_than_it_can_be_used(folder, target):
    prompt = quantizing("NibbleQuantizeFile", DEMO, "Q4_K_M", target)
    expected = forecasts(prompt)["1"]
    assert "To the recipe's size: at most" in expected["text"]
    assert 0.97 * expected["size"] < Path(run(prompt, "1")[0]).stat().st_size <= expected["size"]


def test_a_model_is_followed_through_its_loader_and_the_nodes_between(folder):
    prompt = quantizing("NibbleQuantizeModel", DEMO, "Q8_0", quantize="Q4_0")
    problem = forecasts(prompt)["1"]["problem"]
    assert "has nothing to quantize" in problem
    assert run(prompt, "1")[1].endswith(problem.removeprefix(DEMO))  # the run names the cache's file

    prompt = quantizing("NibbleSaveModel", DEMO, "Q8_0")
    prompt["loader"] = node("NibbleQuantizeModel", model=["core", 0], preset="Q4_0")
    prompt["core"] = node("UNETLoader", unet_name=DEMO, weight_dtype="default")
    expected = forecasts(prompt)["1"]["size"]
    assert weights_in(run(prompt, "1")[0]) == pytest.approx(expected, rel=IN_MEMORY)

    prompt["lora"] = node("LoraLoaderModelOnly", model=["loader", 0], lora_name="any.safetensors")
    prompt["1"]["inputs"]["model"] = ["lora", 0]
    assert "As Q8_0: at most" in forecasts(prompt)["1"]["text"]


@pytest.mark.parametrize("family", ["PixArtAlpha", "HunyuanVideo15"])
def test_a_forecast_leaves_a_running_samplers_random_numbers_alone(folder, family):
    """These families' constructors draw some."""
    hollow(folder / "model.safetensors", all_families.shapes(family, small=True))
    before = torch.get_rng_state()
    assert forecasts(quantizing("NibbleQuantizeFile", "model.safetensors", "Q4_0"))["1"]["size"]
    assert torch.get_rng_state().equal(before)


def test_values_come_from_primitives_and_are_otherwise_not_guessed(folder):
    prompt = quantizing("NibbleQuantizeFile", DEMO, "Q4_K_M", ["size", 0]) | {
        "size": node("PrimitiveFloat", value=1e-4)
    }
    assert "cannot be made as small" in forecasts(prompt)["1"]["problem"]
    found = forecasts(prompt | {"size": node("AnotherPacksSum")})["1"]
    assert found["text"] == "Known after the run, as target_size_gb comes from another node"
    assert found["size"] is None


def test_a_loader_says_whether_its_file_is_cached_and_asking_is_no_use_of_it(folder):
    prompt = {"1": node("NibbleLoadModel", model_name=DEMO, quantize="Q4_0")}
    assert forecasts(prompt)["1"]["cached"] is False
    assert not folders.cache_root().exists()
    run(prompt, "1")
    [entry] = cached_entries()
    os.utime(cache_folder.record_of(entry.path.parent, entry.key), (1, 1))

    assert forecasts(prompt)["1"]["text"].splitlines()[1].endswith(", in the cache")
    assert cached_entries()[0].used == 1
    for other in {"quantize": "Q8_0"}, {"quantize": "Q4_0", "effort": "best"}:
        assert forecast("NibbleLoadModel", model_name=DEMO, **other)["cached"] is False
    assert forecast("NibbleLoadModel", model_name=DEMO)["cached"] is None
    gc.collect()
    assert entry.remove()
    assert forecasts(prompt)["1"]["cached"] is False


def test_a_best_that_could_not_run_the_model_is_forecast_as_the_quick_entry_that_it_got(folder, monkeypatch):
    def fill_up(*_, **__):
        raise torch.OutOfMemoryError("the card is full")

    prompt = {"1": node("NibbleLoadModel", model_name=DEMO, quantize="Q4_0", effort="best")}
    with monkeypatch.context() as patched:
        patched.setattr(made_up, "run", fill_up)
        run(prompt, "1")
    found, of_quick = forecasts(prompt)["1"], forecast("NibbleLoadModel", model_name=DEMO, quantize="Q4_0")
    assert found["cached"] is True
    assert "best could not run this model" in found["text"]
    assert found["advice"] == of_quick["advice"]

    monkeypatch.setattr(automatic, "_CPU_WORK", 0)  # the fewest samples
    run(prompt, "1")
    assert len(cached_entries()) == 2
    assert "could not run" not in forecasts(prompt)["1"]["text"]


def test_a_file_that_never_runs_alone_is_forecast_alike_with_either_effort(kinds):
    inputs = {"control_net_name": "controlnet.safetensors", "quantize": "Q5_0"}
    run({"1": node("NibbleLoadControlNet", **inputs)}, "1")
    quick, best = (forecast("NibbleLoadControlNet", **inputs, effort=each) for each in ("quick", "best"))
    assert (best["cached"], best["advice"]) == (True, quick["advice"])


def test_a_cache_that_cannot_take_the_file_is_forecast(folder, monkeypatch):
    prompt = {"1": node("NibbleLoadModel", model_name=DEMO, quantize="Q4_0")}
    usage = shutil.disk_usage(folder)._replace(free=1000)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: usage)
        assert "in the cache, which also leaves" in forecasts(prompt)["1"]["problem"]
    Path(folder_paths.models_dir).mkdir(exist_ok=True)
    folders.cache_root().touch()  # not a folder
    assert "cannot be changed" in forecasts(prompt)["1"]["problem"] == run(prompt, "1")[1]


# ---- Files that come and go, and the keys


def test_a_download_is_followed_until_it_is_deleted(folder):
    def problem():
        return forecast("NibbleLoadModel", model_name="new.safetensors")["problem"]

    before = answers.for_prompt({})["listing"]
    whole = WEIGHTS.read_bytes()
    assert "it was deleted, moved or never downloaded. Put it there" in problem()
    (path := folder / "new.safetensors").write_bytes(whole[:100_000])
    assert "is incomplete" in problem()
    assert answers.for_prompt({})["listing"] != before
    path.write_bytes(whole)
    assert problem() == ""
    assert forecast("NibbleLoadModel", model_name="NEW.safetensors")["problem"] == ""  # as the run respells it
    (folder / "sub").mkdir()
    path.rename(folder / "sub" / path.name)
    assert problem().endswith(f"but {Path('sub', path.name)} is. Choose that one.")


def test_a_key_changes_with_all_that_is_upstream_and_with_nothing_else(folder):
    def key(change=lambda _: None, name="lora"):
        prompt = quantizing("NibbleSaveModel", DEMO, "Q8_0", 0)
        prompt[name] = node("SomePacksLoras", model=["loader", 0], first={"lora": "style.ckpt", "strength": 1})
        prompt["1"]["inputs"]["model"] = [name, 0]
        change(prompt)
        return forecasts(prompt)["1"]["key"]

    (folder / "style.ckpt").touch()
    first = key()
    assert key(name="7:12") == first
    assert key(lambda prompt: prompt["loader"].update(_meta={"title": "Mine"})) == first
    assert key(lambda prompt: prompt.update(later=node("PreviewAny", source=["1", 0]))) == first
    keys = [
        first,
        key(lambda prompt: prompt["lora"]["inputs"]["first"].update(strength=0.5)),
        key(lambda prompt: prompt["loader"]["inputs"].update(compute="fast")),
        key(lambda prompt: prompt["1"]["inputs"].pop("recipe")),
    ]
    for name in ("style.ckpt", DEMO):
        os.utime(folder / name, (1, 1))
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_prompt_may_be_long_looped_or_unfinished(folder):
    prompt = quantizing("NibbleQuantizeModel", "gone.gguf", "Q8_0")
    for number in range(3000):
        prompt[f"n{number}"] = node("ModelSamplingFlux", model=[f"n{number - 1}" if number else "loader", 0])
    prompt["1"]["inputs"]["model"] = ["n2999", 0]
    prompt["loop"] = node("NibbleQuantizeModel", model=["loop", 0], recipe=["nowhere", 0])
    prompt |= {name: {"class_type": name} for name in CLASSES} | {"odd": 7, "odder": {"inputs": 7}}
    found = forecasts(prompt)
    assert found["1"]["problem"] == found["loader"]["problem"] != ""
    assert found["loop"]["text"] == found["loop"]["problem"] == ""
    assert found.keys() == {"1", "loader", "loop", *CLASSES}


# ---- Advice


@pytest.fixture
def card(monkeypatch):
    """Makes ComfyUI's device a card of that name. Nothing can run on it, so a forecast that tried would fail."""

    def install(name, capability, gigabytes=24):
        device = torch.device("cuda", 0)
        gpu = cards.Gpu(device, {}, cards.winning_matmuls(name, capability, amd=False), name)
        monkeypatch.setitem(cards.GPUS, device, gpu)
        monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: device)
        monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda _: gigabytes << 30)
        return gpu

    return install


@pytest.fixture
def flux_dev(folder):
    """All of its header."""
    shapes = tiny_models.shapes("flux", hidden=3072, depth=19, single=38, context=4096, pooled=768)
    hollow(path := folder / "flux-dev.safetensors", shapes, "BF16")
    yield path.name
    path.unlink()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file of 24 GB")
def test_the_advice_for_flux_follows_the_card(flux_dev, card, monkeypatch):
    def advice(**inputs):
        return forecast("NibbleLoadModel", model_name=flux_dev, **inputs)["advice"]

    usage = shutil.disk_usage(".")._replace(free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    card("NVIDIA GeForce RTX 4070", (8, 9), 12)
    assert advice() == ["Q6_K would fit (9.85 GB)", "Route: exact, as nothing is quantized"]
    assert advice(quantize="Q4_K_M") == ["Route: 8-bit, the quick one"]
    card("NVIDIA GeForce RTX 3060 Laptop GPU", (8, 6), 6)
    assert advice()[0].startswith("Q2_K would fit") and advice()[0].endswith("but loses detail")

    gpu = card("NVIDIA GeForce RTX 4090", (8, 9))
    gain = "compute=fast: up to 2× the speed (estimated), for"
    assert advice(quantize="Q8_0") == [
        "Route: no 8-bit layers, to keep the quality",
        f"{gain} about twice its tiny error",
    ]
    assert advice(quantize="Q6_K") == ["Route: 8-bit in part, as far as quality allows", f"{gain} up to 20% more error"]
    assert advice(quantize="Q8_0", compute="fast") == ["Route: 8-bit, the quick one"]
    assert forecast("NibbleLoadModel", model_name=DEMO, quantize="Q8_0")["advice"] == [
        "Route: exact, as its layers do not suit 8 bits"
    ]
    with safety.paused(safety.Feature.EIGHT_BIT):
        assert advice(quantize="Q8_0") == ["Route: exact, as 8 bits are switched off"]
    gpu.failures.update(kitchen="wrong", torch="wrong")
    assert advice(quantize="Q8_0") == ["Route: exact, as 8 bits do not work on this GPU"]
    card("NVIDIA GeForce GTX 1080 Ti", (6, 1))
    assert advice(quantize="Q8_0") == ["Route: exact, as this GPU gains nothing from 8 bits"]


@pytest.mark.parametrize(
    ("preset", "cards_for_it", "good", "bad"),
    [("lowrank_int4", "RTX 30 or 40", (8, 9), (12, 0)), ("lowrank_fp4", "RTX 50", (12, 0), (8, 9))],
)
def test_a_low_rank_route_follows_the_card(folder, card, monkeypatch, preset, cards_for_it, good, bad):
    def advice(capability, **inputs):
        card("NVIDIA GeForce", capability)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return forecast("NibbleLoadModel", model_name=DEMO, quantize=preset, **inputs)["advice"]

    wider = [f"Route: wider than 4 bits, which need {cards_for_it} and CUDA 13"]
    for question in ("is_available", "get_constraints", "get_implementation"):  # as if its CUDA kernels were on
        monkeypatch.setattr(comfy_kitchen.registry, question, lambda *_: True)
    assert advice(good) == ["Route: 4-bit, the quickest"]
    assert advice(good, compute="exact") == ["Route: exact, without the speed of 4 bits"]
    assert advice(bad) == wider
    with safety.paused(safety.Feature.FOUR_BIT):
        assert advice(good) == ["Route: wider than 4 bits, which are switched off"]


@pytest.mark.parametrize("preset", ["Q4_0", "Q6_K", "Q8_0"])
def test_the_route_is_the_one_that_the_loaded_model_has(folder, monkeypatch, preset):
    monkeypatch.setattr("comfy_nibble.nodes.panel.arithmetic._obstacle", lambda *_: None)  # on any CPU
    name = quantize(folder / DEMO, preset)[0].name
    model = CLASSES["NibbleLoadModel"].execute(name)[0].model
    is_fast = any(layer.fast for layer in model.modules() if hasattr(layer, "fast"))
    may_round = model_state.of(model).subject.may_round_layers
    route = "8-bit, the quick" if is_fast else "8-bit in part" if may_round else "no 8-bit"
    assert forecast("NibbleLoadModel", model_name=name)["advice"][0].startswith(f"Route: {route}")


def test_on_the_simulated_gpu_the_advised_preset_stays_resident_and_the_file_does_not(folder, monkeypatch):
    room = 4_000_000
    monkeypatch.setattr(comfy.model_management, "maximum_vram_for_weights", lambda _: room)

    def tried(preset):
        with fake_gpu.device(dynamic=False, budget=room + 2_000_000):  # and what ComfyUI keeps for a run
            expected = forecast("NibbleLoadModel", model_name=DEMO, quantize=preset)
            model = CLASSES["NibbleLoadModel"].execute(DEMO, preset)[0]
            comfy.model_management.load_models_gpu([model])
            return expected, not model.model.model_lowvram

    expected, is_resident = tried("none")
    assert "will stream from RAM" in expected["text"] and not is_resident
    expected, is_resident = tried(expected["advice"][0].partition(" would fit")[0])
    assert "Fits this GPU" in expected["text"] and is_resident


def test_an_f32_file_is_forecast_in_the_16_bits_that_a_gpu_gives_it(folder, monkeypatch):
    safetensors.torch.save_file(host_models.flux_weights(), path := folder / "wide.safetensors")
    monkeypatch.setattr(comfy.model_management.args, "bf16_unet", True)
    monkeypatch.setattr(comfy.model_management, "maximum_vram_for_weights", lambda _: 0.6 * path.stat().st_size)
    assert "too large" in forecast("NibbleLoadModel", model_name=path.name)["text"]  # a CPU reads the file
    with fake_gpu.device(dynamic=False):
        expected = forecast("NibbleLoadModel", model_name=path.name)
        model = CLASSES["NibbleLoadModel"].execute(path.name)[0]
        assert expected["size"] == pytest.approx(model.model_size() - sum(model.needs()), rel=IN_MEMORY)
    assert "Fits this GPU" in expected["text"]


def test_an_f32_model_patch_is_forecast_as_wide_as_it_stays(kinds, monkeypatch):
    monkeypatch.setattr(comfy.model_management.args, "bf16_unet", True)
    with fake_gpu.device(dynamic=False):
        expected = forecast("NibbleLoadModelPatch", patch_name="patch.safetensors")
        patch = CLASSES["NibbleLoadModelPatch"].execute("patch.safetensors")[0]
        assert expected["size"] == pytest.approx(patch.model_size() - sum(patch.needs()), rel=IN_MEMORY)
    assert "F32" in expected["text"]
