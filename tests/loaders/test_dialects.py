"""Files laid out as each producer lays them out draw what ComfyUI's own loader draws from the same values."""

import json
import math

import comfy.model_detection
import diffusers
import pytest
import safetensors.torch
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.building import diffusion
from comfy_nibble.loaders.files import dialects, open_model_file, scales
from comfy_nibble.loaders.model import load_model
from comfy_nibble.ops import ggml
from comfy_nibble.ops.host import consequences
from comfy_nibble.ops.host.consequences import Use
from comfy_nibble.ops.weights import decoded, marker_tensor, shape_fits
from comfy_nibble.tests.support import gguf_files, tiny_models
from comfy_nibble.tests.support.host_models import as_in_a_node, noise  # noqa: F401
from comfy_nibble.tests.support.raw_gguf import Entry, RawGguf, string

SIZES = {"flux": {"hidden": 128, "single": 1}, "wan": {"hidden": 128, "depth": 1}, "sd3": {"depth": 2}}
SIZES |= {"hunyuan_video": {"hidden": 128, "single": 1}, "sd15": {"levels": 1}, "ltxv": {"hidden": 128, "depth": 1}}
LAYER = "double_blocks.0.img_mlp.2"  # 128 x 512
I8, F16, F32 = 24, 1, 0


def weights_of(family):
    return tiny_models.state_dict(family, **SIZES[family])


def draw(model, family="flux", **sizes):
    conditioning = tiny_models.conditioning(family, **sizes)
    return tiny_models.sample(model, conditioning, tiny_models.latent(family), steps=1)


def assert_draws_as(path, dense, family="flux", tolerance=1e-5, **sizes):
    found, expected = (draw(m, family, **sizes) for m in (load_model(path, "exact"), tiny_models.load_dense(dense)))
    assert tiny_models.relative_error(found, expected) < tolerance


def assert_holds(model, expected):
    found = model.model.diffusion_model.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert decoded(tensor).float().equal(expected[name]), name


def filled(module):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(t.shape, generator=generator) * 0.05 for name, t in module.state_dict().items()}


def module_like(weights, **changes):
    """The weights of the model that ComfyUI builds for these with `changes` to its config."""
    config = comfy.model_detection.model_config_from_unet(weights, "")
    config = comfy.model_detection.model_config_from_unet_config(config.unet_config | changes)
    config.set_inference_dtype(torch.float32, None)
    return filled(config.get_model(weights, "", device=torch.device("meta")).diffusion_model)


def write_as_sd_cpp(path, weights, prefix="model.diffusion_model."):
    """No keys, at most four dimensions, no leading ones, and blocks for whatever fits, vectors included."""

    def squeezed(name, weight):
        if ".1.proj_" in name and weight.ndim == 2:  # a UNet's
            weight = weight[..., None, None]
        weight = weight.flatten(0, -4) if weight.ndim > 4 else weight
        while weight.ndim > 1 and len(weight) == 1:
            weight = weight[0]
        return weight

    def choose(name, weight):
        return "Q8_0" if weight.shape[-1] % 32 == 0 and not name.endswith(".bias") else "F16"

    decoded = gguf_files.write(path, {prefix + name: squeezed(name, w) for name, w in weights.items()}, choose)
    RawGguf(RawGguf.read(path).tensors).write(path)
    return {name: decoded[prefix + name].view(weight.shape) for name, weight in weights.items()}


@pytest.mark.parametrize("family", ["wan", "hunyuan_video", "sd3", "sd15"])
def test_stable_diffusion_cpp_files(tmp_path, family):
    assert_draws_as(path := tmp_path / "a.gguf", write_as_sd_cpp(path, weights_of(family)), family)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("wan", {"model_type": "i2v", "in_dim": 36, "flf_pos_embed_token_number": 514}),
        ("sd15", {"context_dim": 1024, "use_linear_in_transformer": True}),
    ],
    ids=["Wan first-last-frame", "SD 2"],
)
def test_shapes_that_detection_reads_are_restored(tmp_path, family, changes):
    dense = write_as_sd_cpp(path := tmp_path / "a.gguf", module_like(weights_of(family), **changes))
    assert_holds(load_model(path), dense)


