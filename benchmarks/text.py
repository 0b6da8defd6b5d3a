"""Text encoders: loading large vocabularies, and encoding and generating beside decode-then-matmul and llama.cpp."""

import argparse
import contextlib
import gc
import io
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.text_encoders.t5
import gguf
import torch
import torch.nn.functional as F
from comfy.text_encoders.gpt_oss import LENS_TXT_OFFSET
from torch import Tensor

from comfy_nibble.benchmarks.load import cost, private_bytes
from comfy_nibble.benchmarks.targets import at_least, at_most
from comfy_nibble.benchmarks.text_files import (
    decoder,
    filled,
    gemma3_4b,
    gemma4_e2b,
    gpt_oss,
    hollow,
    qwen3_4b,
    t5,
    write_weights,
)
from comfy_nibble.commands.layer_bench import peer
from comfy_nibble.kernels import meters
from comfy_nibble.loaders.text.encoder import load_text_encoder
from comfy_nibble.ops import arranged, ggml
from comfy_nibble.ops.modules.layers import Linear, MoEExperts

PROMPT_TOKENS, NEW_TOKENS = 77, 2
TIMED_TOKENS = 16  # generated beside llama.cpp


def loading(path: Path) -> None:
    """Whole encoders, until the CLIP and its tokenizer are ready. The weights are a hole in the file."""
    cases = [
        ("UMT5-XXL", "t5encoder", t5(24, 256_384, True), "t5", "wan"),
        ("Gemma 3 4B, with a table 64 rows short", "gemma3", gemma3_4b(), "llama", "lumina2"),
        ("Gemma 4 E2B", "gemma4", gemma4_e2b(), "gemma4", "stable_diffusion"),
        (
            "Llama 3 8B, with Q and K permuted",
            "llama",
            decoder(32, 128_256, 4096, 14336, (32, 8, 128)),
            None,
            "hidream",
        ),
        ("GPT-OSS 20B, with gate and up experts joined", "gpt-oss", gpt_oss(), "gpt2", "lens"),
    ]
    for label, architecture, shapes, tokenizer, clip_type in cases:
        hollow(path, architecture, shapes, tokenizer)
        size = path.stat().st_size
        vocabulary = shapes["token_embd"][0]
        load = partial(load_text_encoder, [path], clip_type)
        seconds, peak = (gc.collect(), cost(load))[1]
        before = settled_bytes()
        clip = load()
        kept = settled_bytes() - before
        del clip
        print(
            f"Load {label} ({size / 1e9:.1f} GB, {vocabulary:,} tokens): {at_most(seconds, 1.5, ' s')}, private memory "
            f"{at_most(100 * kept / size, 10, '% of the file')}, at its peak {at_most(100 * peak / size, 10, '%')}"
        )


def settled_bytes() -> int:
    gc.collect()
    cost(int)  # which first returns freed memory to the system
    return private_bytes()


def best_linear(x: Tensor, weight: Tensor) -> Tensor:
    """torch's default float32 matmul is slow on AMD's CPUs. For one token it is the faster."""
    if x.is_cpu and x.dtype is torch.float32 and x.numel() > x.shape[-1] and torch.backends.mkldnn.is_available():
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return y
    return F.linear(x, weight)


def multiplying(clip: Any, dense: bool) -> Any:
    """The same encoder, but each product decodes its whole weight first, or has it decoded beforehand.

    The peer also decodes the whole token table for each look-up. It is not charged for that here.
    """

    def decoding(x: Tensor, weight: Any) -> Tensor:
        if arranged.is_arranged(weight):
            return arranged.multiply(x, weight, decoding)
        return best_linear(x, peer.decode(ggml.packed(weight), x.dtype))

    def product(layer: Any) -> Callable[[Tensor], Tensor]:
        return (
            partial(best_linear, weight=layer.weight.dequantize()) if dense else partial(decoding, weight=layer.weight)
        )

    def by_expert(bank: Any, x: Tensor, i: int) -> Tensor:
        return decoding(x, bank.expert_weight(i))

    comfy.model_management.load_models_gpu([clip.patcher], force_full_load=True)
    for module in clip.patcher.model.modules():
        if isinstance(module, Linear):
            module.forward = product(module)  # type: ignore[method-assign, assignment]
        elif isinstance(module, MoEExperts):
            module.expert_linear = partial(by_expert, module)  # type: ignore[method-assign]
        elif hasattr(module, "logits"):
            module.logits = product(module.model.embed_tokens)  # each step has one token
    return clip


