"""Opening files: a large vocabulary beside gguf's reader, 4 GB to a MODEL, and refusing each bad file."""

import json
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import psutil
import torch

from comfy_nibble.benchmarks.chatter import silence_comfyui
from comfy_nibble.benchmarks.heap import trim_heap
from comfy_nibble.benchmarks.targets import at_most
from comfy_nibble.errors import ModelFileError
from comfy_nibble.kernels import meters
from comfy_nibble.loaders.files import damage, gguf_file, model_file, open_model_file, safetensors_file
from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import bad_files, raw_gguf, tiny_models

TOKENS = 250_000


def private_bytes(pid: int | None = None) -> int:
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(getattr(memory, "private", memory.rss - getattr(memory, "shared", 0)))


def cost(run: Callable[[], object], pid: int | None = None) -> tuple[float, int]:
    """Seconds, and the most that private memory grew, in this process or another."""
    if pid is None:
        trim_heap()
    seen = [private_bytes(pid)]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(private_bytes(pid))

    (watcher := threading.Thread(target=watch)).start()
    try:
        start = time.perf_counter()
        result = run()
        elapsed = time.perf_counter() - start
        seen.append(private_bytes(pid))
        del result
    finally:
        done.set()
        watcher.join()
    return elapsed, max(seen) - seen[0]


def write_header(writer: gguf.GGUFWriter) -> None:
    """The tensors' data is a hole, which takes no disk space where the file system has sparse files."""
    assert writer.path
    size = sum(writer.ggml_pad(tensor.nbytes, 32) for tensor in writer.tensors[0].values())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with writer.path.open("r+b") as file:
        file.truncate(writer.ggml_pad(writer.path.stat().st_size, 32) + size)


def vocabulary(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_token_list([f"▁token{number}" for number in range(TOKENS)])
    writer.add_token_scores([-float(number) for number in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    writer.add_tensor_info("token_embd.weight", (TOKENS, 32), np.dtype("float16"), TOKENS * 64)
    write_header(writer)
    ours = min(cost(partial(open_model_file, path)) for _ in range(3))
    tokens = cost(open_model_file(path).metadata["tokenizer.ggml.tokens"].read)
    theirs = cost(partial(gguf.GGUFReader, path))
    print(f"Header with {TOKENS:,} tokens: {theirs[0] / ours[0]:.0f}x as fast as gguf.GGUFReader")
    for label, (seconds, memory) in {"ours": ours, "then reading the tokens": tokens, "GGUFReader": theirs}.items():
        print(f"  {label:24}{seconds:7.3f} s {memory / 1e6:6.1f} MB")


def large_model(path: Path) -> None:
    with torch.device("meta"):
        weights = tiny_models.state_dict("flux", hidden=3072, depth=11, single=24, context=4096)
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType["F32" if weight.ndim < 2 else "Q4_K" if "_blocks." in name else "F16"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, weight.shape, np.dtype("float32"), weight.numel() // block * block_bytes, kind)
    write_header(writer)
    size = path.stat().st_size
    for label in ("first", "again"):
        seconds, memory = cost(partial(load_model, path))
        print(
            f"{size / 1e9:.2f} GB Q4_K Flux to a MODEL, {label}: {at_most(seconds, 1, ' s')}, "
            f"private memory {at_most(100 * memory / size, 5, '% of the file')}"
        )
    scan = min(cost(partial(damage.non_finite, open_model_file(path))) for _ in range(2))
    print(f"Searching it for non-finite scales, from the page cache: {scan[0]:.2f} s")


def largest_headers() -> dict[str, bytes]:
    """The most work that the limits allow. Neither file is a model."""
    count = gguf_file.MAX_STRINGS
    strings = struct.pack("<IIQ", raw_gguf.ARRAY, raw_gguf.STRING, count) + bytes(8 * count)
    rows = b"".join(raw_gguf.text(f"t{n}") + struct.pack("<IQIQ", 1, 0, 0, 0) for n in range(model_file.MAX_ENTRIES))
    start = b"GGUF" + struct.pack("<IQQ", 3, model_file.MAX_ENTRIES, 1)
    values = json.dumps({"w": [{}] * (safetensors_file.MAX_JSON_VALUES // 2 - 2)}).encode()
    return {
        "largest_header.gguf": start + raw_gguf.text("k") + strings + rows,
        "largest_header.safetensors": struct.pack("<Q", len(values)) + values,
    }


def refusals(folder: Path) -> None:
    good = bad_files.good_file(folder / "good.gguf")
    conditioning = tiny_models.conditioning("flux", **bad_files.SIZES)

    def use(path: Path) -> None:
        tiny_models.sample(load_model(path), conditioning, tiny_models.latent("flux"), steps=1)

    def refuse(path: Path) -> None:
        try:
            use(path)
        except ModelFileError:
            return
        raise AssertionError(f"{path.name} was not refused")

    use(folder / "good.gguf")  # compiling the kernels is not part of refusing
    paths = {kind: bad_files.write(kind, good, folder) for kind in bad_files.BAD}
    for name, data in largest_headers().items():
        paths[name] = folder / name
        paths[name].write_bytes(data)
    for kind, path in paths.items():
        seconds, memory = cost(partial(refuse, path))
        print(f"Refuse {kind:28}{at_most(seconds, 2, ' s')}  {at_most(memory / 1e6, 200, ' MB')}")


def main() -> None:
    silence_comfyui()  # ComfyUI lists the bad files' keys
    print(meters.describe(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        large_model(Path(name) / "flux.gguf")
        refusals(Path(name))
        vocabulary(Path(name) / "vocabulary.gguf")


if __name__ == "__main__":
    main()