@pytest.mark.parametrize(("family", "qtype"), [("sd15", "Q4_0"), ("wan", "Q8_0"), ("sd3", "BF16"), ("wan", "BF16")])
def test_every_tensor_in_one_type_with_orig_shape_where_rows_do_not_fit(tmp_path, family, qtype):
    path = tmp_path / "a.gguf"
    dense = gguf_files.write(path, weights_of(family), lambda _, w: "F32" if w.numel() % 32 else qtype, "pig")
    assert_draws_as(path, dense, family)


@pytest.mark.parametrize(
    ("found", "expected", "fits"),
    [
        ((6, 8), (1, 6, 8), True),
        ((8, 8, 1, 1), (8, 8), True),
        ((48, 1, 2, 2), (3, 16, 1, 2, 2), True),
        ((1,), (), True),
        ((6, 8), (8, 6), False),
        ((4, 12), (6, 8), False),
        ((6, 8), (6, 9), False),
    ],
)
def test_a_shape_fits_only_if_the_order_of_values_is_the_same(found, expected, fits):
    assert shape_fits(found, expected) == fits


def test_a_folded_kernel_with_three_outputs_is_unfolded_for_detection(tmp_path):
    """ComfyUI reads the channels of Wan's VAE from it."""
    weights = filled(torch.nn.Sequential(torch.nn.Conv3d(4, 8, 3), torch.nn.Conv3d(8, 3, 3)))
    write_as_sd_cpp(path := tmp_path / "a.gguf", weights, prefix="")
    found = dialects.with_true_ranks(open_model_file(path).tensors)
    assert {name: tensor.shape for name, tensor in found.items()} == {name: w.shape for name, w in weights.items()}


def test_a_checkpoint_gives_its_diffusion_model(tmp_path):
    weights = {f"model.diffusion_model.{name}": weight for name, weight in weights_of("flux").items()}
    weights |= {f"{part}.layer{n}.weight": torch.ones(4) for part in ("vae", "text_encoders.t5xxl") for n in range(9)}
    assert_draws_as(path := tmp_path / "a.gguf", gguf_files.write(path, weights))


@pytest.mark.parametrize("can_quantize", [True, False])
def test_a_vace_module_joins_its_model(tmp_path, monkeypatch, can_quantize):
    if not can_quantize:
        monkeypatch.setattr(consequences, "cause", lambda use: "renamed" if use is Use.QUANTIZING else None)
        monkeypatch.setattr(diffusion, "detection", None)
    plain = weights_of("wan")
    whole = module_like(plain, model_type="vace", vace_in_dim=96, vace_layers=1)
    base, module = tmp_path / "base.gguf", tmp_path / "module.gguf"
    dense = gguf_files.write(base, {name: whole[name] for name in plain})
    dense |= write_as_sd_cpp(module, {name: weight for name, weight in whole.items() if name not in plain})
    model = load_model(base, add_on=module)
    assert_holds(model, dense)
    reload, arguments = model.cached_patcher_init
    assert_holds(reload(*arguments), dense)
    with pytest.raises(ModelFileError, match="^module.gguf is a VACE module.*add_on"):
        load_model(module)
    with pytest.raises(ModelFileError, match="^base.gguf adds nothing"):
        load_model(base, add_on=base)


def test_a_config_is_taken_from_the_file_or_from_beside_it(tmp_path):
    changes = {"caption_channels": 64}
    weights, config = module_like(weights_of("ltxv"), **changes), json.dumps({"transformer": changes})
    dense = gguf_files.write(path := tmp_path / "a.gguf", weights, metadata={"config": config})
    assert_holds(load_model(path), dense)
    gguf_files.write(path := tmp_path / "b.v2.gguf", weights)
    with pytest.raises(ModelFileError, match=r"^b.v2.gguf .*caption_projection.*`config`.* b.v2.config.json"):
        load_model(path)
    (tmp_path / "b.v2.config.json").write_text("{")
    with pytest.raises(ModelFileError, match="^b.v2.config.json is not a JSON object"):
        load_model(path)
    (tmp_path / "b.v2.config.json").write_text(config, encoding="utf-8-sig")  # as Notepad saves it
    assert_holds(load_model(path), dense)


