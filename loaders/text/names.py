"""llama.cpp's name for each layer, and ComfyUI's. Needs no ComfyUI.

`{}` is a block's number. A name stands for a layer with all its tensors, or for one tensor. `#0`, `#1` mark the pieces
of one layer, and None a tensor that no encoder in ComfyUI has a use for.
"""

Names = dict[str, str | None]


def _under(theirs: str, ours: str, **names: str) -> Names:
    return {theirs + name: ours + target for name, target in names.items()}


def _t5(up: str) -> Names:
    attention = {f"attn_{part}": f"0.SelfAttention.{part}" for part in "qkvo"}
    return {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm", "output": None} | _under(
        "enc.blk.{}.", "encoder.block.{}.layer.", **attention,
        attn_rel_b="0.SelfAttention.relative_attention_bias", attn_norm="0.layer_norm", ffn_norm="1.layer_norm",
        ffn_gate="1.DenseReluDense.wi_0", ffn_up=f"1.DenseReluDense.{up}", ffn_down="1.DenseReluDense.wo",
    )  # fmt: skip


def _decoder(root: str, outer: dict[str, str] | None = None, **block: str) -> Names:
    block = {
        **_QKV, **_MLP, **_QK_NORMS, "attn_output": "self_attn.o_proj", "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm", "post_attention_norm": "post_attention_layernorm",
    } | block  # fmt: skip
    return (
        {"output": "lm_head", "rope_freqs": None}  # ComfyUI computes the frequencies
        | _under("", root, token_embd="embed_tokens", output_norm="norm", **outer or {})
        | _under("blk.{}.", root + "layers.{}.", **block)
    )


def _clipped(names: dict[str, str]) -> dict[str, str]:
    """Gemma 4's towers wrap each matrix in a module that clamps its input and output."""
    return {name: f"{target}.linear" for name, target in names.items()}


_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_QK_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}

T5, UNGATED_T5 = _t5("wi_1"), _t5("wi")
LLAMA = _decoder("model.")
GEMMA = _decoder("model.", None, **_GEMMA)
GEMMA4 = _decoder(
    "model.",
    {
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    },
    **_GEMMA, inp_gate="per_layer_input_gate", proj="per_layer_projection", post_norm="post_per_layer_input_norm",
    **{"layer_output_scale.weight": "layer_scalar"},
)  # fmt: skip
QWEN35 = _decoder("model.language_model.") | _under(
    "blk.{}.", "model.language_model.layers.{}.linear_attn.",
    attn_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_alpha="in_proj_a", ssm_beta="in_proj_b", ssm_out="out_proj",
    ssm_conv1d="conv1d", ssm_norm="norm", ssm_a="A_log", **{"ssm_dt.bias": "dt_bias"},
)  # fmt: skip
GPT_OSS = _decoder(
    "", None, ffn_gate_inp="mlp.router", ffn_down_exps="mlp.experts.down_proj",
    ffn_gate_exps="mlp.experts.gate_up_proj#0", ffn_up_exps="mlp.experts.gate_up_proj#1",
    **{"attn_sinks.weight": "self_attn.sinks"},
)  # fmt: skip

# ---- Vision and audio towers

_QWEN_PATCHES: Names = {
    "v.patch_embd.weight": "visual.patch_embed.proj#0.weight",
    "v.patch_embd.weight.1": "visual.patch_embed.proj#1.weight",
    "v.patch_embd.bias": "visual.patch_embed.proj.bias",
}
QWEN25_TOWER = (
    _QWEN_PATCHES
    | {"mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2", "v.post_ln": "visual.merger.ln_q"}
    | _under(
        "v.blk.{}.", "visual.blocks.{}.", **_MLP, attn_q="attn.qkv#0", attn_k="attn.qkv#1", attn_v="attn.qkv#2",
        attn_qkv="attn.qkv", attn_out="attn.proj", ln1="norm1", ln2="norm2",
    )
)  # fmt: skip
QWEN3_TOWER = (
    _QWEN_PATCHES
    | {"mm.0": "visual.merger.linear_fc1", "mm.2": "visual.merger.linear_fc2", "v.post_ln": "visual.merger.norm"}
    | {"v.position_embd": "visual.pos_embed"}
    | _under("v.deepstack.{}.", "visual.deepstack_merger_list.{}.", norm="norm", fc1="linear_fc1", fc2="linear_fc2")
    | _under(
        "v.blk.{}.", "visual.blocks.{}.", attn_qkv="attn.qkv", attn_out="attn.proj", ln1="norm1", ln2="norm2",
        ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2",
    )
)  # fmt: skip
GEMMA3_TOWER = (
    {"mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight"}
    | _under("mm.", "multi_modal_projector.", soft_emb_norm="mm_soft_emb_norm")
    | _under(
        "v.", "vision_model.", patch_embd="embeddings.patch_embedding", position_embd="embeddings.position_embedding",
        post_ln="post_layernorm",
    )
    | _under(
        "v.blk.{}.", "vision_model.encoder.layers.{}.", **_QKV, attn_out="self_attn.out_proj",
        ln1="layer_norm1", ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2",
    )
)  # fmt: skip

