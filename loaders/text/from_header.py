"""A text encoder's tensors under ComfyUI's names, from the header alone. Needs no ComfyUI."""

import re
from dataclasses import replace

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files.model_file import ModelFile, StoredTensor, damaged, listed
from comfy_nibble.loaders.text.names import ENCODERS, Names

Tensors = dict[str, StoredTensor]

TOKENIZER_KEYS = ("spiece_model", "tekken_model", "tokenizer_json")

_TOWER = ("v.", "a.", "mm.")
_WRAPPED = re.compile(r"^(text_encoders\.)?\w+\.transformer\.")  # as stable-diffusion.cpp and CLIPSave write it
_LTX_PROJECTION = re.compile(r"text_embedding_projection\.|_embeddings_connector\.")
_NUMBER = re.compile(r"(?:(?<=blk\.)|(?<=deepstack\.))\d{1,4}(?=\.)")
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")
_LEAVES = {"scale": "weight_scale"} | {leaf: leaf for leaf in ("weight", "bias", "input_scale", *_CLAMPS)}
_USE_ANOTHER = "Update ComfyUI-Nibble, or use another conversion of this model."


def architecture(file: ModelFile) -> str:
    name = file.strings.get("general.architecture", "")
    if name == "dog":  # gguf-node's name for a Qwen-VL that holds its own tower
        return "qwen3vl" if "blk.0.attn_q_norm.weight" in file.tensors else "qwen2vl"
    return name


def setting(file: ModelFile, name: str) -> int:
    key = f"{architecture(file)}.{name}"
    value = file.metadata.get(key)
    if type(value) is not int or value <= 0:
        raise ModelFileError(file.path, f"has no usable {key!r} in its header. Use another conversion of this model.")
    return value


def has_llama_cpps_names(file: ModelFile) -> bool:
    """By the names alone: other tools write these architectures under their original names, with unchanged values."""
    return any(name.startswith(("blk.", "enc.blk.", "token_embd.")) for name in file.tensors)


def has_ltx_projection(file: ModelFile) -> bool:
    """LTX-2 keeps it in the diffusion model's file."""
    return any("text_embedding_projection." in name for name in file.tensors)


def encoder_name(file: ModelFile) -> str:
    """The key of ENCODERS, for a file under llama.cpp's names."""
    name = architecture(file)
    if any(tensor.startswith("enc.blk.") for tensor in file.tensors):
        name = "t5" if any(".ffn_gate." in tensor for tensor in file.tensors) else "t5 without a gate"
    if name not in ENCODERS:
        raise ModelFileError(
            file.path,
            f"is a llama.cpp model of the architecture {name[:64]!r}, which is not one of ComfyUI's text encoders. "
            "Download the text encoder that your diffusion model uses; for a new one, update ComfyUI-Nibble.",
        )
    return name


def encoder_tensors(file: ModelFile) -> Tensors:
    """Without a tower under llama.cpp's names."""
    if not has_llama_cpps_names(file):
        return _from_original_names(file)
    own = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_TOWER)}
    return from_llama_cpp(replace(file, tensors=own), ENCODERS[encoder_name(file)])


def tower_inside(file: ModelFile) -> Tensors:
    """What llama.cpp would have put in an mmproj file."""
    return {name: tensor for name, tensor in file.tensors.items() if name.startswith(_TOWER)}


def _from_original_names(file: ModelFile) -> Tensors:
    tensors = file.tensors
    if has_ltx_projection(file):
        tensors = {name: tensor for name, tensor in tensors.items() if _LTX_PROJECTION.search(name)}
    tensors = {_WRAPPED.sub("", name): tensor for name, tensor in tensors.items()}
    if "embed_tokens.weight" in tensors and "layers.0.self_attn.sinks" not in tensors:  # saved without its head
        return {name if name in TOKENIZER_KEYS else f"model.{name}": tensor for name, tensor in tensors.items()}
    if "shared.weight" not in tensors:
        return {re.sub(r"^encoder\.embed_tokens\.", "shared.", name): tensor for name, tensor in tensors.items()}
    return tensors


def from_llama_cpp(file: ModelFile, names: Names) -> Tensors:
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise ModelFileError(file.path, f"has weights that are rotated for llama.cpp's own use. {_USE_ANOTHER}")
    tensors = _with_feed_forward_in_order(_separated(file, _needed(file), names))
    return _renamed(file, tensors, names)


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
        block, layer, leaf = match.groups()
        rows = tensor.shape[0] if tensor.shape else 0
        if layer == "attn_qkv":
            output = tensors.get(block + "attn_output.weight")
            queries = output.shape[-1] if output and output.shape else 0
            counts = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        elif layer == "attn_qkv_gate":
            gates = setting(file, "ssm.inner_size")
            counts = {"attn_qkv": rows - gates, "attn_gate": gates}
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
    down = tensors.get("v.blk.0.ffn_down.weight")
    norm = tensors.get("v.blk.0.ln1.weight")
    if not down or not norm or down.shape[:1] == (norm.numel,):
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.items()}


def _renamed(file: ModelFile, tensors: Tensors, names: Names) -> Tensors:
    # llama.cpp numbers these by the block that feeds them, and ComfyUI from 0.
    mergers = sorted({_number_in(name) for name in tensors if "deepstack." in name})
    renamed = {}
    unknown = []
    for name, tensor in tensors.items():
        template = None if "{" in name else _template_for(_NUMBER.sub("{}", name), names)
        if template is None:
            unknown.append(name)
        elif template:
            number = _number_in(name)
            renamed[template.format(mergers.index(number) if "deepstack." in name else number)] = tensor
    if unknown:
        raise ModelFileError(
            file.path, f"has tensors that ComfyUI's encoder has no place for: {listed(unknown)}. {_USE_ANOTHER}"
        )
    return renamed


def _number_in(name: str) -> int:
    """Of the tensor's block, if it is in one."""
    match = _NUMBER.search(name)
    return int(match[0]) if match else 0


def _template_for(key: str, names: Names) -> str | None:
    """ComfyUI's name, with {} for the block's number. Empty if ComfyUI has no use for the tensor, None if unknown."""
    if key in names:
        return names[key] or ""
    layer, _, leaf = key.rpartition(".")
    if layer not in names or leaf not in _LEAVES:
        return None
    target = names[layer]
    if not target:
        return ""
    if leaf in _CLAMPS:
        target = target.removesuffix(".linear")
    return f"{target}.{_LEAVES[leaf]}"