def test_ltx_2_is_refused_without_its_config(tmp_path):
    gguf_files.write(path := tmp_path / "a.gguf", weights_of("ltxv") | {"audio_patchify_proj.weight": torch.ones(4)})
    with pytest.raises(ModelFileError, match="LTX-2 .*missing its config.* a.config.json"):
        load_model(path)


def test_ltx_2_may_leave_its_connectors_to_the_text_encoder(tmp_path):
    sizes = {"audio_attention_head_dim": 2, "audio_cross_attention_dim": 64, "caption_channels": 32}
    config = {"config": json.dumps({"transformer": sizes | {"connector_num_attention_heads": 1}})}
    probe = tiny_models._ltxv(128, 1) | {"audio_adaln_single.linear.weight": (1,)}
    probe = {name: torch.empty(shape, device="meta") for name, shape in probe.items()}
    detected = comfy.model_detection.model_config_from_unet(probe, "", metadata=config)
    detected.set_inference_dtype(torch.float32, None)
    whole = filled(detected.get_model(probe, "", device=torch.device("meta")).diffusion_model)

    def without(text):
        gguf_files.write(tmp_path / "a.gguf", {n: t for n, t in whole.items() if text not in n}, metadata=config)
        return load_model(tmp_path / "a.gguf").model.diffusion_model

    with pytest.raises(ModelFileError, match="missing 2 of .*_embeddings_connector.learnable_registers"):
        without("learnable_registers")
    model, processed = without("_embeddings_connector."), torch.ones(1, 4, 64)
    assert model.preprocess_text_embeds(processed) is processed
    assert not any("connector" in name for name in model.state_dict())
    with pytest.raises(ModelFileError, match="a.gguf has no embeddings connectors"):
        model.preprocess_text_embeds(torch.ones(1, 4, 32), unprocessed=True)


# ---- Diffusers' names, from diffusers' own modules


def diffusers_weights(family, single=1):
    with torch.device("meta"):
        if family == "flux":
            sizes = {"num_single_layers": single, "num_attention_heads": 1, "joint_attention_dim": 256}
            module = diffusers.FluxTransformer2DModel(num_layers=1, guidance_embeds=True, **sizes)
        elif family == "aura":
            sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "caption_projection_dim": 64}
            module = diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=1, num_single_dit_layers=1, **sizes)
        elif family == "z_image":
            module = diffusers.ZImageTransformer2DModel(dim=384, n_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=32)
        else:
            sizes = {"joint_attention_dim": 256, "caption_projection_dim": 128, "pooled_projection_dim": 256}
            module = diffusers.SD3Transformer2DModel(
                num_layers=2, num_attention_heads=2, pos_embed_max_size=16, **sizes
            )
    return filled(module)


@pytest.mark.parametrize("family", ["flux", "sd3", "aura", "z_image"])
def test_diffusers_names_keep_their_blocks(tmp_path, family):
    dense = write_as_sd_cpp(path := tmp_path / "a.gguf", diffusers_weights(family), prefix="")
    found, expected = diffusion.weights(open_model_file(path)), comfy.model_detection.convert_diffusers_mmdit(dense)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert decoded(tensor).float().flatten().equal(expected[name].flatten()), name
        assert ggml.is_ggml(tensor) or tensor.ndim != 2 or tensor.shape[1] % 32, name
    if family in tiny_models.SMALL:  # ComfyUI builds the others at their full width only
        assert_draws_as(path, expected, family)


def test_q_k_and_v_of_different_types_are_joined(tmp_path):
    def choose(name, weight):
        return "Q8_0" if "to_v" in name else "F16" if "to_k" in name else "Q4_0"

    assert_draws_as(path := tmp_path / "a.gguf", gguf_files.write(path, diffusers_weights("flux"), choose))


