"""Streaming, sizes, leaks and changed files, under ComfyUI's own memory code on the simulated GPU."""

import gc
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import comfy.model_management as host
import comfy.model_patcher
import comfy.ops
import comfy.sample
import psutil
import pytest
import torch

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import weights
from comfy_nibble.ops.host.dynamic_vram import is_paged
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.ops.patcher import prefetch
from comfy_nibble.tests.support import fake_gpu, gguf_files, host_models, tiny_models
from comfy_nibble.tests.support.host_models import (
    MERGED,
    PLAIN,
    QKV,
    SIZES,
    SLICES,
    assert_same,
    noise,
    patched,
    sample,
)

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux


def test_every_memory_mode_gives_the_same_bits(flux):
    results = []
    for mode in fake_gpu.MODES.values():
        with mode(flux.size):
            results.append(sample(patched(load_model(flux.path), PLAIN)))
    assert all(torch.equal(result, results[0]) for result in results)


def test_blocks_are_read_from_the_file_once_and_again_after_eviction(flux):
    with fake_gpu.device(dynamic=True) as gpu:
        model = load_model(flux.path)
        first = sample(model)
        assert gpu.read == sum(layer.weight.nbytes for layer in packed_layers(model.model).values() if is_paged(layer))
        once = gpu.streamed
        assert torch.equal(sample(model), first)
        assert gpu.streamed == once
        assert model.partially_unload(model.offload_device, once // 2) >= once // 2
        assert torch.equal(sample(model), first)
        assert once * 1.4 < gpu.streamed < once * 1.7


@pytest.mark.parametrize("loras", [[], [PLAIN, SLICES], MERGED["large LoHa"]], ids=["plain", "LoRAs", "LoHa"])
def test_a_step_moves_only_the_stored_bytes_of_what_is_not_resident(flux, loras):
    with fake_gpu.device(dynamic=True, budget=flux.size // 4) as gpu:
        model = patched(load_model(flux.path), *loras)
        sample(model)
        before = gpu.streamed + gpu.moved
        sample(model)
        with_reload = gpu.streamed + gpu.moved
        sample(model, steps=2)
        step = gpu.streamed + gpu.moved - with_reload - (with_reload - before)
        away = [m for m in model.model.modules() if is_paged(m) and m._v_signature is None]
        assert flux.size / 2 < step <= 1.05 * sum(map(host.module_size, away))


def on_device(model):
    layers = packed_layers(model.model).values()
    resident = sum(host.module_size(layer) for layer in layers if not layer.placement.is_streamed)
    return resident + sum(t.nbytes for layer in layers for branch in layer.branches for t in (branch.up, branch.down))


@pytest.mark.parametrize("share", [0.4, 0.6, 0.9, 1.0, 1.2])
def test_weights_factors_and_scratch_stay_within_the_budget(flux, share):
    budget = int(flux.size * share)
    with fake_gpu.device(dynamic=False, budget=budget):
        plain = load_model(flux.path, "exact")
        largest = max(layer.weight.numel() for layer in packed_layers(plain.model).values())
        for model in (plain, patched(plain, PLAIN, SLICES, host_models.lora(QKV, 384, 128, 32)), plain):
            sample(model)
            assert on_device(model) <= model.loaded_size() <= budget - 4 * largest


def test_reported_sizes_are_true(flux):
    with fake_gpu.device(dynamic=False):
        model = load_model(flux.path, "exact")
        stored = sum(t.nbytes for t in model.model.state_dict().values())
        largest = max(layer.weight.numel() for layer in packed_layers(model.model).values())
        assert 0.95 < stored / flux.size < 1.1
        assert model.model_size() == model.clone().clone().model_size() == stored + 4 * largest
        with_lora, factors = patched(model, PLAIN), sum(t.nbytes for t in PLAIN.values() if t.ndim)
        assert with_lora.model_size() == model.model_size() + factors
        assert patched(model, *MERGED["diff"]).model_size() >= stored + 512 * 128 * 16
        sample(with_lora)
        assert with_lora.loaded_size() == stored + factors
        host.unload_all_models()
        assert with_lora.loaded_size() == 0


@pytest.mark.parametrize("mode", ["resident", "lowvram"])
def test_unloading_returns_to_the_file_and_unpins(flux, mode):
    with fake_gpu.MODES[mode](flux.size):
        model, pinned = load_model(flux.path), host.TOTAL_PINNED_MEMORY
        sample(model)
        layers = packed_layers(model.model).values()
        assert not any(weights.file_of(layer.weight) for layer in layers)
        assert (host.TOTAL_PINNED_MEMORY > pinned) == (mode == "lowvram")
        host.unload_all_models()
        assert all(weights.file_of(layer.weight) for layer in layers)
        assert host.TOTAL_PINNED_MEMORY == pinned


def test_nothing_in_the_read_only_mapping_is_pinned(tmp_path, monkeypatch):
    path, pinned = tmp_path / "fp8.safetensors", []
    values = host_models.flux_weights() | {f"{QKV.removeprefix('diffusion_model.')}.input_scale": torch.ones(())}
    host_models.write_native(path, values, "float8_e4m3fn")
    monkeypatch.setattr(host, "pin_memory", pinned.append)
    with fake_gpu.MODES["novram"](0):
        sample(load_model(path))
    assert any(tensor is not None and tensor.ndim == 0 for tensor in pinned)
    assert not any(weights.file_of(tensor) for tensor in pinned if tensor is not None)


@pytest.mark.parametrize(("share", "in_use", "idle"), [(0.05, True, True), (0.1, True, False), (0.2, False, False)])
def test_factors_that_dynamic_vram_cannot_evict_keep_to_a_share_of_the_device(flux, monkeypatch, share, in_use, idle):
    files, x, seen = host_models.BESIDE["LoRA with bias and norm diffs"], noise(2, 128), set()
    reference = patched(load_model(flux.path), *files)
    expected = sample(reference), reference.get_model_object(QKV)(x)
    with fake_gpu.device(dynamic=True):
        model = patched(load_model(flux.path), *files)
        factors, layer = model.needs().factors, model.get_model_object(QKV)
        monkeypatch.setattr(host, "get_total_memory", lambda *_: factors / share)
        layer.register_forward_hook(lambda *_: seen.add((len(layer.branches), model._factor_bytes())))
        for _ in range(2):
            seen.clear()
            assert torch.equal(sample(model), expected[0])
            assert seen == {(1, factors * in_use)}
            assert model._factor_bytes() == factors * idle
            assert bool(layer.branches) == (idle or not in_use)
            assert_same(layer(x), expected[1])  # a caller that does not load the model first still gets the LoRA


@pytest.mark.slow
def test_on_a_device_that_refuses_tensors_from_elsewhere():
    """In a process of its own, since torch keeps such a device for good."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "support" / "on_other_device.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("family", ["flux", "wan", "sd3", "ltxv"])
def test_any_family_is_prefetched_by_block(family, tmp_path):
    path = tmp_path / "model.gguf"
    gguf_files.write(path, tiny_models.state_dict(family), "Q8_0")
    run = lambda model: tiny_models.sample(model, tiny_models.conditioning(family), tiny_models.latent(family, 4))  # noqa: E731
    expected, early = run(load_model(path)), []
    with fake_gpu.device(dynamic=True, budget=path.stat().st_size // 4) as gpu:
        model = load_model(path)
        host.load_models_gpu([model])
        in_blocks = [layer for name, layer in packed_layers(model.model).items() if "blocks." in name]
        for layer in filter(is_paged, in_blocks):
            layer.register_forward_pre_hook(lambda layer, _: early.append(hasattr(layer, "_prefetch")))
        assert torch.equal(run(model), expected)
        assert early
        assert all(early)
        assert gpu.pins == 0


def test_transfers_overlap_the_block_before(flux):
    def step_time(prefetching):
        with fake_gpu.device(dynamic=True, budget=flux.size // 4) as gpu:
            model = load_model(flux.path)
            if not prefetching:
                model.wrappers.clear()
            for name, layer in packed_layers(model.model).items():
                layer.seconds = 0 if name.endswith(".lin") else layer.weight.nbytes  # modulation sees one token
            sample(model)
            start, moved = gpu.compute.time, gpu.streamed
            sample(model, steps=3)
            busy = 3 * sum(layer.seconds for layer in packed_layers(model.model).values())
            return (gpu.compute.time - start) / max(busy, gpu.streamed - moved)

    assert step_time(True) < step_time(False)


def test_the_heaviest_blocks_become_resident_first(flux):
    with fake_gpu.device(dynamic=True, budget=flux.size // 4):
        model = load_model(flux.path)
        sample(model)
        layers = packed_layers(model.model).items()
        resident = [name for name, layer in layers if "blocks" in name and is_paged(layer) and layer._v_signature]
    assert {name.rsplit(".", 2)[0] for name in resident} >= {f"diffusion_model.double_blocks.{i}" for i in range(2)}
    assert not any("single_blocks" in name for name in resident)


def test_a_layer_from_elsewhere_does_not_overwrite_an_open_block(flux):
    """As an image adapter does, from an attention patch."""
    expected = sample(load_model(flux.path))
    with fake_gpu.device(dynamic=True, budget=0):
        layers = torch.nn.Sequential(*(comfy.ops.manual_cast.Linear(256, 256, bias=False) for _ in range(3)))
        layers.load_state_dict({f"{i}.weight": noise(256, 256) for i in range(3)})
        adapter = comfy.model_patcher.CoreModelPatcher(layers, fake_gpu.GPU, fake_gpu.CPU)
        host.load_models_gpu([adapter])
        model, outputs = load_model(flux.path), []
        model.get_model_object(QKV).register_forward_hook(lambda *_: outputs.append(layers(noise(1, 256))))
        assert torch.equal(sample(model), expected)
        assert_same(outputs[0], noise(1, 256) @ torch.linalg.matrix_power(noise(256, 256).T, 3))


def test_a_block_that_is_too_large_goes_in_parts(flux, monkeypatch):
    with fake_gpu.device(dynamic=True):
        model = load_model(flux.path)
        expected, flux_model = sample(model), model.model.diffusion_model
        assert list(prefetch.blocks(flux_model, prefetch.LARGEST_BLOCK)) == [
            *flux_model.double_blocks,
            *flux_model.single_blocks,
        ]
        monkeypatch.setattr(prefetch, "LARGEST_BLOCK", 300_000)
        assert list(prefetch.blocks(flux_model, prefetch.LARGEST_BLOCK)) == list(flux_model.single_blocks)
        assert torch.equal(sample(model), expected)


def interrupted(model):
    with model.get_model_object(QKV).register_forward_hook(lambda *_: host.interrupt_current_processing()):
        with pytest.raises(host.InterruptProcessingException):
            sample(model)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lowvram", "streamed"])
def test_fifty_rounds_leave_nothing_behind(tmp_path, mode):
    path, process = tmp_path / "flux.gguf", psutil.Process()
    gguf_files.write(path, tiny_models.state_dict("flux", **SIZES | {"depth": 1, "single": 1}), "Q8_0")

    def one_round(gpu):
        model = patched(load_model(path, "exact"), PLAIN)
        result = sample(model)
        interrupted(model)
        assert gpu.pins == 0
        fake_gpu.after_node()
        host.unload_all_models()
        return result, weakref.ref(model.model)

    def state():
        gc.collect()
        return len(process.open_files()), host.TOTAL_PINNED_MEMORY, len(gc.get_objects()), process.memory_info().rss

    with fake_gpu.MODES[mode](path.stat().st_size) as gpu:
        expected = [one_round(gpu) for _ in range(3)][0][0]
        before = state()
        for _ in range(50):
            result, model = one_round(gpu)
            assert torch.equal(result, expected)
            assert model() is None  # at once: ComfyUI frees a model by dropping it
        after = state()
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 500
    assert after[3] - before[3] < 10 * path.stat().st_size  # a copy in each round would be 50
    assert str(path) not in {mapping.path for mapping in process.memory_maps()}


not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody change a mapped file")


def truncate(path):
    os.truncate(path, 4096)


def overwrite(path):
    host_models.write_gguf(path, seed=1)


@pytest.mark.parametrize("mode", ["cpu", "lowvram", "streamed"])
@pytest.mark.parametrize("damage", [truncate, overwrite])
@not_on_windows
def test_a_file_that_is_written_to_gives_an_error(flux, tmp_path, mode, damage):
    path = shutil.copy2(flux.path, tmp_path / "copy.gguf")
    with fake_gpu.MODES[mode](flux.size):
        model, merged = load_model(path), load_model(flux.path)
        merged.add_patches(model.get_key_patches("diffusion_model."), 0.5, 0.5)
        sample(model)
        damage(path)
        for use in (lambda: sample(model), lambda: sample(merged), model.state_dict_for_saving, model.get_key_patches):
            with pytest.raises(ModelFileError, match=r"copy\.gguf changed on disk"):
                use()


@pytest.mark.parametrize("mode", ["cpu", "streamed"])
@not_on_windows
def test_a_file_that_is_replaced_gives_the_old_result(flux, tmp_path, mode):
    path = shutil.copy2(flux.path, tmp_path / "copy.gguf")
    host_models.write_gguf(tmp_path / "new.gguf", seed=1)
    expected = sample(load_model(flux.path))
    with fake_gpu.MODES[mode](flux.size):
        model = load_model(path)
        os.replace(tmp_path / "new.gguf", path)
        assert torch.equal(sample(model), expected)
        with pytest.raises(ModelFileError, match=r"copy\.gguf was replaced"):
            model.clone(force_deepcopy=True)
