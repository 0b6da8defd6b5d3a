"""The models whose sequence can be split, and what each kind of block needs in order to run on some of its tokens.

A model is listed only if its own code treats each token by itself from its first block to its last.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.parallel.tokens import Tokens

Arguments = dict[str, Any]  # of a block's or a model's forward, by name
Streams = dict[str, Tokens]  # by the argument that holds them


@dataclass(frozen=True)
class BlockRule:
    """Facts about one class of ComfyUI's blocks. `sequence` holds each block to them, and says so if they fail."""

    streams: tuple[str, ...]  # the arguments that hold tokens, in attention's order
    results: tuple[str, ...]  # for each result, the stream whose tokens it has
    # Fits the other arguments to this rank, given attention's tokens and each stream's, and takes out the mask.
    localize: Callable[[Arguments, Tokens, Streams], Tensor | None]
    unsplit: str  # matches the layers whose input is the same on every rank
    optional: tuple[str, ...] = ()  # what `localize` fits if it is given. Under a new name it would be passed over
    attention: str = ""  # the part of the block whose attention spans the ranks; cross-attention stays local
    dim: int = 1  # along which the streams are split


def _flux(arguments: Arguments, joint: Tokens, streams: Streams) -> Tensor | None:
    if arguments["pe"] is not None:
        arguments["pe"] = joint.own(arguments["pe"], 2)
    for name, stream in (("modulation_dims", "x"), ("modulation_dims_img", "img"), ("modulation_dims_txt", "txt")):
        if spans := arguments.get(name):
            cut = streams[stream].own_before
            arguments[name] = [(cut(start), cut(end), index) for start, end, index in spans]
    mask: Tensor | None = arguments.pop("attn_mask", None)
    return mask


def _qwen(arguments: Arguments, joint: Tokens, streams: Streams) -> Tensor | None:
    arguments["image_rotary_emb"] = joint.own(arguments["image_rotary_emb"], 2)
    arguments["timestep_zero_index"] = streams["hidden_states"].own_before(arguments.get("timestep_zero_index"))
    text_mask = arguments["encoder_hidden_states_mask"]
    if text_mask is None:
        return None
    arguments["encoder_hidden_states_mask"] = None
    image: Tensor = arguments["hidden_states"]
    mask = image.new_zeros(len(image), 1, len(joint))
    mask[:, 0, : text_mask.shape[-1]] = text_mask
    return mask


def _lens(arguments: Arguments, joint: Tokens, streams: Streams) -> Tensor | None:
    arguments["freqs_cis"] = joint.own(arguments["freqs_cis"], 2)
    mask = arguments.pop("attention_mask", None)
    return None if mask is None else torch.as_tensor(mask, dtype=arguments["hidden_states"].dtype)


def _krea(arguments: Arguments, joint: Tokens, streams: Streams) -> Tensor | None:
    arguments["freqs"] = joint.own(arguments["freqs"], 2)
    arguments["timestep_zero_index"] = joint.own_before(arguments.get("timestep_zero_index"))
    mask: Tensor | None = arguments.pop("mask", None)
    return mask


def _wan(arguments: Arguments, joint: Tokens, streams: Streams) -> None:
    from comfy.ldm.wan.model import repeat_e

    arguments["freqs"] = joint.own(arguments["freqs"])
    if "c" in streams:  # a VACE block also takes the model's input
        arguments["x"] = joint.own(arguments["x"])
    timesteps = arguments["e"]
    if timesteps.ndim == 4 and timesteps.shape[1] > 1:  # one for each frame, which becomes one for each own token
        frames = torch.arange(timesteps.shape[1], device=timesteps.device)[None]
        frame_by_token = repeat_e(frames, torch.empty(0, len(joint)))
        arguments["e"] = timesteps[:, joint.own(frame_by_token)[0]]


def _ltx(arguments: Arguments, joint: Tokens, streams: Streams) -> Tensor | None:
    rotation, is_split = arguments["pe"]
    arguments["pe"] = joint.own(rotation), is_split
    if arguments["timestep"].shape[1] > 1:
        arguments["timestep"] = joint.own(arguments["timestep"])
    mask = arguments.pop("self_attention_mask", None)
    if not isinstance(mask, Tensor | None):
        raise NibbleError("LTX-Video guides with an attention mask cannot run in parallel. Bypass the Parallel node.")
    return mask


