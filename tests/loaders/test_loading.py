"""What `load_model` makes of a file: which weights stay in it, in which dtype, and what it refuses."""

import asyncio
import json
import os
import time

import comfy.memory_management
import comfy.model_management as host
import comfy.ops
import comfy.sd
import folder_paths
import psutil
import pytest
import safetensors.torch
import torch
from comfy.cli_args import PerformanceFeature, args

import comfy_nibble
from comfy_nibble.errors import ModelFileError, NibbleError
from comfy_nibble.kernels import routes
from comfy_nibble.loaders.building.lazy_decoding import LazilyDecoded
from comfy_nibble.loaders.building.loading import Loading
from comfy_nibble.loaders.files import open_model_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.loaders.origin import Loader
from comfy_nibble.loaders.text import clip_building
from comfy_nibble.nodes.loaders import LoadModel
from comfy_nibble.ops import ggml, weights
from comfy_nibble.ops.modules import layers
from comfy_nibble.ops.modules.packed_layer import packed_layers
from comfy_nibble.tests.support import fake_gpu, gguf_files, host_models, tiny_models
from comfy_nibble.tests.support.host_models import (
    MLP,
    PLAIN,
    QKV,
    assert_differ,
    assert_same,
    lora,
    noise,
    patched,
    sample,
)

as_in_a_node, flux = host_models.as_in_a_node, host_models.flux
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def packed(*shape, qtype="Q8_0"):
    blocks, values = gguf_files.encode(noise(*shape).view(-1, 32), qtype)
    return ggml.from_blocks(blocks, qtype, shape), values.view(shape)


@pytest.mark.parametrize("mode", ["cpu", "streamed"])
def test_every_tensor_may_be_quantized(tmp_path, mode):
    """Norms, biases, bare parameters and a Conv3d, as stable-diffusion.cpp writes them."""
    path = tmp_path / "wan.gguf"
    values = gguf_files.write(path, tiny_models.state_dict("wan", hidden=128, depth=1), lambda *_: "Q8_0")
    run = lambda model: tiny_models.sample(model, tiny_models.conditioning("wan"), tiny_models.latent("wan", 4))  # noqa: E731
    expected = run(tiny_models.load_dense(values))
    with fake_gpu.MODES[mode](path.stat().st_size):
        model = load_model(path, "exact")
        assert not any(isinstance(tensor, LazilyDecoded) for tensor in model.model.parameters())
        assert ggml.is_ggml(model.model.diffusion_model.patch_embedding.weight)
        assert_same(run(model), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, *FP8], ids=str)
def test_plain_numbers_stay_in_the_file(tmp_path, dtype):
    path, tensors = tmp_path / "flux.safetensors", {k: v.to(dtype) for k, v in host_models.flux_weights().items()}
    safetensors.torch.save_file({f"model.diffusion_model.{key}": value for key, value in tensors.items()}, path)
    model = load_model(path)
    weight = model.get_model_object(QKV).weight
    assert weights.file_of(weight)
    assert weights.numbers(weight).dtype == dtype
    assert weight.dtype == torch.float32
    dense = tiny_models.load_dense({key: value.float() for key, value in tensors.items()})
    assert_same(sample(patched(model, PLAIN)), sample(patched(dense, PLAIN)))


def test_a_large_file_is_mapped_and_not_read(tmp_path):
    path, shapes = tmp_path / "large.safetensors", host_models.flux_weights()
    header, end = {}, 0
    for key, like in shapes.items():  # the text projection grows to 2 GiB, as a hole in the file
        shape = [128, 1 << 23] if key == "txt_in.weight" else list(like.shape)
        header[key] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * torch.Size(shape).numel()],
        }
    text = json.dumps(header).encode().ljust(32760)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(end - (1 << 20), 1)
        file.write(noise(1 << 19).bfloat16().view(torch.uint8).numpy().tobytes())
    before = psutil.Process().memory_info().rss
    model = load_model(path)
    host.load_models_gpu([model])
    assert model.model_size() > 1 << 31
    assert psutil.Process().memory_info().rss - before < 0.05 * end


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, "Q4_0"], ids=str)
def test_the_model_computes_in_the_dtype_that_comfyui_chooses(flux, tmp_path, monkeypatch, dtype):
    for name in ("should_use_fp16", "should_use_bf16", "supports_fp8_compute"):
        monkeypatch.setattr(host, name, lambda *_, **__: True)
    path, tensors = flux.path, dict(flux.values)
    if dtype != "Q4_0":
        path, tensors = tmp_path / "flux.safetensors", {key: value.to(dtype) for key, value in tensors.items()}
        safetensors.torch.save_file(tensors, path)
    model, expected = load_model(path), tiny_models.load_dense(tensors).model.get_dtype_inference()
    assert (
        model.model.get_dtype_inference() == expected == (torch.float16 if dtype == torch.float16 else torch.bfloat16)
    )
    assert {tensor.dtype for tensor in model.model.diffusion_model.parameters()} == {expected}


