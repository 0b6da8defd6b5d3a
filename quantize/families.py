"""What a tensor's name says about it: in any model, and in the families that we know. Data, and no ComfyUI."""

import re
from collections.abc import Collection
from dataclasses import dataclass

# Raise this with any change, here or in the presets, plans or encoders, that alters an output: it keys the cache.
RECIPE_VERSION = 3
EARLIER_RECIPE_VERSIONS = (2,)  # released ones, whose cache entries may still serve

IN_A_BLOCK = re.compile(r"(^|\.)\d+\.([^.]+\.)*[^.\d][^.]*\.(\d+\.)*weight$|(blocks?|layers?)[._]?\d+\.")
# For a model without numbered blocks. In the others, all that is outside the blocks is an input or output layer.
AT_AN_EDGE = re.compile(r"embed|_in\.|final|(^|[._])(head|in|out|input|output|first|last)(_proj)?\.")
CONTROL_OUTPUT = re.compile(r"^controlnet_\w*blocks\.|(before|after)_proj")
TOKEN_TABLE = re.compile(
    r"(^|[._])(token_embd|embed_tokens\w*|word_embeddings|shared|lm_head)\.weight$|^output\.weight$"
)

ROLES = {
    "value": re.compile(r"\.(v|to_v|v_proj|add_v_proj|attn_v|wv|w[12]v)\.weight$"),
    "qkv": re.compile(r"[._](qkv|Wqkv|qkv_proj)\.weight$"),
    "down": re.compile(r"(ffn\.2|net\.2|down_proj|ffn_down|\.w2|DenseReluDense\.wo|mlp\.layer2|mlp\.c_proj)\.weight$"),
}
# ComfyUI's detection takes these layers' width from the stored tensor, which a 4-bit native format halves.
# Where ComfyUI is at hand, `built_model` asks it as well.
WIDTH_IS_READ = re.compile(
    r"(transformer_blocks\.0\.attn2\.to_k|(^|\.)blocks\.0\.(cross_attn\.k|norm1\.linear)|0\.self_attn\.to_qkv)\.weight$"
)
# Only its 10,240 rows tell T5-XXL from Pile-T5-XL and mT5-XL, whose scales ComfyUI's own loader ignores.
T5_WIDTH = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str  # GGUF's `general.architecture`. For a diffusion model, one that ComfyUI-GGUF accepts.
    sign: str  # matches the name of some tensor
    keep: str = "$^"  # matrices in numbered blocks that stay in high precision
    # Layers whose weight's dtype the model casts its inputs to. In ComfyUI-GGUF that is the file's, so it must be F32.
    sets_dtype: str = "$^"
    ends: str | None = None  # the stack of blocks whose first and last get the preset's "end" type
    scaled: bool = True  # False: ComfyUI's own loader ignores scales here, so native presets write plain FP8
    foreign: bool = False  # diffusers' names, which ComfyUI can translate
    published: tuple[str, str] | None = None  # a substitution that undoes ComfyUI's renaming on load


_SCALES = r"(?<=(query|..key)_norm\.)weight$", "scale"
UNKNOWN = Family("unknown", "flux", "")
# The first that matches wins.
DIFFUSION = [
    Family("Hunyuan Video", "hyvid", r"txt_in\.individual_token_refiner\.", r"txt_in\.|byt5_in\."),
    Family(
        "Hunyuan3D 2.1", "flux", r"^blocks\.0\.attn1\.k_norm\.", r"attn2\.to_k\.", r"attn2\.to_k\.|^[tx]_embedder\."
    ),
    Family("CogVideoX", "flux", r"^blocks\.0\.norm1\.linear\.", sets_dtype=r"^patch_embed\."),
    Family("Chroma", "flux", r"^distilled_guidance_layer\.", r"distilled_guidance_layer\.", published=_SCALES),
    Family("Flux 2", "flux", r"^double_stream_modulation_img\.lin\.", published=_SCALES),
    Family("Flux", "flux", r"^double_blocks\.\d+\.img_attn\.", published=_SCALES),
    Family("PixelDiT", "flux", r"(^|\.)pixel_blocks\.", r"pixel_blocks\..*adaLN"),  # ComfyUI splits these on load
    Family("SD3", "sd3", r"^joint_blocks\."),
    Family("AuraFlow", "aura", r"^double_layers\."),
    Family("HiDream", "hidream", r"^double_stream_blocks\.", r"caption_projection\."),
    Family("SDXL", "sdxl", r"^label_emb\.0\.0\."),
    Family("SD 1 or 2", "sd1", r"^input_blocks\."),
    Family("Wan", "wan", r"^head\.modulation$|^vace_blocks\.", r"img_emb\.|_encoder\.|frame_packer\."),
    Family("LTX", "ltxv", r"^patchify_proj\.", r"to_gate_logits\."),
    Family("Anima", "cosmos", r"^llm_adapter\.", r"llm_adapter\.|adaln_modulation"),
    Family("Cosmos", "cosmos", r"^blocks\.0\.mlp\.layer1\.|^blocks\.block0\.", r"(?i:adaln_modulation)"),
    Family("Qwen-Image", "qwen_image", r"^txt_norm\.", ends="transformer_blocks"),
    Family("Z-Image", "lumina2", r"^noise_refiner\.0\.attention\.to_q\.", r"_refiner\.", scaled=False, foreign=True),
    Family("Z-Image or Lumina 2", "lumina2", r"^cap_embedder\.", r"_refiner\."),
    Family("AuraFlow", "aura", r"^joint_transformer_blocks\.", scaled=False, foreign=True),
    Family("Flux", "flux", r"^single_transformer_blocks\.0\.proj_mlp\.", scaled=False, foreign=True),
    Family("SD3 or PixArt", "sd3", r"^pos_embed\.proj\.", scaled=False, foreign=True),
    Family("diffusers UNet", "sdxl", r"^down_blocks\.0\.resnets\.", scaled=False),
    UNKNOWN,
]
_TOWERS = r"(^|\.)(visual|vision_model|vision_tower|audio_model)\..*(merger|patch_embed)"
CLIP = Family("CLIP", "nibble", r"(^|\.)(text_model\.encoder\.layers|transformer\.resblocks)\.", scaled=False)
TEXT = [
    Family("T5-XXL", "t5encoder", r"^(encoder\.block|enc\.blk)\.23\."),
    Family("T5", "t5encoder", r"^(encoder\.block|enc\.blk)\.", scaled=False),
    Family("T5Gemma", "nibble", r"\.pre_self_attn_layernorm\.", scaled=False),
    Family("Gemma", "nibble", r"\.pre_feedforward_layernorm\.", _TOWERS),
    Family("Qwen3", "qwen3", r"^model\.layers\.0\.self_attn\.q_norm\.", _TOWERS),
    Family("language model", "nibble", r"layers\.0\.post_attention_layernorm\.|^blk\.", _TOWERS),
    CLIP,
    Family("another encoder", "nibble", "", scaled=False),
]


def family_of(names: Collection[str], among: list[Family]) -> Family:
    return next(family for family in among if any(map(re.compile(family.sign).search, names)))
