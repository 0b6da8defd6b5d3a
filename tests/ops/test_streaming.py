"""Races, stale reads and failures under DynamicVRAM, with the real comfy-aimdo on a simulated driver."""

import contextlib
import gc
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import comfy.model_management as host
import comfy.model_patcher
import comfy.model_prefetch
import pytest
import torch

from comfy_nibble import safety
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops.host import dynamic_vram, pinned_copies, recovery
from comfy_nibble.ops.modules import layers, model_state
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.ops.patcher import prefetch
from comfy_nibble.ops.patcher.model_patcher import adopt
from comfy_nibble.tests.support import fake_driver, fake_gpu, gguf_files, host_models, tiny_models, watched_gpu
from comfy_nibble.tests.support.host_models import MERGED, MLP, PLAIN, QKV, SIZES, assert_same, noise, patched

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux

EVERY_FAILURE = bool(os.environ.get("NIBBLE_EVERY_FAILURE"))
NEWEST_AIMDO = (PACK / "tests" / "aimdo.txt").read_text(encoding="utf-8").strip().partition("==")[2]


def run(model, steps=1):
    """One node."""
    try:
        return host_models.sample(model, steps)
    finally:
        fake_gpu.after_node()


def with_lora(path):
    return patched(load_model(path, "exact"), PLAIN)


