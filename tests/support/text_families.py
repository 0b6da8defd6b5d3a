"""Each family of text encoder at a small size, as transformers and ComfyUI are told it. Imports neither.

A width or depth that looks large is one by which ComfyUI detects the family.
"""

from dataclasses import dataclass, field

IDS = [[2, 17, 260, 33, 101, 7, 289, 54, 200, 9, 150, 1]]
REAL = {"flan-t5": "google/flan-t5-small", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@dataclass(frozen=True)
class Family:
    model: str  # transformers' class
    clip_type: str
    option: str  # the key of ComfyUI's model_options that takes `sizes`
    sizes: dict
    theirs: dict = field(default_factory=dict)  # what transformers must be told to match ComfyUI's constants
    towers: dict = field(default_factory=dict)  # transformers' vision_config and audio_config
    ours: dict = field(default_factory=dict)  # where ComfyUI's sizes differ
    tokenizer: str | None = None


def _sizes(width, layers=4, heads=2, kv_heads=1, vocabulary=320, **more):
    return {
        "hidden_size": width, "intermediate_size": 96, "num_hidden_layers": layers, "vocab_size": vocabulary,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more,
    }  # fmt: skip


def _rope(theta, kind="default", **more):
    return {"rope_type": kind, "rope_theta": theta, **more}


def _layers(count, period, usual="sliding_attention"):
    return [usual if (n + 1) % period else "full_attention" for n in range(count)]


_T5 = {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_heads": 2, "num_layers": 2, "vocab_size": 32128}
_YARN = {"factor": 1.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "num_heads": 2}
GEMMA_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA3_TOWER = GEMMA_TOWER | {"image_size": 224, "patch_size": 14}
GEMMA4_TOWER = GEMMA_TOWER | {"head_dim": 32, "position_embedding_size": 128}
GEMMA4_AUDIO = {"hidden_size": 1024, "num_hidden_layers": 1, "output_proj_dims": 64}
UNIFIED_TOWER = {"mm_embed_dim": 64, "output_proj_dims": 64}
_GEMMA4 = {"use_bidirectional_attention": None, "global_head_dim": 512}

FAMILIES = {
    "t5": Family("T5EncoderModel", "stable_audio", "t5base_model_config", _T5, tokenizer="flan-t5"),
    "umt5": Family(
        "UMT5ForConditionalGeneration", "ace", "_model_config", _T5, {"feed_forward_proj": "gated-gelu"},
        tokenizer="flan-t5",
    ),
    "mistral3": Family(
        "Ministral3ForCausalLM", "flux2", "ministral3_3b_model_config", _sizes(3072, heads=4, kv_heads=2),
        {"head_dim": 128, "tie_word_embeddings": True, "max_position_embeddings": 4096,
         "rope_parameters": _rope(1e6, "yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)},
        tokenizer="tekken",
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", "omnigen2", "qwen25_3b_model_config", _sizes(256, kv_heads=2),
        {"rope_parameters": _rope(1e6)},
    ),
    "qwen2vl": Family(
        "Qwen2_5_VLForConditionalGeneration", "qwen_image", "qwen25_7b_model_config", _sizes(512, heads=4, kv_heads=4),
        {"rms_norm_eps": 1e-6, "rope_parameters": _rope(1e6, mrope_section=[16, 24, 24])},
        {"vision_config": QWEN_TOWER | {"out_hidden_size": 512, "fullatt_block_indexes": [2]}},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM", "stable_diffusion", "qwen3_06b_model_config", _sizes(1024, vocabulary=4200),
        {"head_dim": 128, "tie_word_embeddings": True, "rope_parameters": _rope(1e6)}, ours={"vocab_size": 4160},
    ),
    "qwen3vl": Family(
        "Qwen3VLForConditionalGeneration", "qwen_image", "qwen3vl_8b_model_config", _sizes(256),
        {"head_dim": 128, "rope_parameters": _rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)},
        {"vision_config": QWEN_TOWER | {"out_hidden_size": 256, "deepstack_visual_indexes": [0, 2]}},
    ),
    "qwen35": Family(
        "Qwen3_5ForConditionalGeneration", "stable_diffusion", "qwen35_2b_model_config",
        _sizes(
            256, 4, vocabulary=4200, layer_types=_layers(4, 4, "linear_attention"), linear_num_key_heads=2,
            linear_num_value_heads=6, linear_key_head_dim=32, linear_value_head_dim=32,
        ),
        {"head_dim": 256, "tie_word_embeddings": True,
         "rope_parameters": _rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)},
        {"vision_config": QWEN_TOWER | {"out_hidden_size": 256}},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM", "lumina2", "gemma2_2b_model_config", _sizes(64, vocabulary=512),
        {"attn_logit_softcapping": 1e6}, tokenizer="gemma",
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration", "ltxv", "_model_config", _sizes(64, 48, heads=1, vocabulary=4200),
        {"rope_parameters": {"sliding_attention": _rope(1e4), "full_attention": _rope(1e6, "linear", factor=8.0)}},
        {"vision_config": GEMMA3_TOWER | {"vision_use_head": False}}, {"vocab_size": 4264}, "gemma",
    ),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration", "stable_diffusion", "gemma4_model_config",
        _sizes(64, 35, heads=1, hidden_size_per_layer_input=32, num_kv_shared_layers=20, use_double_wide_mlp=True),
        _GEMMA4 | {"layer_types": _layers(35, 5), "vocab_size_per_layer_input": 320},
        {"vision_config": GEMMA4_TOWER | {"num_key_value_heads": 2, "use_clipped_linears": True},
         "audio_config": GEMMA4_AUDIO},
        tokenizer="gemma4",
    ),
    "gemma4 unified": Family(
        "Gemma4UnifiedForConditionalGeneration", "stable_diffusion", "gemma4_model_config", _sizes(96, 48, heads=1),
        _GEMMA4 | {"layer_types": _layers(48, 6), "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"vision_config": UNIFIED_TOWER, "audio_config": {"audio_embed_dim": 640}}, tokenizer="gemma4",
    ),
    "gpt-oss": Family(
        "GptOssForCausalLM", "lens", "gpt_oss_config", _sizes(64, num_local_experts=4, num_experts_per_tok=2),
        tokenizer="gpt-4o",
    ),
}  # fmt: skip
FUSED = ("mistral3", "qwen2")  # converted with --fuse-qkv
WITH_TOWERS = [name for name, family in FAMILIES.items() if family.towers]