def contest(label: str, target: float, load: Callable[[str], Any], run: Callable[[Any], object], each: int) -> None:
    clips = {"auto": load("auto"), "exact": load("exact")}
    clips |= {"peer": multiplying(load("exact"), False), "dense": multiplying(load("exact"), True)}
    with contextlib.redirect_stderr(io.StringIO()):  # ComfyUI's progress bars
        times = meters.seconds({name: partial(run, clip) for name, clip in clips.items()}, meters.default_device(), 3)
    print(f"{label}: {', '.join(f'{name} {1000 * seconds / each:.0f} ms' for name, seconds in times.items())}")
    print(
        f"  auto is {at_least(times['peer'] / times['auto'], target)} the peer, "
        f"{times['dense'] / times['auto']:.2f}x dense"
    )


def encoding(path: Path, layers: int = 2) -> None:
    config = json.loads(Path(comfy.text_encoders.t5.__file__).with_name("t5_config_xxl.json").read_text())
    options = {"t5base_model_config": config | {"num_layers": layers}}  # ComfyUI takes a short T5 for T5-base
    load = partial(load_text_encoder, [filled(path, "t5encoder", t5(layers, 32_128))], "stable_audio", None)
    tokens = {"t5base": [[(100 + n, 1.0) for n in range(PROMPT_TOKENS)]]}
    label = f"Encode {PROMPT_TOKENS} tokens, {layers} layers of T5-XXL in Q4_K"
    contest(label, 4, partial(load, model_options=options), lambda clip: clip.encode_from_tokens(tokens), 1)


def generating(path: Path, layers: int = 3) -> None:
    shapes = qwen3_4b(layers)
    load = partial(load_text_encoder, [filled(path, "qwen3", shapes)], "lumina2", None)
    options = {"qwen3_4b_model_config": {"num_hidden_layers": layers}}
    tokens = {"qwen3_4b": [[(100, 1.0)]]}
    label = f"Generate a token, {layers} layers of Qwen3 4B and its tied logits in Q4_K"
    contest(
        label,
        10,
        partial(load, model_options=options),
        lambda clip: clip.generate(tokens, seed=0, max_length=NEW_TOKENS),
        NEW_TOKENS,
    )


def routing(path: Path, tokens: int = LENS_TXT_OFFSET + PROMPT_TOKENS) -> None:
    """Decoded, one layer's experts would take 3 GB, so there is no dense model here."""
    options = {"gpt_oss_config": {"num_hidden_layers": 1, "vocab_size": 8192}, "selected_layers": [0]}
    file = filled(path, "gpt-oss", gpt_oss(1, 8192), "gpt2")
    load = partial(load_text_encoder, [file], "lens", None, model_options=options)
    clips = {"auto": load("auto"), "exact": load("exact"), "peer": multiplying(load("exact"), False)}
    prompt = {"gpt_oss": [[(100 + n, 1.0) for n in range(tokens)]]}
    runs = {name: partial(clip.encode_from_tokens, prompt) for name, clip in clips.items()}
    times = meters.seconds(runs, meters.default_device(), 3)
    each = ", ".join(f"{name} {1000 * seconds:.0f} ms" for name, seconds in times.items())
    print(f"Encode {tokens} tokens, 1 layer of GPT-OSS in MXFP4: {each}")
    print(f"  auto is {times['peer'] / times['auto']:.2f}x the peer")