def by_layer(monkeypatch):
    monkeypatch.setattr(safety, "is_off", lambda feature: feature is safety.Feature.PREFETCH)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Three blocks: one that stays resident in part, and one for each stream."""
    path = tmp_path_factory.mktemp("small") / "flux.gguf"
    gguf_files.write(path, tiny_models.state_dict("flux", **SIZES | {"depth": 1, "single": 2}), host_models.mixed_types)
    with torch.inference_mode():
        return SimpleNamespace(path=path, budget=path.stat().st_size // 4, expected=run(with_lora(path)))


# ---- The detector sees what is planted


def test_a_step_that_does_not_wait_for_its_uploads_is_caught(small, monkeypatch):
    monkeypatch.setattr(host, "sync_stream", lambda device, stream: None)
    with watched_gpu.device(small.budget) as (gpu, _):
        assert torch.equal(run(with_lora(small.path)), small.expected)  # the values show nothing
    assert "a kernel races with an upload" in gpu.order.faults


def test_uploads_that_do_not_wait_for_the_step_are_caught(small):
    with watched_gpu.device(0) as (gpu, _):
        for stream in gpu.order.offloading:
            stream.wait_stream = lambda other: None
        assert torch.equal(run(with_lora(small.path)), small.expected)
    assert "an upload races with a kernel" in gpu.order.faults


def test_a_failed_block_that_is_not_cleared_up_is_caught(small, monkeypatch):
    monkeypatch.setattr(recovery, "start_afresh", lambda _: None)
    monkeypatch.setattr(prefetch, "_open", lambda prefetcher, block, _: prefetcher.open(block))
    with watched_gpu.device(0) as (gpu, _):
        model = with_lora(small.path)
        gpu.driver.set_limit(small.budget)
        with pytest.raises(RuntimeError, match="VRAM grow failed"):
            run(model)
        gpu.driver.set_limit(fake_gpu.UNLIMITED)
        host.unload_all_models()
        assert not torch.equal(run(model), small.expected)
    assert "a kernel uses freed VRAM" in gpu.order.faults


def with_little_ram(monkeypatch, shortage, size):
    gc.collect()
    size += host.TOTAL_PINNED_MEMORY  # of other tests' models
    if shortage == "pin limit":
        monkeypatch.setattr(host, "MAX_PINNED_MEMORY", size)
    else:
        monkeypatch.setattr(host, "ensure_pin_budget", lambda more, **_: host.TOTAL_PINNED_MEMORY + more <= size)


@pytest.mark.skipif(pinned_copies._waits_by_itself, reason="this ComfyUI has no such race")
def test_comfyuis_own_race_for_pinned_ram_is_caught(flux, monkeypatch):
    monkeypatch.setattr(pinned_copies, "wait_before_reuse", lambda _: None)
    with watched_gpu.device(0) as (gpu, _), monkeypatch.context() as changes:
        with_little_ram(changes, "free RAM", flux.size // 3)
        run(load_model(flux.path, "exact"))
    assert "the host's write races with an upload from pinned RAM" in gpu.order.faults


# ---- And nothing in the pack


@pytest.mark.parametrize("is_prefetched", [True, False], ids=["by block", "by layer"])
@pytest.mark.parametrize("shortage", ["pin limit", "free RAM"])
def test_little_ram_brings_no_race(flux, monkeypatch, shortage, is_prefetched):
    expected = run(load_model(flux.path, "exact"), 2)
    if not is_prefetched:
        by_layer(monkeypatch)
    with watched_gpu.device(flux.size // 8) as (gpu, _), monkeypatch.context() as changes:
        with_little_ram(changes, shortage, flux.size // 3)
        assert torch.equal(run(load_model(flux.path, "exact"), 2), expected)
    assert not gpu.order.faults


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GGUF", "scaled FP8", "--fast-disk"])
def test_patches_eviction_and_other_models_bring_no_race(flux, tmp_path, monkeypatch, kind):
    path = flux.path
    if kind == "scaled FP8":
        path = tmp_path / "fp8.safetensors"
        host_models.write_native(path, host_models.flux_weights(), "float8_e4m3fn")
    monkeypatch.setattr(host.args, "fast_disk", kind == "--fast-disk")
    stacks = [PLAIN], MERGED["diff"]
    with fake_gpu.device(dynamic=True):
        expected = [run(patched(load_model(path, "exact"), *files), 2) for files in stacks]
    with watched_gpu.device(0) as (gpu, _):
        gpu.driver.set_budget(flux.size * 3 // 4, includes_buffers=True)
        model, other = load_model(path, "exact"), load_model(path, "exact")
        host.load_models_gpu([other])

        def disturb(*_):
            other.get_model_object(QKV)(noise(2, 128))
            model._vbar_get().free_memory(fake_driver.PAGE)

        model.get_model_object(MLP).register_forward_pre_hook(disturb)
        for files, bits in zip(stacks, expected, strict=True):
            assert torch.equal(run(patched(model, *files), 2), bits)
        assert gpu.pins == 0
    assert not gpu.order.faults


def test_where_only_layers_fit_the_model_goes_layer_by_layer(small, caplog):
    with watched_gpu.device(0) as (gpu, _):
        model = with_lora(small.path)
        largest = max(map(host.module_size, packed_layers(model.model).values()))
        gpu.driver.set_limit(2 * largest + 2 * fake_driver.PAGE)
        for _ in range(2):
            assert torch.equal(run(model), small.expected)
        assert caplog.text.count("layer by layer") == 1
        assert model.needs().buffers == 0
        host.unload_all_models()
        assert model.needs().buffers > 0
    assert not gpu.order.faults


def test_comfyui_is_told_of_the_buffers(flux):
    with fake_gpu.device(dynamic=True, budget=0) as gpu:
        model = load_model(flux.path, "exact")
        host_models.sample(model)
        needs = model.needs()
        assert 0.9 < gpu.driver.used_bytes / needs.buffers < 1.1
        assert model.model_size() == host.module_size(model.model) + needs.scratch + needs.buffers


def test_a_small_device_gets_smaller_blocks(flux, monkeypatch):
    monkeypatch.setattr(host, "get_total_memory", lambda *_: 3 * flux.size)
    with fake_gpu.device(dynamic=True, budget=0) as gpu:
        host_models.sample(load_model(flux.path, "exact"))
        assert gpu.driver.used_bytes < 3 * flux.size / 8


def test_an_interrupt_in_any_block_costs_nothing(small):
    with watched_gpu.device(small.budget) as (gpu, _):
        model = with_lora(small.path)
        run(model)
        read = gpu.read
        blocks = model_state.of(model.model).prefetched_blocks
        for block in blocks:
            first_layer = next(filter(dynamic_vram.is_paged, block.modules()))
            with first_layer.register_forward_hook(lambda *_: host.interrupt_current_processing()):
                with pytest.raises(host.InterruptProcessingException):
                    run(model)
            assert gpu.pins == 0
            assert torch.equal(run(model), small.expected)
    assert len(blocks) == 3
    assert gpu.read == read
    assert not gpu.order.faults


def check_failures(gpu, failures, call, start_failing, expected, takes_all=EVERY_FAILURE):
    """Each allocation and transfer of a first `call` fails in turn. Then each transfer does, with weights in RAM."""

    def attempt(number, is_first):
        if is_first:
            host.unload_all_models()
        with start_failing(number), contextlib.suppress(RuntimeError):
            assert_same(call(), expected)  # if it gets by: ComfyUI's attention then rounds in another way

    for is_first in (True, False):
        attempt(None, is_first)
        tensors = list(failures.of_tensors)
        others = sorted(set(range(1, failures.count + 1)) - set(tensors))
        assert others and tensors
        if not takes_all:
            others = random.Random(0).sample(others, 8)
            tensors = random.Random(0).sample(tensors, 4)
        numbers = others + tensors if is_first else others
        print(f"{len(numbers)} failures")
        for number in numbers:
            attempt(number, is_first)
            failures.plan(None)
            assert gpu.pins == 0, number
            assert torch.equal(call(), expected), number
            assert not gpu.order.faults, number


@pytest.mark.slow
@pytest.mark.parametrize("is_prefetched", [True, False], ids=["by block", "by layer"])
def test_after_any_failure_in_a_step_the_next_gives_the_same_bits(small, monkeypatch, is_prefetched):
    if not is_prefetched:
        by_layer(monkeypatch)
    with watched_gpu.device(small.budget) as (gpu, failures):
        model = with_lora(small.path)

        def start_failing(number):
            model_state.of(model.model).has_failed_to_prefetch = False
            return model.model.diffusion_model.register_forward_pre_hook(lambda *_: failures.plan(number))

        check_failures(gpu, failures, lambda: run(model), start_failing, small.expected)


def test_after_any_failure_in_a_layer_on_its_own_the_next_call_is_right(small):
    """Its merged LoRAs allocate during the cast, where ComfyUI's arithmetic would leave out one that fails."""
    x = noise(2, 128)

    def call(model):
        host.load_models_gpu([model])
        return model.get_model_object(MLP)(x)

    expected = call(patched(load_model(small.path, "exact"), *MERGED["diff"]))
    with watched_gpu.device(0) as (gpu, failures):
        model = patched(load_model(small.path, "exact"), *MERGED["diff"])

        def start_failing(number):
            return model.get_model_object(MLP).register_forward_pre_hook(lambda *_: failures.plan(number))

        def one_node():
            try:
                return call(model)
            finally:
                fake_gpu.after_node()

        check_failures(gpu, failures, one_node, start_failing, expected, takes_all=True)


