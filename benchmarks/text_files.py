"""Text encoders of their published shapes, as llama.cpp's files with random weights or none."""

import itertools
import random
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch

from comfy_nibble.benchmarks.load import write_header
from comfy_nibble.commands.layer_bench import contestants as one_layer
from comfy_nibble.kernels.formats import FORMATS, Format

Shapes = dict[str, tuple[int, ...]]
CPU = torch.device("cpu")


def t5(layers: int, vocabulary: int, bias_in_each: bool = False) -> Shapes:
    block: Shapes = {f"attn_{part}": (4096, 4096) for part in "qkvo"} | {"attn_norm": (4096,), "ffn_norm": (4096,)}
    block |= {"ffn_gate": (10240, 4096), "ffn_up": (10240, 4096), "ffn_down": (4096, 10240)}
    shapes: Shapes = {"token_embd": (vocabulary, 4096), "enc.output_norm": (4096,)}
    shapes |= {f"enc.blk.{n}.attn_rel_b": (32, 64) for n in range(layers if bias_in_each else 1)}
    return shapes | {f"enc.blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}


def decoder(layers: int, vocabulary: int, width: int, inner: int, heads: tuple[int, int, int], **norms: int) -> Shapes:
    queries = heads[0] * heads[2]
    keys = heads[1] * heads[2]
    block: Shapes = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    block |= {"attn_output": (width, queries), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    block |= {"ffn_down": (width, inner), "attn_norm": (width,), "ffn_norm": (width,)}
    block |= {name: (size,) for name, size in norms.items()}
    shapes: Shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    return shapes | {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}


def gemma3_4b() -> Shapes:
    norms = {"attn_q_norm": 256, "attn_k_norm": 256, "post_attention_norm": 2560, "post_ffw_norm": 2560}
    return decoder(34, 262_144, 2560, 10240, (8, 4, 256), **norms)


def gemma4_e2b() -> Shapes:
    shapes: Shapes = {"per_layer_token_embd": (262_144, 35 * 256), "per_layer_model_proj": (35 * 256, 1536)}
    for n in range(35):
        head = 256 if (n + 1) % 5 else 512
        norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm", "post_norm"), 1536)
        norms |= {"attn_q_norm": head, "attn_k_norm": head, "layer_output_scale": 1}
        block = decoder(1, 262_144, 1536, 6144 if n < 15 else 12288, (8, 1, head), **norms)
        block |= {"blk.0.inp_gate": (256, 1536), "blk.0.proj": (1536, 256), "per_layer_proj_norm": (256,)}
        shapes |= {name.replace(".0.", f".{n}."): shape for name, shape in block.items()}
    return shapes


def gpt_oss(layers: int = 24, vocabulary: int = 201_088) -> Shapes:
    shapes = decoder(layers, vocabulary, 2880, 2880, (64, 8, 64), attn_sinks=64)
    for n in range(layers):
        for part in ("gate", "up", "down"):
            shapes[f"blk.{n}.ffn_{part}_exps"] = (32, *shapes.pop(f"blk.{n}.ffn_{part}"))
        shapes[f"blk.{n}.ffn_gate_inp"] = (32, 2880)
    biased = {name: shape for name, shape in shapes.items() if name.startswith("blk.") and len(shape) > 1}
    return shapes | {f"{name}.bias": shape[:-1] for name, shape in biased.items()}


def qwen3_4b(layers: int) -> Shapes:
    return decoder(layers, 151_936, 2560, 9728, (32, 8, 128), attn_q_norm=128, attn_k_norm=128)


def qwen25_vl_7b() -> Shapes:
    """Without the vision tower, which comes in a file of its own."""
    shapes = decoder(28, 152_064, 3584, 18944, (28, 4, 128))
    biased = {name: shape for name, shape in shapes.items() if name.endswith(("attn_q", "attn_k", "attn_v"))}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def stored_as(name: str, shape: tuple[int, ...]) -> tuple[str, Format]:
    """A tensor's full name and its type. GPT-OSS's width fits no K-quant, and its experts come in MXFP4."""
    if name.endswith(".bias"):
        return name, FORMATS["F32"]
    if len(shape) == 1 or name.endswith(("attn_rel_b", "ffn_gate_inp")):
        return f"{name}.weight", FORMATS["F32"]
    return f"{name}.weight", FORMATS["MXFP4" if len(shape) == 3 else "Q8_0" if shape[-1] % 256 else "Q4_K"]


def add_vocabulary(writer: gguf.GGUFWriter, model: str, count: int) -> None:
    """Made-up words, each with two merges where the tokenizer has merges, as Gemma 4's has."""
    letters = "▁etaoinshrdlucmfwypvbgk"
    ends = ["</s>", "<s>"] if model == "t5" else ["<eos>", "<bos>"]
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)] if model == "t5" else []
    words = ["".join(word) for size in range(1, 5) for word in itertools.product(letters, repeat=size)]
    del words[count - 4 - len(fallbacks) :]
    writer.add_tokenizer_model(model)
    writer.add_token_list(["<pad>", *ends, "<unk>", *fallbacks, *words])
    writer.add_token_scores([-random.random() for _ in range(count)])
    writer.add_token_types([3, 3, 3, 2] + [6] * len(fallbacks) + [1] * len(words))
    writer.add_eos_token_id(1)
    writer.add_bos_token_id(2)
    if model == "t5":
        writer.add_pad_token_id(0)
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
    if model == "gpt2":
        writer.add_tokenizer_pre("gpt-4o")
    if model in ("gemma4", "gpt2"):
        writer.add_token_merges([f"{word[:at]} {word[at:]}" for word in words for at in (1, 2) if at < len(word)])


def hollow(path: Path, architecture: str, shapes: Shapes, tokenizer: str | None) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    if tokenizer:
        add_vocabulary(writer, tokenizer, shapes["token_embd"][0])
    for name, shape in shapes.items():
        name, fmt = stored_as(name, shape)
        size = fmt.bytes_for(int(np.prod(shape)))
        kind = gguf.GGMLQuantizationType[fmt.name]
        writer.add_tensor_info(name, shape, np.dtype("float32"), size, kind)
    write_header(writer)


def filled(path: Path, architecture: str, shapes: Shapes, tokenizer: str | None = None) -> Path:
    writer = gguf.GGUFWriter(path, architecture)
    if tokenizer:
        add_vocabulary(writer, tokenizer, shapes["token_embd"][0])
    write_weights(writer, shapes, {})
    return path


def write_weights(writer: gguf.GGUFWriter, shapes: Shapes, types: dict[str, str]) -> None:
    """Ends the file. Tensors of one shape and type share their numbers in memory, but not in the file."""
    random_weight = cache(one_layer.random_weight)
    for short_name, shape in shapes.items():
        name, fmt = stored_as(short_name, shape)
        fmt = FORMATS[types.get(short_name, fmt.name)]
        if fmt.name == "F32":  # noise, so that a router uses all its experts
            writer.add_tensor(name, (one_layer.noise(*shape) if "_inp" in name else torch.ones(shape)).numpy())
        else:
            blocks = random_weight(fmt, int(np.prod(shape[:-1])), shape[-1], CPU).blocks
            writer.add_tensor(name, blocks.view(*shape[:-1], -1).numpy(), raw_dtype=gguf.GGMLQuantizationType[fmt.name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
