"""The demo: quantizes the tiny Flux to a Q4_0 GGUF, and has `nibble run` draw a picture from that file."""

import subprocess
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.demo import WEIGHTS, WORKFLOW

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def quantize(folder: Path) -> Path:
    """Writes the file that the workflow names. As in published files, only the blocks' matrices are quantized."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "tiny-flux-Q4_0.gguf"
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in load_file(WEIGHTS).items():
        if "_blocks." in name and weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, Q4_0), raw_dtype=Q4_0)
        else:
            writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    base = Path(__file__).with_name("output")
    path = quantize(base / "models" / "diffusion_models")
    print(f"{WEIGHTS.name}, {WEIGHTS.stat().st_size / 1e6:.1f} MB -> {path.name}, {path.stat().st_size / 1e6:.1f} MB")
    arguments = ["run", str(WORKFLOW), "--base-directory", str(base), "--output-directory", str(base), *sys.argv[1:]]
    print("nibble", *arguments, flush=True)
    sys.exit(subprocess.run([sys.executable, PACK, *arguments]).returncode)


if __name__ == "__main__":
    main()
