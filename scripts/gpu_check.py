"""Gets every GPU figure from a machine that is offline: `pack` here, copy the repository with .gpu/, `run` there.

That machine needs torch, Triton, numba, transformers, safetensors, einops, scipy, torchvision, torchaudio, psutil,
requests and pytest. The bundle brings the rest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / ".gpu"
LIMIT = 64 << 20  # for the repository and the bundle together
PACKAGES = ("comfy-kitchen", "comfy-aimdo", "gguf", "torchsde", "trampoline", "diffusers")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")  # pip prefers these to wheels with no CUDA library
COMFYUI_FOLDERS = ("comfy", "comfy_api", "comfy_execution", "comfy_extras")
MODULE = ("scripts/run_module.py",)
STEPS = {
    "tests": (*MODULE, "pytest", "-m", "gpu", "-q", "-rs", "--tb=short", *map(str, ROOT.glob("tests/*/test_gpu*.py"))),
    "bench": (".", "bench"),
    **{
        name: (*MODULE, f"comfy_nibble.benchmarks.{name}")
        for name in ("tensor_cores", "decode", "linear", "step", "streaming", "native")
    },
}


def is_needed(file: Path) -> bool:
    """Code, configurations and CLIP's tokenizer. The other tokenizers would take 9 MB."""
    small = file.suffix == ".py" or file.stat().st_size < 100_000 or file.parent.name == "sd1_tokenizer"
    return file.is_file() and small and file.suffix != ".pyc"


def pack(python: str) -> None:
    comfyui = Path(os.environ.get("COMFYUI_PATH") or ROOT / ".comfyui")
    if not (comfyui / "comfy").is_dir():
        sys.exit(f"{comfyui} is not ComfyUI. Run `python scripts/dev.py test` once, or set COMFYUI_PATH.")
    try:
        wanted = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error}. Run this with the Python in .venv: the bundle takes the versions that are installed there.")
    with tempfile.TemporaryDirectory() as staging:
        target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
        if subprocess.call(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *target, "-d", staging, *wanted]
        ):
            sys.exit("pip could not fetch the wheels.")
        files = [*comfyui.glob("*.py"), *(file for name in COMFYUI_FOLDERS for file in (comfyui / name).rglob("*"))]
        with tarfile.open(Path(staging, "comfyui.tar.xz"), "w:xz", dereference=True) as archive:
            for file in filter(is_needed, sorted(files)):
                archive.add(file, file.relative_to(comfyui))
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(staging, BUNDLE)
    names = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT).split(b"\0")
    travelling = [*BUNDLE.iterdir(), *(ROOT / os.fsdecode(name) for name in names)]
    size = sum(file.stat().st_size for file in travelling if file.is_file())
    print(f"{BUNDLE} and the repository take {size / 2**20:.1f} MiB of {LIMIT >> 20}.")
    if size > LIMIT:
        sys.exit("That is too much. Remove untracked files, or add them to .gitignore.")


def unpack(folder: Path) -> dict[str, str]:
    """Returns the environment in which the bundle is importable."""
    for wheel in BUNDLE.glob("*.whl"):
        with zipfile.ZipFile(wheel) as files:
            files.extractall(folder / "packages")
    with tarfile.open(BUNDLE / "comfyui.tar.xz") as archive:
        archive.extractall(folder / "ComfyUI", filter="data")
    path = os.pathsep.join(filter(None, [str(folder / "packages"), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "COMFYUI_PATH": str(folder / "ComfyUI"), "HF_HUB_OFFLINE": "1"}
    return {**os.environ, **variables, "PYTHONUNBUFFERED": "1"}


def run(output: Path, steps: list[str]) -> None:
    if not (BUNDLE / "comfyui.tar.xz").is_file():
        sys.exit(f"{BUNDLE} is missing. Run `pack` on a machine that is online, and bring that folder along.")
    import torch

    if not torch.cuda.is_available():
        print("torch finds no GPU, so this is a rehearsal: the tests skip, and the benchmarks run on the CPU.")
    output.mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        environment = unpack(Path(folder))
        for step in steps:
            start = time.monotonic()
            log = output / f"{step}.txt"
            with log.open("wb") as file:
                command = [sys.executable, *STEPS[step]]
                status = subprocess.call(command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT)
            print(
                f"{step}: {'FAILED' if status else 'done'} in {time.monotonic() - start:.0f} s, see {log}", flush=True
            )
            failed += [step] if status else []
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packing = commands.add_parser("pack", help=f"fill {BUNDLE.name}/")
    packing.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    running = commands.add_parser("run", help="the GPU tests, then each benchmark; one file each")
    running.add_argument("output", type=Path, help="a folder for the results")
    running.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP", help=", ".join(STEPS))
    args = parser.parse_args()
    if args.command == "pack":
        pack(args.python)
    else:
        run(args.output, args.only)


if __name__ == "__main__":
    main()
