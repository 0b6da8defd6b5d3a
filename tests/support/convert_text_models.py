"""Writes text encoders with llama.cpp's converter, and beside each what transformers computes from its weights.

    python convert_text_models.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE FOLDER [FAMILY...]

It is a process of its own, because the converter needs its own version of gguf-py.
"""

import io
import json
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

SOURCE, QUANTIZE, FOLDER = map(Path, sys.argv[1:4])
sys.path[:1] = [str(SOURCE / "gguf-py"), str(SOURCE)]

import conversion  # noqa: E402
import gguf  # noqa: E402
import huggingface_hub  # noqa: E402
import safetensors.torch  # noqa: E402
import sentencepiece  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

table = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("text_families.py"))))
IDS = torch.tensor(table.IDS)


def download(name):
    files = ["*.json", "model.safetensors", "spiece.model", "merges.txt"]
    return Path(huggingface_hub.snapshot_download(table.REAL[name], allow_patterns=files, ignore_patterns="onnx/*"))


def convert(folder, path, outtype, mmproj=False, vocabulary=None, **options):
    kind = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
    architecture = conversion.get_model_architecture(conversion.ModelBase.load_hparams(folder, False), kind)
    converter = conversion.get_model_class(architecture, mmproj=mmproj)
    converter.no_mtp = converter.supports_mtp_export
    instance = converter(folder, gguf.LlamaFileType[outtype], path, eager=True, **options)
    if vocabulary:
        inner = getattr(instance, "impl", instance)
        inner.set_vocab = lambda: vocabulary(inner.gguf_writer)
    instance.write()


def real(name, scratch):
    """transformers decodes the quantized file with a reader of its own."""
    path = FOLDER / f"{name}.gguf"
    convert(download(name), scratch / "f16.gguf", "MOSTLY_F16")
    subprocess.run([QUANTIZE, scratch / "f16.gguf", path, "Q4_K_M"], check=True, capture_output=True)
    kind = transformers.T5EncoderModel if name == "flan-t5" else transformers.LlamaForCausalLM
    config = transformers.AutoConfig.from_pretrained(download(name))
    model = kind.from_pretrained(FOLDER, gguf_file=path.name, config=config, dtype=torch.float32)
    torch.save({"hidden": model(IDS, output_hidden_states=True).hidden_states[-1]}, path.with_suffix(".pt"))
    if name == "flan-t5":
        shutil.copy(download(name) / "spiece.model", FOLDER / "flan-t5.spiece")


def fill(model):
    """Matrices get values that both Q8_0 and F16 hold exactly, so the file's weights are the model's."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        rows = tensor.mT if name.endswith(("experts.gate_up_proj", "experts.down_proj")) else tensor
        if name.endswith(("_min", "_max")):
            tensor.fill_(random.uniform(2, 4) * (-1 if name.endswith("_min") else 1))
        elif tensor.ndim < 2:
            is_gain = name.endswith((".weight", "layer_scalar")) and tensor.abs().sum() > 0
            tensor.copy_(torch.randn_like(tensor) * 0.1 + is_gain)
        else:
            codes = (torch.randn(rows.shape) * 32).round().clamp(-127, 127)
            codes[..., ::32] = codes[..., ::32].sign() * 127 + (codes[..., ::32] == 0) * 127
            fan_in = rows[0].numel() if "experts" not in name else rows.shape[-1]
            rows.copy_(codes * 2.0 ** -(6 + fan_in.bit_length() // 2))


def gemma_pieces():
    """A SentencePiece model that is trained with Gemma's settings."""
    path = FOLDER / "gemma.spiece"
    if not path.exists():
        words = "a red cube on the table 猫 が 好き привет мир über naïve 12 345 , . ?".split()
        lines = (" ".join(random.choices(words, k=9)) for _ in range(300))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=(model := io.BytesIO()), model_type="bpe", vocab_size=340,
            pad_id=0, eos_id=1, bos_id=2, unk_id=3, eos_piece="<eos>", bos_piece="<bos>", byte_fallback=True,
            user_defined_symbols=["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁▁"], split_digits=True,
            normalization_rule_name="identity", add_dummy_prefix=False, remove_extra_whitespaces=False, minloglevel=2,
        )  # fmt: skip
        path.write_bytes(model.getvalue())
    return path


def add_tokenizer(kind, folder):
    """Puts a tokenizer where the converter finds it, or returns a function that writes one of single bytes."""
    if kind == "flan-t5":
        shutil.copy(download(kind) / "spiece.model", folder)
        return None
    if kind == "gemma":
        shutil.copy(gemma_pieces(), folder / "tokenizer.model")
        pieces = sentencepiece.SentencePieceProcessor(str(gemma_pieces())).id_to_piece(list(range(10)))
        marks = {number: {"content": piece, "special": piece[0] == "<"} for number, piece in enumerate(pieces)}
        config = {"added_tokens_decoder": marks, "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return None

    if kind == "gemma4":  # the converter counts its entries
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 320}, "added_tokens": []}))

    def write(writer):
        letters = gguf.vocab.bytes_to_unicode().values() if kind != "gemma4" else [f"<0x{n:02X}>" for n in range(256)]
        if kind:
            writer.add_tokenizer_model("gemma4" if kind == "gemma4" else "gpt2")
            writer.add_tokenizer_pre(kind)
            writer.add_token_list(["<pad>", "<eos>", "<bos>", "<unk>", *letters, "ab", *"ab"[: 2 * (kind == "gemma4")]])
            writer.add_token_types([3] * 4 + [1] * (257 + 2 * (kind == "gemma4")))
            writer.add_token_merges(["a b"])

    return write


def small(name, folder):
    family = table.FAMILIES[name]
    kind, text = getattr(transformers, family.model), family.sizes | family.theirs
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]} if "tie_word_embeddings" in text else {}
    model = kind(kind.config_class(**{"text_config": text, **family.towers, **tied} if family.towers else text)).eval()
    fill(model)
    model.save_pretrained(folder)
    if name == "gemma3":  # the names that Google published, which the converter expects
        saved = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        saved = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in saved.items()}
        safetensors.torch.save_file(saved, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    path, vocabulary = FOLDER / f"{name}.gguf", add_tokenizer(family.tokenizer, folder)
    convert(folder, path, "MOSTLY_Q8_0", vocabulary=vocabulary, fuse_qkv=name in table.FUSED)
    if family.towers:
        convert(folder, FOLDER / f"mmproj-{name}.gguf", "MOSTLY_F16", mmproj=True)
    if "t5" in name:
        expected = {"hidden": model.encoder(IDS).last_hidden_state}
    else:
        hidden = getattr(model.model, "language_model", model.model)(IDS).last_hidden_state
        expected = {"hidden": hidden, "logits": model(IDS).logits[:, -1:], "weights": model.state_dict()}
    torch.save(expected, path.with_suffix(".pt"))


torch.set_grad_enabled(False)
random.seed(0)
for family_name in sys.argv[4:] or [*table.FAMILIES, *table.REAL]:
    with tempfile.TemporaryDirectory() as temporary:
        (real if family_name in table.REAL else small)(family_name, Path(temporary))
