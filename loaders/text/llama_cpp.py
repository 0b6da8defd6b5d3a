"""A file under llama.cpp's names, as a state dict under ComfyUI's. Needs no ComfyUI."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders import scales
from comfy_nibble.loaders.stored import ModelFile, StoredTensor, View, damaged, listed
from comfy_nibble.loaders.text import conventions
from comfy_nibble.loaders.text.conventions import Convention, architecture, setting
from comfy_nibble.loaders.text.names import Names

Tensors = dict[str, StoredTensor]

_NUMBER = re.compile(r"(?:(?<=blk\.)|(?<=deepstack\.))\d{1,4}(?=\.)")
_PIECE = re.compile(r"#\d")
_MOST_BETWEEN = 0.02  # of a layer's bytes: what lies between its pieces goes to the device with them
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")
_LEAVES = {"scale": "weight_scale"} | {leaf: leaf for leaf in ("weight", "bias", "input_scale", *_CLAMPS)}
_USE_ANOTHER = "Update ComfyUI-Nibble, or use another conversion of this model."


def wrote(file: ModelFile) -> bool:
    """By the names alone: other tools write these architectures under their original names, with unchanged values."""
    return any(name.startswith(("blk.", "enc.blk.", "token_embd.")) for name in file.tensors)


def convention_of(file: ModelFile) -> Convention:
    name = architecture(file)
    if any(tensor.startswith("enc.blk.") for tensor in file.tensors):
        name = "t5" if any(".ffn_gate." in tensor for tensor in file.tensors) else "t5 without a gate"
    if name not in conventions.ENCODERS:
        raise ModelFileError(
            file.path,
            f"is a llama.cpp model of the architecture {name[:64]!r}, which is not one of ComfyUI's text encoders. "
            "Download the text encoder that your diffusion model uses; for a new one, update ComfyUI-Nibble.",
        )
    return conventions.ENCODERS[name]


def read(file: ModelFile, convention: Convention, view: View = StoredTensor.raw) -> dict[str, Tensor]:
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ModelFileError(file.path, f"has weights that are rotated for llama.cpp's own use. {_USE_ANOTHER}")
    tensors = _with_feed_forward_in_order(_separated(file, _needed(file), convention.names))
    tensors = _renamed(file, tensors, convention.names)
    state_dict = _joined(scales.read(file, tensors, _with_pieces_together(tensors, view)))
    for pattern, undo in convention.undo.items():
        state_dict |= {name: undo(file, state_dict[name]) for name in filter(re.compile(pattern).search, state_dict)}
    return state_dict


def _needed(file: ModelFile) -> Tensors:
    """Without T5's decoder, and without the extra blocks that draft tokens ahead."""
    drafting = {name.partition(".nextn.")[0] + "." for name in file.tensors if ".nextn." in name}
    return {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("dec.", *drafting))}


def _separated(file: ModelFile, tensors: Tensors, names: Names) -> Tensors:
    """Layers that the converter fused are runs of rows, so each is a tensor of the file in its own right."""
    separate = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(blk\.\d+\.)(attn_qkv|attn_qkv_gate|ssm_beta_alpha)(\.weight|\.bias)", name)
        if not match or "blk.{}." + match[2] in names:
            separate[name] = tensor
            continue
        (block, layer, leaf), rows = match.groups(), tensor.shape[0]
        if layer == "attn_qkv":
            queries = tensors[block + "attn_output.weight"].shape[1]
            counts = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        elif layer == "attn_qkv_gate":
            counts = {"attn_qkv": rows - (gates := setting(file, "ssm.inner_size")), "attn_gate": gates}
        else:
            counts = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        if min(counts.values()) <= 0 or sum(counts.values()) != rows:
            raise damaged(file.path, f"the rows of {name!r} do not add up to its layers")
        offset = tensor.offset
        for part, count in counts.items():
            size = tensor.size // rows * count
            separate[block + part + leaf] = replace(tensor, shape=(count, *tensor.shape[1:]), offset=offset, size=size)
            offset += size
    return separate


def _with_feed_forward_in_order(tensors: Tensors) -> Tensors:
    """Early converters called a tower's widening layer `ffn_down`, and its narrowing layer `ffn_up`."""
    down, norm = tensors.get("v.blk.0.ffn_down.weight"), tensors.get("v.blk.0.ln1.weight")
    if not down or not norm or down.shape[0] == norm.numel:
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.items()}


def _renamed(file: ModelFile, tensors: Tensors, names: Names) -> Tensors:
    # llama.cpp numbers these by the block that feeds them, and ComfyUI from 0.
    mergers = sorted({int(n[0]) for name in tensors if "deepstack." in name and (n := _NUMBER.search(name))})
    renamed, unknown = {}, []
    for name, tensor in tensors.items():
        key, number = _NUMBER.sub("{}", name), int(match[0]) if (match := _NUMBER.search(name)) else None
        layer, _, leaf = key.rpartition(".")
        if "{" in name or not (key in names or (layer in names and leaf in _LEAVES)):
            unknown.append(name)
        elif target := names.get(key, names.get(layer)):
            if key not in names:
                target = f"{target.removesuffix('.linear') if leaf in _CLAMPS else target}.{_LEAVES[leaf]}"
            renamed[target.format(mergers.index(number) if "deepstack." in name else number)] = tensor  # type: ignore[arg-type]
    if unknown:
        raise ModelFileError(
            file.path, f"has tensors that ComfyUI's encoder has no place for: {listed(unknown)}. {_USE_ANOTHER}"
        )
    return renamed


def _pieces(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of the pieces, in order, by the name of the tensor that they make."""
    pieces = defaultdict(list)
    for name in sorted(filter(_PIECE.search, names)):
        pieces[_PIECE.sub("", name)].append(name)
    return pieces


def _with_pieces_together(tensors: Tensors, view: View) -> View:
    """Pieces that are neighbours in the file get one storage, so that joining them copies nothing."""
    shared: dict[StoredTensor, Tensor] = {}
    for names in _pieces(tensors).values():
        pieces = sorted((tensors[name] for name in names), key=lambda piece: piece.offset)
        first, size = pieces[0], pieces[-1].offset + pieces[-1].size - pieces[0].offset
        near = size <= (1 + _MOST_BETWEEN) * sum(piece.size for piece in pieces)
        if near and all(piece.part is first.part and piece.offset % 16 == 0 for piece in pieces):
            whole = view(replace(first, size=size))
            shared |= {piece: whole.narrow(0, piece.offset - first.offset, piece.size) for piece in pieces}
    return lambda tensor: shared[tensor] if tensor in shared else view(tensor)


def _joined(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    pieces = {whole: [state_dict.pop(name) for name in names] for whole, names in _pieces(state_dict).items()}
    return state_dict | {name: conventions.JOINS[name.split(".")[-2]](parts) for name, parts in pieces.items()}