def test_an_fp8_option_leaves_the_weights_as_they_are(flux, monkeypatch):
    monkeypatch.setattr(args, "fp8_e4m3fn_unet", True)
    model = load_model(flux.path, "exact")
    assert weights.file_of(model.get_model_object(QKV).weight)
    monkeypatch.undo()
    assert_same(sample(model), sample(load_model(flux.path, "exact")), 0.02)  # ComfyUI rounds its own norms


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cpu", "lowvram", "streamed"])
@pytest.mark.parametrize(
    ("kind", "matmul"),
    [("float8_e5m2", False), ("float8_e4m3fn", True), ("int8_tensorwise", True), ("nvfp4", False), ("mxfp8", False)],
)
def test_a_native_format_takes_comfyuis_route_and_an_exact_lora(tmp_path, monkeypatch, mode, kind, matmul):
    monkeypatch.setattr(host, "supports_fp8_compute", lambda device=None: matmul)
    path, x = tmp_path / "flux.safetensors", noise(1, 5, 128, scale=1)
    host_models.write_native(path, host_models.flux_weights(), kind)
    theirs = comfy.sd.load_diffusion_model(str(path))
    expected, plain = sample(theirs), theirs.get_model_object(QKV)(x)
    change = 0.8 * 2 * x @ PLAIN[f"{QKV}.lora_down.weight"].T @ PLAIN[f"{QKV}.lora_up.weight"].T + 0.8 * noise(384)
    with fake_gpu.MODES[mode](path.stat().st_size):
        model = load_model(path)
        assert sum(tensor.nbytes for tensor in model.model.diffusion_model.state_dict().values()) == sum(
            tensor.size for name, tensor in open_model_file(path).tensors.items() if not name.endswith("comfy_quant")
        )
        assert_same(sample(model), expected)
        with_lora = patched(model, PLAIN | {f"{QKV}.diff_b": noise(384)})
        host.load_models_gpu([with_lora])
        assert_same(with_lora.get_model_object(QKV)(x) - plain, change)


def test_unscaled_fp8_uses_the_fp8_matmul_when_comfyui_is_told_to(tmp_path, monkeypatch):
    path, tensors = tmp_path / "flux.safetensors", host_models.flux_weights()
    safetensors.torch.save_file({key: value.to(FP8[0]) for key, value in tensors.items()}, path)
    monkeypatch.setattr(host, "supports_fp8_compute", lambda device=None: True)
    exact = load_model(path).get_model_object(QKV)(noise(5, 128))
    monkeypatch.setattr(args, "fast", {PerformanceFeature.Fp8MatrixMultiplication})
    expected = comfy.sd.load_diffusion_model(str(path)).get_model_object(QKV)(noise(5, 128))
    assert_differ(expected, exact)
    assert_same(load_model(path).get_model_object(QKV)(noise(5, 128)), expected)


def test_fast_reaches_the_quantized_layers_only(flux):
    for compute in ("exact", "fast"):
        for name, layer in packed_layers(load_model(flux.path, compute).model).items():
            assert layer.fast == (compute == "fast" and not name.endswith("img_mlp.2"))
    with pytest.raises(NibbleError, match="auto, exact, fast"):
        load_model(flux.path, "quick")


def rewritten(flux, tmp_path, changes):
    tensors = {key: value for key, value in (flux.values | changes).items() if value is not None}
    return tmp_path / "changed.gguf", gguf_files.write(tmp_path / "changed.gguf", tensors, "Q8_0")


