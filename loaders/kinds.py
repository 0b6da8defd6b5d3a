"""What a file seems to be, by its tensors' names. For reports and messages only: ComfyUI decides what loads."""

import re
from dataclasses import dataclass

from comfy_nibble.loaders.stored import ModelFile


@dataclass(frozen=True)
class Kind:
    name: str
    folder: str | None = None  # under ComfyUI's models folder
    node: str | None = None

    @property
    def advice(self) -> str:
        return f"Put it in models/{self.folder} and load it with the {self.node} node."


DIFFUSION_MODEL = Kind("diffusion model", "diffusion_models", "NibbleLoadModel")
CHECKPOINT = Kind("checkpoint", "checkpoints", "NibbleLoadCheckpoint")
TEXT_ENCODER = Kind("text encoder or language model", "text_encoders", "NibbleLoadTextEncoder")
VISION_TOWER = Kind("text encoder's vision tower (mmproj)", "text_encoders", "NibbleLoadTextEncoder")
CLIP_VISION = Kind("CLIP vision model", "clip_vision", "CLIPVisionLoader")
VAE = Kind("VAE", "vae", "NibbleLoadVAE")
CONTROLNET = Kind("ControlNet", "controlnet", "NibbleLoadControlNet")
LORA = Kind("LoRA", "loras", "LoraLoader")
ADD_ON = Kind("VACE module, which adds to a Wan model", "diffusion_models", "NibbleLoadModel")
UNKNOWN = Kind("model of an unknown kind")

_TIMESTEP = r"^(?!vae\.|first_stage_model\.|decoder\.(up|mid|last|timestep|time_embedder))(.*[._])?" + (
    r"(time_in|t_embedder\d?|t_embedding|time_embed\w*|time_\w+_embed|timestep_\w+|adaln_single|tmlp|emb_in|img_in|clf)\."
)
_DECODER = r"(^|\.)decoder\.(conv_in|conv1|up|up_blocks|upsamples|mid|middle|\d+)\.|^(taesd_decoder|vocoder)\."
_TOKENS = r"(^|\.)(token_embd|embed_tokens|token_embedding|word_embeddings|shared)\.weight$"
# The first kind wins of which every pattern matches some name.
_SIGNS = [
    # Merges leave stray LoRA and ControlNet tensors in many checkpoints.
    (CHECKPOINT, [r"^model\.diffusion_model\.", r"^(vae|first_stage_model)\.decoder\."]),
    (CONTROLNET, [r"^lora_controlnet$|(^|\.)(input_hint_block|controlnet_\w+|control_img_in|after_proj_list)\."]),
    (LORA, [r"[._](lora_(up|down|[ABab])|lora\.(up|down)|lokr_w1|hada_w1_a|oft_blocks)\b"]),
    (CHECKPOINT, [_TIMESTEP, r"^(vae|first_stage_model|text_encoders|cond_stage_model|conditioner\.embedders)\."]),
    (DIFFUSION_MODEL, [_TIMESTEP]),
    (ADD_ON, [r"(^|\.)vace_blocks\."]),
    (TEXT_ENCODER, [_TOKENS]),
    (VISION_TOWER, [r"^[va]\.blk\."]),
    (CLIP_VISION, [r"^vision_model\."]),
    (VAE, [_DECODER]),
]


def kind_of(file: ModelFile) -> Kind:
    for kind, patterns in _SIGNS:
        if all(any(map(re.compile(pattern).search, file.tensors)) for pattern in patterns):
            return kind
    return UNKNOWN
