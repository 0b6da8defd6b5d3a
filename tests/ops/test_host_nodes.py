"""ComfyUI's own nodes after our loader, against the same nodes after its own."""

import comfy.model_management as host
import comfy.multigpu
import comfy.ops
import comfy.sd
import pytest
import safetensors.torch
import torch
import torch._dynamo.testing
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras import nodes_lora_extract, nodes_model_advanced, nodes_model_merging, nodes_train

from comfy_nibble.loaders.building import rebuilding
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml
from comfy_nibble.ops.modules.placement import Placement
from comfy_nibble.tests.support import fake_gpu, gguf_files, host_models, tiny_models
from comfy_nibble.tests.support.host_models import (
    BESIDE,
    DOWN,
    MLP,
    PLAIN,
    QKV,
    SLICES,
    assert_same,
    noise,
    patched,
    sample,
)

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux
SOME_MODES = ["cpu", "lowvram", "streamed"]
WITH_BIAS = BESIDE["LoRA with bias and norm diffs"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.safetensors"
    return path, host_models.write_native(path, host_models.flux_weights(seed=1), "float8_e4m3fn")


@pytest.mark.parametrize("mode", SOME_MODES)
@pytest.mark.parametrize("ours", ["both", "first", "second"])
def test_models_merge(flux, other, mode, ours):
    def merged(first, second):
        return sample(nodes_model_merging.ModelMergeSimple().merge(first, patched(second, PLAIN), 0.7)[0])

    dense = tiny_models.load_dense
    expected = merged(dense(flux.values), dense(other[1]))
    with fake_gpu.MODES[mode](flux.size):
        first = dense(flux.values) if ours == "second" else load_model(flux.path, "exact")
        assert_same(merged(first, dense(other[1]) if ours == "first" else load_model(other[0])), expected)


@pytest.mark.parametrize("mode", SOME_MODES)
def test_a_lora_is_extracted(flux, mode):
    def extracted(model):
        difference = nodes_model_merging.ModelSubtract().merge(patched(model, *WITH_BIAS), model, 1.0)[0]
        kind, prefix = nodes_lora_extract.LORAType.FULL_DIFF, "diffusion_model."
        return nodes_lora_extract.calc_lora_model(difference, 4, prefix, prefix, {}, kind, bias_diff=True)

    expected = extracted(tiny_models.load_dense(flux.values))
    with fake_gpu.MODES[mode](flux.size):
        found = extracted(load_model(flux.path))
    assert expected[f"{QKV}.diff"].any()
    assert expected[f"{QKV}.diff_b"].any()
    assert {type(tensor) for tensor in found.values()} == {torch.Tensor}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mode", SOME_MODES)
def test_a_saved_model_has_the_patches(flux, other, tmp_path, mode):
    saved = str(tmp_path / "saved.safetensors")
    for path, values, dtype in ((flux.path, flux.values, torch.float32), (*other, torch.float8_e4m3fn)):
        expected = sample(patched(tiny_models.load_dense(values), *WITH_BIAS))
        with fake_gpu.MODES[mode](flux.size):
            comfy.sd.save_checkpoint(saved, patched(load_model(path), *WITH_BIAS))
        assert safetensors.torch.load_file(saved)[f"model.{MLP}.weight"].dtype == dtype
        assert_same(sample(comfy.sd.load_diffusion_model(saved)), expected)


@pytest.mark.parametrize("mode", SOME_MODES)
def test_the_compute_dtype_can_be_set(flux, mode):
    def in_bf16(model):
        return nodes_model_advanced.ModelComputeDtype().patch(patched(model, PLAIN), "bf16")[0]

    dense = tiny_models.load_dense(flux.values)
    full, expected = sample(patched(dense, PLAIN)), sample(in_bf16(dense))
    with fake_gpu.MODES[mode](flux.size):
        model = in_bf16(load_model(flux.path, "exact"))
        found = sample(model)
        assert model.get_model_object(QKV).branches[0].up.dtype == torch.bfloat16
    host_models.assert_differ(found, full)
    assert_same(found, full, 1.5 * tiny_models.relative_error(expected, full))


@pytest.mark.slow
def test_a_patched_linear_compiles_without_a_graph_break(flux, other):
    for path in (flux.path, other[0]):
        model = patched(load_model(path, "exact"), *WITH_BIAS, SLICES, *BESIDE["LoKr"])
        host.load_models_gpu([model])
        for name, columns in ((QKV, 128), (MLP, 128), (DOWN, 512)):
            layer, x = model.get_model_object(name), noise(1, 3, columns)
            for layer.placement in (Placement.RESIDENT, Placement.OFFLOADED):
                torch._dynamo.reset()
                assert_same(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def test_torch_compile_model_follows_a_change_of_lora(flux):
    torch._dynamo.reset()
    counter, block = torch._dynamo.testing.CompileCounter(), host_models.BLOCK
    model = load_model(flux.path, "exact")
    compiled = model.clone(disable_dynamic=True)
    set_torch_compile_wrapper(compiled, backend=counter, keys=[f"{block}.img_mlp"], fullgraph=True)
    for strength in (0.8, 0.3):
        assert_same(
            sample(patched(compiled, PLAIN, strength=strength)), sample(patched(model, PLAIN, strength=strength))
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", ["resident", "dynamic"])
def test_a_copy_for_another_gpu_has_the_patches_and_its_own_layers(flux, mode):
    expected = sample(patched(tiny_models.load_dense(flux.values), PLAIN))
    with fake_gpu.MODES[mode](flux.size):
        model = patched(load_model(flux.path, "exact"), PLAIN)
        copy = model.deepclone_multigpu(new_load_device=fake_gpu.GPU)
        assert copy.get_model_object(QKV) is not model.get_model_object(QKV)
        assert_same(sample(copy), expected)
        assert copy.get_model_object(QKV).branches


def test_cfg_is_split_over_two_devices(flux, monkeypatch):
    def run(model):
        positive, negative = (tiny_models.conditioning("flux", seed, 3, **host_models.SIZES) for seed in (0, 1))
        start = noise(1, 16, 4, 4, scale=1)
        return comfy.sample.sample(
            model, start, 2, 2.0, "euler", "simple", positive, negative, start, disable_pbar=True
        )

    model = patched(load_model(flux.path, "exact"), PLAIN)
    expected, calls = run(model), []
    monkeypatch.setattr(host, "get_all_torch_devices", lambda **_: [fake_gpu.CPU, fake_gpu.GPU])
    monkeypatch.setattr(host, "set_torch_device", lambda device: None)
    split = comfy.multigpu.create_multigpu_deepclones(model, 2)
    (second,) = split.get_additional_models_with_key("multigpu")
    second.get_model_object(QKV).register_forward_hook(lambda *_: calls.append(1))
    assert_same(run(split), expected)
    assert calls


@pytest.mark.parametrize("mode", ["cpu", "novram", "streamed"])
def test_gradients_reach_the_input(flux, other, mode):
    def gradient(model):
        host.load_models_gpu([model])
        x, block = noise(1, 3, 128, scale=1).requires_grad_(), model.get_model_object(host_models.BLOCK)
        q, k, v = block.img_attn.qkv(x).chunk(3, -1)
        out = block.txt_mlp(block.img_mlp(block.img_attn.proj(block.img_attn.norm.query_norm(q) * k + v)))
        return torch.autograd.grad(out.square().sum(), x)[0]

    with torch.inference_mode(False):
        for path, values in ((flux.path, flux.values), other):
            files = [PLAIN, SLICES, *BESIDE["LoKr"]]
            expected = gradient(patched(tiny_models.load_dense(values), *files))
            with fake_gpu.MODES[mode](flux.size):
                assert_same(gradient(patched(load_model(path, "exact"), *files)), expected, 1e-4)


@pytest.mark.parametrize(("bypass", "mode"), [(False, "cpu"), (True, "novram")])
def test_a_lora_trains_on_a_quantized_base(flux, tmp_path, bypass, mode):
    def trained(model):
        options = {
            "model": model, "latents": {"samples": noise(1, 16, 4, 4, scale=1)}, "batch_size": 1, "steps": 2,
            "positive": tiny_models.conditioning("flux", tokens=3, **host_models.SIZES), "grad_accumulation_steps": 1,
            "learning_rate": 0.1, "rank": 2, "optimizer": "SGD", "loss_function": "MSE", "seed": 0,
            "training_dtype": "fp32", "lora_dtype": "fp32", "quantized_backward": False, "algorithm": "LoRA",
            "gradient_checkpointing": True, "checkpoint_depth": 1, "offloading": True, "existing_lora": "[None]",
            "bucket_mode": False, "bypass_mode": bypass,
        }  # fmt: skip
        torch.manual_seed(0)
        lora = nodes_train.TrainLoraNode.execute(**{name: [value] for name, value in options.items()})[0]
        return {key: value for key, value in lora.items() if "lora_" in key or "diff" in key.rpartition(".")[2]}

    safetensors.torch.save_file(flux.values, tmp_path / "dense.safetensors")
    expected = trained(comfy.sd.load_diffusion_model(str(tmp_path / "dense.safetensors")))
    with fake_gpu.MODES[mode](flux.size):
        found = trained(load_model(flux.path, "exact"))
    assert all(expected[f"{QKV}.{name}"].any() for name in ("lora_up.weight", "lora_down.weight", "diff_b"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("mode", SOME_MODES)
def test_code_that_casts_a_weight_itself_sees_the_lora(flux, mode):
    dense = patched(tiny_models.load_dense(flux.values), *WITH_BIAS)
    host.load_models_gpu([dense])
    expected = dense.get_model_object(QKV)(noise(2, 128))
    with fake_gpu.MODES[mode](flux.size):
        model = patched(load_model(flux.path), *WITH_BIAS)
        host.load_models_gpu([model])
        layer = model.get_model_object(QKV)
        weight, bias, token = comfy.ops.cast_bias_weight(layer, noise(2, 128), offloadable=True)
        assert_same(torch.nn.functional.linear(noise(2, 128), weight, bias), expected)
        comfy.ops.uncast_bias_weight(layer, weight, bias, token)


@pytest.mark.slow
@pytest.mark.parametrize("mode", SOME_MODES)
@pytest.mark.parametrize("source", ["dense", "native", "ours"])
def test_a_live_model_gets_other_weights_and_keeps_its_patches(flux, other, mode, source):
    original = flux.values if source == "ours" else other[1]
    blocks, values = gguf_files.encode(noise(384, 128), "Q8_0")
    before = sample(patched(tiny_models.load_dense(original), *WITH_BIAS))
    after = sample(patched(tiny_models.load_dense(original | {f"{QKV[16:]}.weight": values}), *WITH_BIAS))

    with fake_gpu.MODES[mode](flux.size):
        loaders = {
            "dense": lambda: tiny_models.load_dense(original),
            "native": lambda: comfy.sd.load_diffusion_model(str(other[0])),
            "ours": lambda: load_model(flux.path, "exact"),
        }
        model = patched(loaders[source](), *WITH_BIAS)
        first = sample(model)
        rebuilt = rebuilding.rebuilt(model, {f"{QKV}.weight": ggml.from_blocks(blocks, "Q8_0", (384, 128))}, "exact")
        assert_same(sample(rebuilt), after)
        assert_same(sample(rebuilt.clone(force_deepcopy=True, disable_dynamic=True)), after)
        assert_same(sample(model), first if source == "native" else before)
        host.unload_all_models()
        assert rebuilt.get_model_object(QKV).weight.data_ptr() == blocks.data_ptr()