def test_the_models_shapes_decide(flux, tmp_path):
    weight, norm = f"{MLP[16:]}.weight", "single_blocks.1.norm.key_norm.weight"
    path, values = rewritten(flux, tmp_path, {key: flux.values[key].view(1, -1) for key in (weight, norm)})
    dense = tiny_models.load_dense({key: value.view(flux.values[key].shape) for key, value in values.items()})
    assert_same(sample(load_model(path, "exact")), sample(dense))


@pytest.mark.parametrize(
    ("key", "shape", "needed"),
    [
        (f"{MLP[16:]}.weight", (128, 512), (512, 128)),
        (f"{MLP[16:]}.bias", (64,), (512,)),
        ("single_blocks.1.norm.key_norm.weight", (64,), (128,)),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_with_both_shapes(flux, tmp_path, key, shape, needed):
    with pytest.raises(ModelFileError) as caught:
        load_model(rewritten(flux, tmp_path, {key: noise(*shape)})[0])
    assert all(str(part) in str(caught.value) for part in ("changed.gguf", key, shape, needed))


@pytest.mark.parametrize("mode", ["cpu", "dynamic"])
def test_missing_tensors_are_listed(flux, tmp_path, mode):
    keys = [f"{MLP[16:]}.weight", "single_blocks.2.linear1.bias", "single_blocks.1.norm.key_norm.weight"]
    with fake_gpu.MODES[mode](0), pytest.raises(ModelFileError, match=r"changed\.gguf is missing 3") as caught:
        load_model(rewritten(flux, tmp_path, dict.fromkeys(keys))[0])
    assert all(key in str(caught.value) for key in keys)
    assert not torch.nn.modules.module._global_parameter_registration_hooks


def test_a_format_that_comfyui_lacks_is_named(tmp_path):
    host_models.write_native(tmp_path / "new.safetensors", host_models.flux_weights(), "int8_tensorwise", format="int3")
    with pytest.raises(ModelFileError, match=r"new\.safetensors .*'int3'.*Update"):
        load_model(tmp_path / "new.safetensors")


def test_a_layer_that_a_model_builds_without_our_operations_gets_plain_values(flux):
    weight, values = packed(64, 64)
    with fake_gpu.device(dynamic=True), Loading([open_model_file(flux.path)]) as loading:
        model = torch.nn.Sequential(comfy.ops.disable_weight_init.Linear(64, 64, bias=False))
        model.load_state_dict(loading.offer({"0.weight": weight}), assign=True)
    loading.ledger.require_complete(model)
    assert type(model[0].weight) is torch.nn.Parameter
    assert torch.equal(model[0].weight, values)


def test_a_lazily_decoded_tensor_stays_packed_when_split_and_keeps_what_is_written_to_it():
    weight, values = packed(8, 32)
    lazy = LazilyDecoded.of(weight)
    assert ggml.is_ggml(lazy[2:5].content())
    assert torch.equal(lazy[2:5].dequantize(), values[2:5])
    assert torch.equal(lazy.std(), values.std())
    assert ggml.is_ggml(lazy.content())
    lazy[:] = values.flip(0)
    assert torch.equal(lazy.content(), values.flip(0))


@pytest.mark.parametrize("width", [64, 48, 8])
def test_an_embedding_decodes_only_the_rows_asked_for(monkeypatch, width):
    weight, values = packed(5000, width)
    layer, ids = layers.Embedding(5000, width), torch.tensor([[0, 4999, 7], [7, 1, 2501]])
    layer.load_state_dict({"weight": weight})
    sizes, decode = [], routes.decode
    monkeypatch.setattr(routes, "decode", lambda rows, dtype: sizes.append(rows.blocks.numel()) or decode(rows, dtype))
    assert torch.equal(layer(ids), values[ids])
    assert sum(sizes) <= 6 * 3 * 34
    assert torch.equal(layer(ids, out_dtype=torch.float16), values[ids].half())


@pytest.mark.parametrize(
    ("kind", "arguments", "x"),
    [
        ("Linear", (48, 20), (3, 48)),
        ("Conv1d", (8, 12, 3), (1, 8, 5)),
        ("Conv3d", (4, 8, 2), (1, 4, 3, 3, 3)),
        ("ConvTranspose1d", (8, 12, 3), (1, 8, 5)),
        ("ConvTranspose2d", (8, 12, 3), (1, 8, 5, 5)),
    ],
)
def test_blocks_may_run_across_rows(kind, arguments, x):
    theirs, ours = getattr(torch.nn, kind)(*arguments), getattr(layers.Operations, kind)(*arguments)
    weight, values = packed(*theirs.weight.shape)
    theirs.weight.copy_(values)
    ours.load_state_dict({"weight": weight, "bias": theirs.bias})
    assert ggml.is_ggml(ours.weight)
    assert_same(ours(noise(*x)), theirs(noise(*x)))


def test_an_expert_is_multiplied_without_decoding_its_bank(monkeypatch):
    (weight, values), x = packed(3, 16, 64), noise(2, 64)
    bank = layers.MoEExperts(3, 64, 16, dtype=torch.bfloat16)
    bank.load_state_dict({"weight": weight, "bias": torch.ones(3, 16).cumsum(0)})
    monkeypatch.setattr(routes, "decode", lambda *_: pytest.fail("the bank was decoded"))
    with bank.bank_resident(x) as resident:
        assert_same(resident.expert_linear(x, 2), x @ values[2].T + 3)
    assert_same(bank.expert_linear(x, 1), x @ values[1].T + 2)


CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
CLIP_OPTIONS = {"clip_l_model_config": CLIP, "model_config": CLIP, "dtype": torch.float32}


@pytest.mark.parametrize("mode", ["cpu", "lowvram", "streamed"])
def test_loras_on_a_text_encoders_tables_are_exact(tmp_path, mode):
    shapes = comfy.sd1_clip.SDClipModel(model_options=CLIP_OPTIONS).transformer.state_dict()
    tensors = {key: noise(*like.shape) + (like.ndim == 1) for key, like in shapes.items()}
    values, text = gguf_files.write(tmp_path / "clip.gguf", tensors), "text_encoders.clip_l.transformer.text_model."
    tokens, positions = (f"{text}embeddings.{kind}_embedding" for kind in ("token", "position"))
    files = [lora(tokens, 49408, 64), lora(positions, 77, 64), {f"{tokens}.diff": noise(49408, 64)}]

    def encodings(clip):
        for file in [{}, *files]:
            clip = comfy.sd.load_lora_for_models(None, clip, file, 0, 1)[1]
            yield clip.encode_from_tokens(clip.tokenize("a cat"))

    expected = list(encodings(comfy.sd.load_text_encoder_state_dicts([values], model_options=CLIP_OPTIONS)))
    with fake_gpu.MODES[mode](tmp_path.joinpath("clip.gguf").stat().st_size):
        file = open_model_file(tmp_path / "clip.gguf")
        with Loading([file], "exact") as loading:
            options = CLIP_OPTIONS | clip_building.options(loading)
            clip = comfy.sd.load_text_encoder_state_dicts(
                [loading.offer(file.state_dict(loading.view))], model_options=options
            )
        loading.finish(clip.patcher, loading.origin(Loader.COMPONENT, pytest.fail))
        for i, found in enumerate(encodings(clip)):
            assert_same(found, expected[i])
            assert_differ(found, expected[i - 1])


def test_the_node_lists_both_kinds_of_file_and_notices_a_new_one(flux, tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    for name in ("b.safetensors", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "a.gguf").write_bytes(flux.path.read_bytes())
    assert LoadModel in asyncio.run(comfy_nibble.comfy_entrypoint().get_node_list())
    assert LoadModel.define_schema().inputs[0].options == ["a.gguf", "b.safetensors"]
    assert_same(sample(LoadModel.execute("a.gguf", compute="exact")[0]), sample(tiny_models.load_dense(flux.values)))
    before = LoadModel.fingerprint_inputs(model_name="a.gguf", compute="exact")
    (tmp_path / "a.gguf").unlink()
    (tmp_path / "a.gguf").write_bytes(b"another")
    assert LoadModel.fingerprint_inputs(model_name="a.gguf", compute="exact") != before


def test_the_node_notices_a_copy_that_keeps_the_size_and_the_date(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], set()))
    (path := tmp_path / "a.gguf").write_bytes(b"first")
    os.utime(path, (1, 1))
    before = LoadModel.fingerprint_inputs(model_name="a.gguf")
    assert path.read_bytes()
    assert LoadModel.fingerprint_inputs(model_name="a.gguf") == before
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_bytes(b"other")
    os.utime(path, (1, 1))
    assert LoadModel.fingerprint_inputs(model_name="a.gguf") != before