def qwen3_for_both(path: Path, preset: str, layers: int) -> Path:
    """A file that llama.cpp opens too. In its Q4_K_M the table and half of the V and down weights are Q6_K."""
    shapes = qwen3_4b(layers)
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(layers)
    writer.add_context_length(40_960)
    writer.add_embedding_length(2560)
    writer.add_feed_forward_length(9728)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(151_936)
    writer.add_tokenizer_model("none")
    if preset == "Q4_K_M":
        raised = [f"blk.{n}.{name}" for n in range(0, layers, 2) for name in ("attn_v", "ffn_down")]
        write_weights(writer, shapes, dict.fromkeys(["token_embd", *raised], "Q6_K"))
    else:
        write_weights(writer, shapes, {name: preset for name, shape in shapes.items() if len(shape) > 1})
    return path


def llama_cpp_seconds(program: str, path: Path, prompts: list[int]) -> dict[int, float]:
    """By the prompt's length, and under 0 for a generated token: its best run at its best setting.

    Build it for this CPU: conda-forge's has no AVX. Its last layer feeds only one token forward, so depth is fairer.
    """
    on_gpu = meters.default_device().type != "cpu"
    settings = ["-t", str(torch.get_num_threads()), "-ngl", "99" if on_gpu else "0", "-fa", "0,1", "-r", "2"]
    work = ["-m", str(path), "-p", ",".join(map(str, prompts)), "-n", str(TIMED_TOKENS)]
    output = subprocess.run([program, *work, *settings, "-o", "json"], capture_output=True, check=True).stdout
    best: dict[int, float] = {}
    for test in json.loads(output):
        seconds = min(test["samples_ns"]) / 1e9 / max(test["n_gen"], 1)
        best[test["n_prompt"]] = min(seconds, best.get(test["n_prompt"], seconds))
    return best


def our_seconds(clip: Any, prompts: list[int]) -> dict[int, float]:
    """The same. Ours includes ComfyUI's loop and its choice of each token, and llama.cpp's has neither."""

    def tokens(count: int) -> dict[str, list[list[tuple[int, float]]]]:
        return {"qwen3_4b": [[(100 + n, 1.0) for n in range(count)]]}

    runs = {str(count): partial(clip.encode_from_tokens, tokens(count)) for count in prompts}
    generate = partial(clip.generate, tokens(1), do_sample=False)
    runs |= {"start": partial(generate, max_length=1), "more": partial(generate, max_length=1 + TIMED_TOKENS)}
    with contextlib.redirect_stderr(io.StringIO()):
        times = meters.seconds(runs, meters.default_device(), 3)
    return {count: times[str(count)] for count in prompts} | {0: (times["more"] - times["start"]) / TIMED_TOKENS}


def beside_llama_cpp(path: Path, preset: str, layers: int, prompts: list[int]) -> None:
    program = shutil.which("llama-bench")
    if not program:
        print("llama.cpp is not measured: its llama-bench is not on the PATH.")
        return
    theirs = llama_cpp_seconds(program, qwen3_for_both(path, preset, layers), prompts)
    options = {"qwen3_4b_model_config": {"num_hidden_layers": layers}}
    load = partial(load_text_encoder, [path], "lumina2", None, model_options=options)
    ours = {compute: our_seconds(load(compute), prompts) for compute in ("auto", "fast")}
    for count in (*prompts, 0):
        work = f"a prompt of {count} tokens" if count else "a generated token"
        print(f"{layers} layers of Qwen3 4B in {preset}, {work}: llama.cpp {1000 * theirs[count]:.0f} ms")
        for compute, times in ours.items():
            ratio = at_least(theirs[count] / times[count], 2 if count else 1)
            print(f"  {compute} {1000 * times[count]:.0f} ms, {ratio} llama.cpp", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", action="store_true", help="only the comparison with llama.cpp")
    parser.add_argument("--layers", type=int, default=12, help="of Qwen3 4B's 36")
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M", "Q8_0"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[PROMPT_TOKENS, 256])
    options = parser.parse_args()
    print(meters.describe(meters.default_device()))
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        if not options.llama_cpp:
            loading(Path(folder, "hollow.gguf"))
            meters.warm_heap()
            encoding(Path(folder, "t5.gguf"))
            generating(Path(folder, "qwen3.gguf"))
            routing(Path(folder, "gpt-oss.gguf"))
        for preset in options.presets:
            beside_llama_cpp(Path(folder, f"{preset}.gguf"), preset, options.layers, options.prompts)


if __name__ == "__main__":
    main()
