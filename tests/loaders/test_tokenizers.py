"""Tokenizers that are rebuilt from a GGUF's header, against the ids of their originals and of llama.cpp."""

import json
import subprocess
from importlib.util import find_spec

import gguf
import pytest
import sentencepiece
import torch
from comfy.text_encoders.flux import Mistral3Tokenizer
from comfy.text_encoders.spiece_tokenizer import SPieceTokenizer
from tokenizers import Tokenizer

from comfy_nibble.loaders.files import gguf_file
from comfy_nibble.loaders.files.model_file import MappedFile
from comfy_nibble.loaders.text import mistral, tokenizers
from comfy_nibble.tests.support import text_models

SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = [
    "A red cube, on the table.",
    "猫が好きです，（全角） привет мир, über naïve مرحبا हिन्दी 한국어",
    "🦙 and 😶‍🌫️ and 🇫🇷!",
    "3 33 333 3333 1234567.89",
    "  two  spaces    four\t\ttabs\n\nlines \n ",
    "I'VE said he's McDonald's/path\r\n",
    "",
]


def header(path):
    return gguf_file.read(MappedFile(path))


def written(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return header(path)


def by_sentencepiece(file):
    tokenizer = SPieceTokenizer(tokenizers.rebuilt(file, "spiece_model"), add_bos=False, add_eos=False)
    return lambda text: tokenizer(text)["input_ids"]


def by_json(file):
    tokenizer = Tokenizer.from_buffer(tokenizers.rebuilt(file, "tokenizer_json").numpy().tobytes())
    tokenizers.fill(tokenizer, file)

    def encode(text):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert tokenizer.decode(ids) == text
        return ids

    return encode


def by_tekken(file):
    blob = tokenizers.rebuilt(file, "tekken_model")
    assert json.loads(blob.numpy().tobytes())["config"]["default_num_special_tokens"] == 3
    with mistral.converter_for_comfyui():
        tokenizer = Mistral3Tokenizer(tokenizer_data={"tekken_model": blob})
    assert [token for token, _ in tokenizer.tokenize_with_weights("</s><s>")[0]] == [1, 2, 1]
    return lambda text: tokenizer.tokenizer(text)["input_ids"]


@pytest.mark.parametrize(
    ("name", "original"), [("flan-t5", "flan-t5"), ("umt5", "flan-t5"), ("gemma2", "gemma"), ("gemma3", "gemma")]
)
def test_sentencepiece_survives_the_converter(name, original):
    blob = tokenizers.rebuilt(header(text_models.path(name)), "spiece_model")
    assert_same_pieces(blob, original)


def test_user_defined_pieces_that_the_converter_took_for_ordinary_ones(tmp_path):
    """It does so when tokenizer_config.json has no `added_tokens_decoder`, which transformers 5 no longer writes."""
    original = sentencepiece.SentencePieceProcessor(str(text_models.folder() / "gemma.spiece"))
    numbers, kinds = (
        range(original.get_piece_size()),
        {2: original.is_unknown, 3: original.is_control, 6: original.is_byte},
    )
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "gemma3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([original.id_to_piece(n) for n in numbers])
    writer.add_token_scores([original.get_score(n) for n in numbers])
    writer.add_token_types([next((kind for kind, has in kinds.items() if has(n)), 1) for n in numbers])
    writer.add_bos_token_id(original.bos_id())
    writer.add_add_space_prefix(False)
    assert_same_pieces(tokenizers.rebuilt(written(writer, path), "spiece_model"), "gemma")


def assert_same_pieces(blob, original):
    ends = {"add_bos": original == "gemma", "add_eos": original != "gemma"}
    ours = SPieceTokenizer(blob, **ends).tokenizer
    theirs = sentencepiece.SentencePieceProcessor(str(text_models.folder() / f"{original}.spiece"), **ends)
    for text in [*TEXTS, "<start_of_turn>user\nhi<end_of_turn> <bos><eos>"]:
        assert ours.encode(text) == theirs.encode(text), text
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))


@pytest.mark.parametrize(
    ("name", "build"), [("llama-spm", by_sentencepiece), ("phi-3", by_sentencepiece), ("gemma-4", by_json)]
)
def test_llama_cpps_vocabularies_give_its_recorded_ids(name, build):
    path = text_models.source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert list(map(build(header(path)), texts)) == ids


@pytest.mark.parametrize(("pre", "build"), [("tekken", by_tekken), ("gpt-4o", by_json)])
def test_byte_level_tokenizers_agree_with_llama_tokenize(tmp_path, pre, build):
    """The start of Llama 3's vocabulary, under Mistral's and GPT-OSS's rules for words."""
    llama3 = header(text_models.source() / "models" / "ggml-vocab-llama-bpe.gguf").metadata
    tokens = ["<unk>", "<s>", "</s>", *llama3["tokenizer.ggml.tokens"].read()[:30_000]]
    known = set(tokens)
    merges = [m for m in llama3["tokenizer.ggml.merges"].read() if known >= {m.replace(" ", ""), *m.split(" ")}]
    as_llama = pre == "tekken" and find_spec("comfy.text_encoders.bpe_tokenizer")  # newer ComfyUIs split its words so
    for rule in ("llama-bpe", pre) if as_llama else (pre,):
        writer = gguf.GGUFWriter(tmp_path / f"{rule}.gguf", "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_list(tokens)
        writer.add_token_types([3] * 3 + [1] * 30_000)
        writer.add_token_merges(merges)
        file = written(writer, tmp_path / f"{rule}.gguf")
    path = tmp_path / f"{'llama-bpe' if as_llama else pre}.gguf"
    text = " ".join(TEXTS) + "end"
    command = [text_models.program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape"]
    expected = subprocess.run([*command, "--log-disable"], input=text.encode(), capture_output=True, check=True).stdout
    assert build(file)(text) == json.loads(expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float16, torch.float32])
def test_a_stored_tokenizer_comes_back_as_bytes(dtype):
    blob = torch.arange(256).to(torch.uint8)
    stored = blob.view(dtype) if dtype.itemsize == 1 else blob.to(dtype)
    found = tokenizers.as_bytes({"text_encoders.spiece_model": stored})["text_encoders.spiece_model"]
    assert found.dtype == torch.uint8
    assert found.equal(blob)