def test_a_model_that_is_no_denoiser_recovers_too():
    """It has no wrappers. Here its own code prefetches, as a text encoder's does, and fails."""
    with watched_gpu.device(0) as (gpu, _):
        model = torch.nn.Sequential(*(layers.Linear(256, 256, bias=False) for _ in range(2)))
        model.load_state_dict({f"{index}.weight": noise(256, 256) for index in range(2)})
        patcher = comfy.model_patcher.CoreModelPatcher(model, fake_gpu.GPU, fake_gpu.CPU)
        adopt(patcher)
        host.load_models_gpu([patcher])
        expected = model(noise(1, 256))
        fake_gpu.after_node()

        def prefetch_all(*_):
            queue = comfy.model_prefetch.make_prefetch_queue([model], fake_gpu.GPU, {"prefetch_dynamic_vbars": True})
            comfy.model_prefetch.prefetch_queue_pop(queue, fake_gpu.GPU, model)

        gpu.driver.set_limit(model[0].weight.nbytes * 3 // 2)
        with model[0].register_forward_pre_hook(prefetch_all), pytest.raises(RuntimeError, match="VRAM grow failed"):
            model(noise(1, 256))
        fake_gpu.after_node()
        gpu.driver.set_limit(fake_gpu.UNLIMITED)
        assert torch.equal(model(noise(1, 256)), expected)
    assert not gpu.order.faults


@pytest.mark.slow
def test_all_that_holds_with_the_newest_aimdo(tmp_path):
    """In a process of its own, since only one aimdo can be loaded."""
    folder = PACK / ".aimdo" / NEWEST_AIMDO
    if not folder.exists():
        pytest.skip("scripts/dev.py fetches the newest comfy-aimdo")
    fake_driver.started()
    selection = "caught or little_ram or layers_fit or GGUF or interrupt or (in_a_step and block)"
    command = [sys.executable, "-m", "pytest", "-q", __file__, f"--basetemp={tmp_path}", "-k", selection]
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
