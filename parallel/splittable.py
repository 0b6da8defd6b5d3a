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

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Block:
    streams: tuple[str, ...]  # the arguments that hold tokens, in attention's order
    results: tuple[str, ...]  # for each result, the stream whose tokens it has
    # Fits the other arguments to this rank, given attention's tokens and each stream's, and takes out the mask.
    localize: Callable[[Arguments, Tokens, dict[str, Tokens]], Tensor | None]
    unsplit: str  # matches the layers whose input is the same on every rank
    attention: str = ""  # the part of the block whose attention spans the ranks; cross-attention stays local
    dim: int = 1  # along which the streams are split


def _spans(spans: Any, tokens: Tokens) -> Any:
    return spans and [(tokens.own_before(start), tokens.own_before(end), index) for start, end, index in spans]


def _flux(a: Arguments, joint: Tokens, streams: dict[str, Tokens]) -> Tensor | None:
    a["pe"] = None if a["pe"] is None else joint.own(a["pe"], 2)
    for name, stream in (("modulation_dims", "x"), ("modulation_dims_img", "img"), ("modulation_dims_txt", "txt")):
        if name in a:
            a[name] = _spans(a[name], streams[stream])
    mask: Tensor | None = a.pop("attn_mask", None)
    return mask


def _qwen(a: Arguments, joint: Tokens, streams: dict[str, Tokens]) -> Tensor | None:
    a["image_rotary_emb"] = joint.own(a["image_rotary_emb"], 2)
    a["timestep_zero_index"] = streams["hidden_states"].own_before(a.get("timestep_zero_index"))
    text, a["encoder_hidden_states_mask"] = a["encoder_hidden_states_mask"], None
    if text is None:
        return None
    mask: Tensor = a["hidden_states"].new_zeros(len(a["hidden_states"]), 1, len(joint))
    mask[:, 0, : text.shape[-1]] = text
    return mask


def _lens(a: Arguments, joint: Tokens, _: Any) -> Tensor | None:
    a["freqs_cis"] = joint.own(a["freqs_cis"], 2)
    mask = a.pop("attention_mask", None)
    return None if mask is None else torch.as_tensor(mask, dtype=a["hidden_states"].dtype)


def _krea(a: Arguments, joint: Tokens, _: Any) -> Tensor | None:
    a["freqs"], a["timestep_zero_index"] = joint.own(a["freqs"], 2), joint.own_before(a.get("timestep_zero_index"))
    mask: Tensor | None = a.pop("mask", None)
    return mask


def _wan(a: Arguments, joint: Tokens, streams: dict[str, Tokens]) -> None:
    from comfy.ldm.wan.model import repeat_e

    a["freqs"] = joint.own(a["freqs"])
    if "c" in streams:  # a VACE block also takes the model's input
        a["x"] = joint.own(a["x"])
    if a["e"].ndim == 4 and a["e"].shape[1] > 1:  # a timestep for each frame
        frames = torch.arange(a["e"].shape[1], device=a["e"].device)[None]
        a["e"] = a["e"][:, joint.own(repeat_e(frames, torch.empty(0, len(joint))))[0]]


def _ltx(a: Arguments, joint: Tokens, _: Any) -> Tensor | None:
    rotation, is_split = a["pe"]
    a["pe"] = joint.own(rotation), is_split
    if a["timestep"].shape[1] > 1:
        a["timestep"] = joint.own(a["timestep"])
    mask = a.pop("self_attention_mask", None)
    if not isinstance(mask, Tensor | None):
        raise NibbleError("LTX-Video guides with an attention mask cannot run in parallel. Bypass the Parallel node.")
    return mask


def _cosmos(a: Arguments, joint: Tokens, streams: dict[str, Tokens]) -> None:
    a["rope_emb_L_1_1_D"] = joint.own(a["rope_emb_L_1_1_D"])
    if a.get("extra_per_block_pos_emb") is not None:
        a["extra_per_block_pos_emb"] = streams["x_B_T_H_W_D"].own(a["extra_per_block_pos_emb"], 2)


_JOINT = ("encoder_hidden_states", "hidden_states")
_DOUBLE = Block(("txt", "img"), ("img", "txt"), _flux, r"(img|txt)_mod\.")
_SINGLE = Block(("x",), ("x",), _flux, r"modulation\.")
_QWEN = Block(_JOINT, _JOINT, _qwen, r"(img|txt)_mod\.")
_WAN = Block(("x",), ("x",), _wan, r"cross_attn\.(norm_)?[kv]", "self_attn")
_VACE = Block(("c",), ("c", "c"), _wan, _WAN.unsplit, "self_attn")
_FLUX = {"double_blocks": _DOUBLE, "single_blocks": _SINGLE}
_COSMOS = {
    "blocks": Block(("x_B_T_H_W_D",), ("x_B_T_H_W_D",), _cosmos, r"adaln_|cross_attn\.[kv]_", "self_attn", dim=2)
}

# By class under comfy.ldm, the model's lists of blocks. The last list runs last.
FAMILIES: dict[str, dict[str, Block]] = {
    "flux.model.Flux": _FLUX,
    "chroma.model.Chroma": _FLUX,
    "hunyuan_video.model.HunyuanVideo": _FLUX,
    "qwen_image.model.QwenImageTransformer2DModel": {"transformer_blocks": _QWEN},
    "mage_flow.model.MageFlowTransformer2DModel": {"transformer_blocks": _QWEN},
    "lens.model.LensTransformer2DModel": {"transformer_blocks": Block(_JOINT[::-1], _JOINT, _lens, _QWEN.unsplit)},
    "krea2.model.SingleStreamDiT": {"blocks": Block(("x",), ("x",), _krea, r"mod\b")},
    "wan.model.WanModel": {"blocks": _WAN},
    "wan.model.CameraWanModel": {"blocks": _WAN},
    "wan.model.VaceWanModel": {"vace_blocks": _VACE, "blocks": _WAN},
    "lightricks.model.LTXVModel": {"transformer_blocks": Block(("x",), ("x",), _ltx, r"attn2\.(to_[kv]|k_)", "attn1")},
    "cosmos.predict2.MiniTrainDIT": _COSMOS,
    "anima.model.Anima": _COSMOS,
}


def stream_of(layer_name: str, streams: list[str]) -> str:
    """Which of its block's streams a layer works on."""
    is_text = bool(re.search(r"txt_|add_", layer_name))
    return max(streams, key=lambda stream: (stream in ("txt", "encoder_hidden_states")) == is_text)


def blocks_of(net: Module) -> dict[str, Block]:
    """By module name. Empty if the model cannot be split; a subclass of a listed model may do anything."""
    lists = FAMILIES.get(f"{type(net).__module__}.{type(net).__name__}".removeprefix("comfy.ldm."), {})
    return {f"{name}.{i}": rule for name, rule in lists.items() for i in range(len(getattr(net, name, ())))}