_GEMMA4_PROJECTORS: Names = {
    "mm.input_projection": "multi_modal_projector.embedding_projection",
    "mm.a.input_projection": "audio_projector.embedding_projection",
}
_GEMMA4_AUDIO = (
    {f"a.conv1d.{n}": f"audio_model.subsample_conv_projection.layer{n}.conv" for n in (0, 1)}
    | {f"a.conv1d.{n}.norm": f"audio_model.subsample_conv_projection.layer{n}.norm" for n in (0, 1)}
    | {"a.input_projection": "audio_model.subsample_conv_projection.input_proj_linear"}
    | {"a.pre_encode.out": "audio_model.output_proj"}
    | _under(
        "a.blk.{}.", "audio_model.layers.{}.",
        **_clipped({
            **_QKV, "attn_out": "self_attn.post", "conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end",
            "ffn_up": "feed_forward1.ffw_layer_1", "ffn_down": "feed_forward1.ffw_layer_2",
            "ffn_up_1": "feed_forward2.ffw_layer_1", "ffn_down_1": "feed_forward2.ffw_layer_2",
        }),
        attn_k_rel="self_attn.relative_k_proj", attn_pre_norm="norm_pre_attn", attn_post_norm="norm_post_attn",
        ffn_norm="feed_forward1.pre_layer_norm", ffn_post_norm="feed_forward1.post_layer_norm",
        ffn_norm_1="feed_forward2.pre_layer_norm", ffn_post_norm_1="feed_forward2.post_layer_norm",
        conv_dw="lconv1d.depthwise_conv1d", conv_norm="lconv1d.pre_layer_norm", norm_conv="lconv1d.conv_norm",
        ln2="norm_out", **{"per_dim_scale.weight": "self_attn.per_dim_scale"},
    )
)  # fmt: skip
GEMMA4_TOWER = (
    _GEMMA4_PROJECTORS
    | _GEMMA4_AUDIO
    | {"v.position_embd.weight": "vision_model.patch_embedder.position_embedding_table"}
    | _under("v.", "vision_model.", patch_embd="patch_embedder.input_proj", std_bias="std_bias", std_scale="std_scale")
    | _under(
        "v.blk.{}.", "vision_model.encoder.layers.{}.", **_clipped({**_QKV, **_MLP, "attn_out": "self_attn.o_proj"}),
        **_QK_NORMS, ln1="input_layernorm", attn_post_norm="post_attention_layernorm",
        ln2="pre_feedforward_layernorm", ffn_post_norm="post_feedforward_layernorm",
    )
)  # fmt: skip
GEMMA4_UNIFIED_TOWER = _GEMMA4_PROJECTORS | {
    "v.patch_embd": "vision_model.patch_dense",
    "v.patch_norm.1": "vision_model.patch_ln1",
    "v.patch_norm.2": "vision_model.patch_ln2",
    "v.patch_norm.3": "vision_model.pos_norm",
    "v.position_embd.weight": "vision_model.pos_embedding",
}

# ---- By llama.cpp's architecture, and by an mmproj's projector type

ENCODERS = {
    "t5": T5,
    "t5 without a gate": UNGATED_T5,
    **dict.fromkeys(("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), LLAMA),
    "qwen35": QWEN35,
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma4": GEMMA4,
    "gpt-oss": GPT_OSS,
}
TOWERS = {
    "qwen2.5vl_merger": QWEN25_TOWER,
    "qwen3vl_merger": QWEN3_TOWER,
    "qwen3vl_merger with deepstack": QWEN3_TOWER,
    "gemma3": GEMMA3_TOWER,
    "gemma4v": GEMMA4_TOWER,
    "gemma4uv": GEMMA4_UNIFIED_TOWER,
}
TOWERS_OF = {
    "qwen2vl": ("qwen2.5vl_merger",),
    "qwen3vl": ("qwen3vl_merger with deepstack",),
    "qwen35": ("qwen3vl_merger",),
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4v", "gemma4uv"),
}