@pytest.mark.parametrize(
    ("absent", "named"),
    [
        ("transformer_blocks.0.attn.to_k.", "double_blocks.0.img_attn.qkv"),
        ("transformer_blocks.0.attn.to_q.", "double_blocks.0.img_attn.qkv"),
        ("transformer_blocks.0.attn.to_v.", "double_blocks.0.img_attn.qkv"),
        ("single_transformer_blocks.1.", "single_transformer_blocks.1"),
    ],
)
def test_a_part_missing_under_diffusers_names_is_refused(tmp_path, absent, named):
    weights = {name: w for name, w in diffusers_weights("flux", single=3).items() if not name.startswith(absent)}
    gguf_files.write(path := tmp_path / "a.gguf", weights)
    with pytest.raises(ModelFileError, match=named):
        load_model(path)


def test_a_family_whose_diffusers_names_comfyui_cannot_translate_says_so(tmp_path):
    with torch.device("meta"):
        module = diffusers.WanTransformer3DModel(num_attention_heads=1, text_dim=32, ffn_dim=32, num_layers=1)
    gguf_files.write(path := tmp_path / "a.gguf", filled(module))
    with pytest.raises(ModelFileError, match="diffusers' tensor names.*made for ComfyUI"):
        load_model(path)


# ---- Scales in tensors of their own


