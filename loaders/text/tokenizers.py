"""The tokenizers that ComfyUI expects among an encoder's tensors, rebuilt from a GGUF's header. Needs no ComfyUI."""

import base64
import json
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.files.gguf_file import Array
from comfy_nibble.loaders.files.model_file import ModelFile, damaged, listed
from comfy_nibble.loaders.files.opening import open_model_file
from comfy_nibble.loaders.text.from_header import TOKENIZER_KEYS
from comfy_nibble.ops import weights

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_BPE_OPTIONS = ("unk_token", "byte_fallback", "fuse_unk", "ignore_merges")

# How text is cut into words before merging is not in the file, only the rule's name.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(ending: str, digits: str) -> str:
    cases = (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{case}{ending}" for case in cases]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


WORDS = {"tekken": _words("", r"\p{N}"), "gpt-4o": _words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")}


def _entry(file: ModelFile, name: str, default: Any = None) -> Any:
    value = file.metadata.get(f"tokenizer.ggml.{name}", default)
    if value is None:
        raise damaged(file.path, f"its tokenizer has no {name}")
    return value


def _value(file: ModelFile, name: str, default: Any = None) -> Any:
    value = _entry(file, name, default)
    return value.read() if isinstance(value, Array) else value


# ---- SentencePiece's model is a protobuf message, and ComfyUI does not require protobuf.

_END_OF_PIECE = struct.Struct("<BfBB")  # the score's tag, the score, the type's tag, the type
_SPECIAL_TAGS = {46: "bos", 47: "eos", 48: "padding"}  # in the trainer's message


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(tag: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(tag << 3) + _varint(value)
    return _varint(tag << 3 | 2) + _varint(len(value)) + value


def _head_of_piece(text_bytes: int) -> bytes:
    """All that comes before the text: the piece's tag and length, then the text's."""
    inner = b"\n" + _varint(text_bytes)
    return b"\n" + _varint(len(inner) + text_bytes + _END_OF_PIECE.size) + inner


def _pieces(tokens: list[str], scores: list[float], types: list[int]) -> bytes:
    """Field 1, repeated: {1: text, 2: score, 3: type}."""
    texts = [token.encode() for token in tokens]
    heads = {size: _head_of_piece(size) for size in set(map(len, texts))}  # there are 250,000 pieces
    ending = _END_OF_PIECE.pack
    rows = zip(texts, scores, types, strict=True)
    return b"".join([heads[len(text)] + text + ending(0x15, score, 0x18, kind) for text, score, kind in rows])


def _restore_user_defined(scores: list[float], types: list[int]) -> None:
    """The converter knows user-defined pieces only if tokenizer_config.json lists them.

    They score 0, and of the merges, which score 0, -1, -2 and so on, only the first does.
    """
    if -1 not in scores:
        return
    first_merge = scores.index(-1) - 1
    for number, score in enumerate(scores):
        if score == 0 and number != first_merge and types[number] == NORMAL:
            types[number] = USER_DEFINED


def _restore_markers(tokens: list[str], types: list[int], named: Collection[int]) -> None:
    """The converter puts spaces in these, and makes <start_of_turn> a piece that text could not produce."""
    for number, kind in enumerate(types):
        if kind in (CONTROL, USER_DEFINED):
            tokens[number] = tokens[number].replace(" ", "▁")
            if number not in named and tokens[number] not in ("<eos>", "</s>"):
                types[number] = USER_DEFINED


def sentencepiece(file: ModelFile) -> bytes:
    unigram = _value(file, "model") == "t5"
    tokens = _value(file, "tokens")
    scores = _value(file, "scores")
    types = _value(file, "token_type")
    numbers = {tag: _value(file, f"{name}_token_id", -1) for tag, name in _SPECIAL_TAGS.items()}
    named = {tag: number for tag, number in numbers.items() if 0 <= number < len(tokens)}
    unknown = tokens.index("<unk>") if "<unk>" in tokens else types.index(UNKNOWN)
    if not unigram:
        _restore_user_defined(scores, types)
        _restore_markers(tokens, types, named.values())
    types = [UNUSED if kind == UNKNOWN else kind for kind in types]  # there may be only one
    types[unknown] = UNKNOWN
    trainer = _field(3, 1 if unigram else 2) + _field(35, BYTE in types)
    trainer += b"".join(_field(tag, tokens[number].encode()) for tag, number in named.items())
    normalizer = (
        _field(2, bytes(byte & 255 for byte in _value(file, "precompiled_charsmap", [])))
        + _field(3, _value(file, "add_space_prefix", True))
        + _field(4, _value(file, "remove_extra_whitespaces", False))
    )
    return _pieces(tokens, scores, types) + _field(2, trainer) + _field(3, normalizer)


# ---- Mistral's JSON


def _byte_of_letter() -> dict[int, int]:
    """GPT-2 spells each byte with a visible letter: its own, or the next one from 256 on."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {256 + place: byte for place, byte in enumerate(hidden)}


def tekken(file: ModelFile) -> bytes:
    tokens = _value(file, "tokens")
    letters = _byte_of_letter()
    specials = len(list(takewhile(lambda kind: kind != NORMAL, _value(file, "token_type"))))
    words = (base64.b64encode(token.translate(letters).encode("latin-1")).decode() for token in tokens[specials:])
    config = {"pattern": WORDS["tekken"], "default_vocab_size": len(tokens), "default_num_special_tokens": specials}
    return _json(
        config=config,
        special_tokens=[
            {"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(tokens[:specials])
        ],
        vocab=[{"rank": rank, "token_bytes": word} for rank, word in enumerate(words)],
    )


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


# ---- The `tokenizers` library needs over 200 MB to parse a vocabulary, so its JSON has none. `fill` brings it.


def gemma4(file: ModelFile) -> bytes:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _serialized(tokenizer)


def gpt_4o(file: ModelFile) -> bytes:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(WORDS["gpt-4o"]), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = decoders.ByteLevel()
    return _serialized(tokenizer)


def _serialized(tokenizer: Tokenizer) -> bytes:
    return bytes(tokenizer.to_str(), "utf-8")


@dataclass(frozen=True)
class _Pairs(Sequence[Any]):
    """Merges, left in the header. The library insists on a sequence, and runs through it once."""

    merges: Array

    def __len__(self) -> int:
        return len(self.merges)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return (tuple(merge.split(" ")) for merge in self.merges)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def fill(tokenizer: Tokenizer, file: ModelFile) -> list[str]:
    """Gives the file's vocabulary to the tokenizer of a rebuilt `tokenizer_json`. Returns the tokens."""
    tokens: list[str] = _value(file, "tokens")
    merges = _Pairs(_entry(file, "merges"))
    options = {name: value for name in _BPE_OPTIONS if (value := getattr(tokenizer.model, name))}
    tokenizer.model = models.BPE({token: number for number, token in enumerate(tokens)}, merges, **options)
    for kind, add in ((CONTROL, tokenizer.add_special_tokens), (USER_DEFINED, tokenizer.add_tokens)):
        typed = zip(tokens, _entry(file, "token_type"), strict=True)
        add([AddedToken(token, normalized=False) for token, its_kind in typed if its_kind == kind])
    return tokens


def saved(tokenizer: Tokenizer) -> dict[str, Tensor]:
    return {"tokenizer_json": _tensor(_serialized(tokenizer))}


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


# By the tensor that ComfyUI wants, and by the header's `model`, or its `pre` where the model is "gpt2".
_BUILDERS: dict[tuple[str, str], Callable[[ModelFile], bytes]] = {
    ("spiece_model", "t5"): sentencepiece,
    ("spiece_model", "llama"): sentencepiece,
    ("tekken_model", "tekken"): tekken,
    ("tokenizer_json", "gemma4"): gemma4,
    ("tokenizer_json", "gpt-4o"): gpt_4o,
}


def rebuilt(file: ModelFile, key: str) -> Tensor:
    """The uint8 tensor that ComfyUI expects under `key`. A `tokenizer_json` then needs `fill`."""
    model = file.strings.get("tokenizer.ggml.model", "")
    build = _BUILDERS.get((key, file.strings.get("tokenizer.ggml.pre", "") if model == "gpt2" else model))
    if build is None:
        raise ModelFileError(
            file.path,
            f"does not have the tokenizer that ComfyUI needs for it, as a tensor {key!r} or in its header. "
            "Check the node's type, or use the file that was published for ComfyUI or a GGUF made by llama.cpp.",
        )
    return _tensor(build(file))


def beside(encoder: ModelFile, folder: Path, key: str) -> Tensor:
    """gguf-node keeps the tokenizer of a `cat` file in a safetensors file that has "tokenizer" in its name."""
    paths = [path for path in sorted(folder.glob("*.safetensors")) if "tokenizer" in path.name.lower()]
    holders = [file for file in map(open_model_file, paths) if key in file.tensors]
    if len(holders) != 1:
        found = listed([file.path.name for file in holders]) or "none"
        raise ModelFileError(
            encoder.path,
            f"needs one file named like tokenizer.safetensors beside it, with the tensor {key!r}, and its folder has "
            f"{found}. Put the encoder in a folder with only the tokenizer that was published with it.",
        )
    return as_bytes({key: holders[0].tensors[key].read()})[key]


def as_bytes(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """GGUF has no unsigned bytes, so converters store a tokenizer as int8 or as floats."""

    def converted(tensor: Tensor) -> Tensor:
        exact = tensor.view(torch.uint8).clone() if tensor.itemsize == 1 else weights.decoded(tensor).round()
        return exact.to(torch.uint8).flatten()

    return state_dict | {
        name: converted(tensor) for name, tensor in state_dict.items() if name.endswith(TOKENIZER_KEYS)
    }