def _cosmos(arguments: Arguments, joint: Tokens, streams: Streams) -> None:
    arguments["rope_emb_L_1_1_D"] = joint.own(arguments["rope_emb_L_1_1_D"])
    positions = arguments.get("extra_per_block_pos_emb")
    if positions is not None:
        arguments["extra_per_block_pos_emb"] = streams["x_B_T_H_W_D"].own(positions, 2)


_TEXT_AND_IMAGE = ("encoder_hidden_states", "hidden_states")
_MODULATIONS = r"(img|txt)_mod\."

_DOUBLE = BlockRule(
    streams=("txt", "img"),
    results=("img", "txt"),
    localize=_flux,
    unsplit=_MODULATIONS,
    optional=("attn_mask", "modulation_dims_img", "modulation_dims_txt"),
)
_SINGLE = BlockRule(("x",), ("x",), _flux, unsplit=r"modulation\.", optional=("attn_mask", "modulation_dims"))
_QWEN = BlockRule(_TEXT_AND_IMAGE, _TEXT_AND_IMAGE, _qwen, unsplit=_MODULATIONS, optional=("timestep_zero_index",))
_LENS = BlockRule(_TEXT_AND_IMAGE[::-1], _TEXT_AND_IMAGE, _lens, unsplit=_MODULATIONS, optional=("attention_mask",))
_KREA = BlockRule(("x",), ("x",), _krea, unsplit=r"mod\b", optional=("mask", "timestep_zero_index"))
_WAN = BlockRule(("x",), ("x",), _wan, unsplit=r"cross_attn\.(norm_)?[kv]", attention="self_attn")
_VACE = BlockRule(("c",), ("c", "c"), _wan, unsplit=_WAN.unsplit, attention="self_attn")
_LTX = BlockRule(
    streams=("x",),
    results=("x",),
    localize=_ltx,
    unsplit=r"attn2\.(to_[kv]|k_)",
    optional=("self_attention_mask",),
    attention="attn1",
)
_COSMOS = BlockRule(
    streams=("x_B_T_H_W_D",),
    results=("x_B_T_H_W_D",),
    localize=_cosmos,
    unsplit=r"adaln_|cross_attn\.[kv]_",
    optional=("extra_per_block_pos_emb",),
    attention="self_attn",
    dim=2,
)
_FLUX = {"double_blocks": _DOUBLE, "single_blocks": _SINGLE}

# By class under comfy.ldm, the model's lists of blocks. The last list runs last.
FAMILIES: dict[str, dict[str, BlockRule]] = {
    "flux.model.Flux": _FLUX,
    "chroma.model.Chroma": _FLUX,
    "hunyuan_video.model.HunyuanVideo": _FLUX,
    "qwen_image.model.QwenImageTransformer2DModel": {"transformer_blocks": _QWEN},
    "mage_flow.model.MageFlowTransformer2DModel": {"transformer_blocks": _QWEN},
    "lens.model.LensTransformer2DModel": {"transformer_blocks": _LENS},
    "krea2.model.SingleStreamDiT": {"blocks": _KREA},
    "wan.model.WanModel": {"blocks": _WAN},
    "wan.model.CameraWanModel": {"blocks": _WAN},
    "wan.model.VaceWanModel": {"vace_blocks": _VACE, "blocks": _WAN},
    "lightricks.model.LTXVModel": {"transformer_blocks": _LTX},
    "cosmos.predict2.MiniTrainDIT": {"blocks": _COSMOS},
    "anima.model.Anima": {"blocks": _COSMOS},
}


def changed(net: Module, how: str) -> NibbleError:
    """For a model that is not as its rules say."""
    return NibbleError(
        f"This {type(net).__name__} {how}, so its sequence cannot be split. Another pack or a newer ComfyUI may have "
        "changed it. Update ComfyUI-Nibble, or bypass the Parallel node."
    )


def stream_of(layer_name: str, streams: list[str]) -> str:
    """Which of its block's streams a layer works on."""
    is_text = bool(re.search(r"txt_|add_", layer_name))
    for stream in streams:
        if (stream in ("txt", "encoder_hidden_states")) == is_text:
            return stream
    return streams[0]


def blocks_of(net: Module) -> dict[str, BlockRule]:
    """By module name. Empty if the model cannot be split; a subclass of a listed model may do anything."""
    family = f"{type(net).__module__}.{type(net).__name__}".removeprefix("comfy.ldm.")
    children = dict(net.named_children())
    blocks: dict[str, BlockRule] = {}
    for name, rule in FAMILIES.get(family, {}).items():
        if name not in children:
            raise changed(net, f"has no {name}")
        blocks |= {f"{name}.{index}": rule for index, _ in children[name].named_children()}
    return blocks