def as_fp8(weight, dtype=torch.float8_e4m3fn, tile=None):
    """Codes, scales and their product."""
    rows, columns = tile or weight.shape
    grid = math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns)
    scale = weight.abs().max() / 448 * (1 + torch.arange(math.prod(grid)).view(grid) % 5)
    spread = torch.kron(scale, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(dtype)
    return codes, scale if tile else scale.view(()), codes.float() * spread


def marker(format, **options):
    return torch.tensor(list(json.dumps({"format": format, **options}).encode()), dtype=torch.uint8)


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SCALED = {  # the codes' type, the tile, the scale's name, other tensors, metadata
    "old marker": (E4M3, None, "scale_weight", {"scaled_fp8": torch.zeros(0, dtype=E4M3)}, None),
    "old marker, E5M2": (E5M2, None, "scale_weight", {"scaled_fp8": torch.zeros(2, dtype=E5M2)}, None),
    "no marker": (E4M3, None, "weight_scale", {}, None),
    "marker with the wrong type": (E5M2, None, "weight_scale", {f"{LAYER}.comfy_quant": marker("float8_e4m3fn")}, None),
    "header": (E4M3, None, "weight_scale", {}, {"layers": {LAYER: {"format": "float8_e4m3fn"}}}),
    "a scale a row": (E4M3, (1, 512), "weight_scale", {}, None),
    "a scale a tile": (E4M3, (64, 128), "weight_scale_inv", {}, None),
}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("dialect", SCALED)
def test_scaled_fp8_in_every_spelling(tmp_path, dialect, prefix):
    dtype, tile, leaf, others, header = SCALED[dialect]
    weights = weights_of("flux")
    codes, scale, product = as_fp8(weights[f"{LAYER}.weight"], dtype, tile)
    stored = weights | others | {f"{LAYER}.weight": codes, f"{LAYER}.{leaf}": scale}
    metadata = header and {"_quantization_metadata": json.dumps(header)}
    safetensors.torch.save_file({prefix + n: t for n, t in stored.items()}, path := tmp_path / "a.sft", metadata)
    found = load_model(path).model.diffusion_model.get_submodule(LAYER).weight
    torch.testing.assert_close(found.dequantize(), product.bfloat16().float() if tile else product, rtol=1e-6, atol=0)
    assert tile or found.nbytes == codes.nbytes


def held(tmp_path, layer, metadata=None):
    """The values that the model has for LAYER, from a file that has these tensors for it."""
    stored = weights_of("flux") | {f"{LAYER}.{leaf}": tensor for leaf, tensor in layer.items()}
    header = metadata and {"_quantization_metadata": json.dumps({"layers": metadata})}
    safetensors.torch.save_file(stored, path := tmp_path / "a.sft", header)
    return load_model(path).model.diffusion_model.get_submodule(LAYER).weight.dequantize()


@pytest.mark.parametrize(
    ("note", "dtype", "tile", "scale_shape"),
    [
        (marker("float8_e4m3fn_rowwise"), E4M3, (1, 512), (128,)),
        (marker("float8_e4m3fn_blockwise", group_size=64), E4M3, (64, 64), (2, 8)),
        (marker("float8_e4m3fn_block3d"), E4M3, (1, 128), (128, 4, 1)),
        (marker("int8_blockwise", params={"group_size": 96}), torch.int8, (96, 96), (2, 6)),
        (marker("int8_tensorwise"), torch.int8, (32, 16), (4, 32)),  # as many scales as rows
        (marker_tensor({"per_row": True}), torch.int8, (1, 512), (128, 1)),
    ],
    ids=["rowwise", "blockwise", "block3d", "tiles of 96", "tiles under another name", "no format"],
)
def test_markers_as_other_converters_spell_them(tmp_path, note, dtype, tile, scale_shape):
    codes = (noise(128, 512) * 30).clamp(-127, 127).to(dtype)
    scale = noise(*scale_shape).abs() / 100
    spread = torch.kron(scale.view(math.ceil(128 / tile[0]), -1), torch.ones(tile))[:128, :512]
    found = held(tmp_path, {"weight": codes, "weight_scale": scale, "comfy_quant": note})
    torch.testing.assert_close(found, codes.float() * spread, rtol=2**-8, atol=0)


def test_a_rotation_is_found_in_a_table_whose_names_have_a_prefix(tmp_path):
    native = QuantizedTensor.from_float(noise(128, 512), "TensorWiseINT8Layout", per_channel=True, convrot=True)
    layer = {"weight": native._qdata, "weight_scale": native._params.scale}
    torch.testing.assert_close(held(tmp_path, layer, {f"model.diffusion_model.{LAYER}": INT8}), native.dequantize())


def test_fp8_held_as_bytes_with_a_bare_name_for_a_marker(tmp_path):
    codes, scale, product = as_fp8(noise(128, 512))
    layer = {"weight": codes.view(torch.uint8), "weight_scale": scale}
    torch.testing.assert_close(held(tmp_path, layer, {LAYER: "float8_e4m3fn"}), product)


def test_a_scale_of_the_input_that_comfyui_ignores_for_fp8_is_applied(tmp_path):
    (codes, scale, product), smoothing = as_fp8(noise(128, 512)), noise(512).abs() + 0.5
    found = held(tmp_path, {"weight": codes, "weight_scale": scale, "pre_quant_scale": smoothing})
    torch.testing.assert_close(found, product * smoothing, rtol=2**-8, atol=0)


@pytest.mark.parametrize(("type_id", "dtype"), [(43, E4M3), (44, E5M2)])
def test_the_fp8_types_of_stable_diffusion_cpp(tmp_path, type_id, dtype):
    name, path = f"{LAYER}.weight", tmp_path / "a.gguf"
    dense = gguf_files.write(path, weights_of("flux"))
    codes, file = dense[name].to(dtype), RawGguf.read(path)
    file[name].type_id, file[name].data = type_id, codes.view(torch.uint8).numpy().tobytes()
    assert_draws_as(file.write(path), dense | {name: codes.float()})


@pytest.mark.parametrize("qtype", ["F16", "Q8_0"])
def test_a_scale_that_a_converter_left_beside_widened_codes_is_applied(tmp_path, qtype):
    weights = weights_of("flux")
    codes, scale, _ = as_fp8(weights[f"{LAYER}.weight"])
    weights |= {f"{LAYER}.weight": codes.float(), f"{LAYER}.weight_scale": scale}
    weights[f"{LAYER}.comfy_quant"] = marker("float8_e4m3fn").float()
    dense = gguf_files.write(path := tmp_path / "a.gguf", weights, qtype)
    dense[f"{LAYER}.weight"] = (dense[f"{LAYER}.weight"] * dense.pop(f"{LAYER}.weight_scale")).bfloat16().float()
    del dense[f"{LAYER}.comfy_quant"]
    assert_draws_as(path, dense)


def test_an_unquantized_layer_with_a_scale_of_one_is_not_rounded(tmp_path):
    weights = weights_of("flux")
    safetensors.torch.save_file(weights | {f"{LAYER}.scale_weight": torch.ones(1)}, path := tmp_path / "a.sft")
    assert_holds(load_model(path), weights)


def test_scales_follow_diffusers_names(tmp_path):
    dense = diffusers_weights("flux")
    stored = dict(dense)
    for layer in ("attn.to_q", "attn.to_k", "attn.to_v", "ff.net.2"):
        name = f"transformer_blocks.0.{layer}.weight"
        stored[name], stored[f"{name}_scale"], product = as_fp8(dense[name])
        dense[name] = product.bfloat16().float() if "attn" in layer else product
    safetensors.torch.save_file(stored, path := tmp_path / "a.safetensors")
    assert_draws_as(path, dense)


INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


@pytest.mark.parametrize(
    ("note", "layout", "options"),
    [
        (INT8 | {"weight_rotated": True}, "TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
        (INT8, "TensorWiseINT8Layout", {"per_channel": True}),
        ({"format": "int4_cr", "backing": "w4a4", "orig_shape": [128, 512]}, "TensorCoreConvRotW4A4Layout", {}),
    ],
    ids=["Q8_CR", "Q8_CR from before it rotated", "Q4_CR"],
)
def test_a_forks_integer_formats_become_comfyuis_own(tmp_path, note, layout, options):
    name, path = f"model.diffusion_model.{LAYER}.weight", tmp_path / "a.gguf"
    dense = gguf_files.write(path, {f"model.diffusion_model.{n}": w for n, w in weights_of("flux").items()})
    native = QuantizedTensor.from_float(dense[name], layout, **options)
    codes, scale = native._qdata, native._params.scale.to(torch.float16 if "backing" in note else torch.float32)
    declared = {"format": "convrot_w4a4"} if "backing" in note else INT8 | {"convrot": "convrot" in options}
    dense |= {name: codes, f"{name}_scale": scale.float(), name.replace("weight", "comfy_quant"): marker(**declared)}
    file = RawGguf.read(path)
    file.tensors.remove(file[name])
    file.tensors.append(Entry(name, codes.shape, I8, codes.numpy().tobytes()))
    file.tensors.append(Entry(f"{name}_scale", (128,), F16 if "backing" in note else F32, scale.numpy().tobytes()))
    file.metadata[f"comfy.gguf.quant.{name}"] = string(json.dumps(note))
    found = load_model(file.write(path)).model.diffusion_model.get_submodule(LAYER).weight
    assert found._layout_cls == layout
    assert tiny_models.relative_error(found.dequantize(), native.dequantize()) < 1e-3  # the float16 scale
    assert_draws_as(path, dense, tolerance=2e-3)  # a last bit can change how an activation is rounded


def test_a_diffusers_unet_keeps_its_fp8_scales(tmp_path):
    """ComfyUI renames a UNet's weights, and leaves their scales behind."""
    layer, path = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q", tmp_path / "a.safetensors"
    tensors = {
        "conv_in.weight": torch.zeros(1),
        f"{layer}.weight": torch.full((32, 32), 3.0).to(torch.float8_e4m3fn),
        f"{layer}.weight_scale": torch.tensor(0.5),
    }
    safetensors.torch.save_file(tensors, path)
    found = diffusion.weights(open_model_file(path))
    assert found.keys() == {"conv_in.weight", f"{layer}.weight"}
    assert (found[f"{layer}.weight"] == 1.5).all()


@pytest.mark.parametrize(
    "text",
    [b"{", b"[]", b"\xff\xfe\xfd", b"[" * 200_000, b'{"a":' * 500 + b"0" + b"}" * 500],
    ids=["cut", "list", "bytes", "endless", "nested"],
)
def test_a_marker_that_is_no_json_object_is_the_files_fault(tmp_path, text):
    marker = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    with pytest.raises(ModelFileError, match="^a.safetensors is damaged: 'comfy_quant' is not a JSON object"):
        scales.marker_in(marker, tmp_path / "a.safetensors")
