"""Renames or re-signs each name that the pack uses of ComfyUI, one at a time, in a forked copy of it. Needs `fork`.

For each, it asks the doctor's check of the contract, and then runs two workflows on the CPU. The exit status is 1 if
the check misses a change or a picture is wrong.

    .venv/bin/python scripts/rename_host.py [--sample N] [--only TEXT]
"""

import argparse
import asyncio
import collections
import gc
import logging
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RIGHT, REFUSED, STOPPED, WRONG = "right", "refused", "stopped by another error", "WRONG"
MODEL, DENSE, LORA = "trial-128-Q8_0.gguf", "dense.safetensors", "lora.safetensors"
PATIENCE = 120  # seconds for one change


def in_a_copy(work: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(work, arguments).get(PATIENCE)


def start_comfyui(models: Path) -> None:
    """With all that the door uses imported, but none of the pack's modules that would hold on to it."""
    runpy.run_path(str(ROOT / "__init__.py"))
    from comfy_nibble.commands import comfyui

    comfyui.make_importable()
    import comfy.utils
    import folder_paths
    import gguf  # noqa: F401
    import torch

    from comfy_nibble.ops import weights  # noqa: F401
    from comfy_nibble.ops.host import contract

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    logging.disable(logging.ERROR)
    comfy.utils.set_progress_bar_enabled(False)
    for folder in ("diffusion_models", "loras"):
        folder_paths.add_model_folder_path(folder, str(models))
    if faults := contract.faults():
        sys.exit(f"The unchanged ComfyUI {faults[0].text}.")


def write_files(models: Path) -> None:
    import safetensors.torch

    from comfy_nibble.loaders.trial.small_model import SmallModel

    model = SmallModel(models)
    safetensors.torch.save_file(model.values, models / DENSE)
    safetensors.torch.save_file(model.lora, models / LORA)


# ---- The workflows


def our_node(node_id: str) -> Any:
    import comfy_nibble

    extension: Any = comfy_nibble.comfy_entrypoint()
    for node in asyncio.run(extension.get_node_list()):
        if node.define_schema().node_id == node_id:
            return node.PREPARE_CLASS_CLONE(None)
    raise comfy_nibble.errors.NibbleError("It is not registered, and the page says why.")


def with_lora(model: Any) -> Any:
    import nodes

    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, LORA, 0.75)[0]


def dense_model() -> Any:
    import nodes

    return with_lora(nodes.UNETLoader().load_unet(DENSE, "default")[0])


def loaded_model() -> Any:
    return with_lora(our_node("NibbleLoadModel").execute(model_name=MODEL, compute="exact")[0])


def quantized_model() -> Any:
    return our_node("NibbleQuantizeModel").execute(model=dense_model(), preset="Q8_0", compute="exact")[0]


WORKFLOWS = {"Load Diffusion Model with a LoRA": loaded_model, "Quantize Model with a LoRA": quantized_model}
TOLERANCE = 0.03  # quantizing again gives under 0.01, and losing the LoRA over 0.3


def picture(make_model: Callable[[], Any]) -> Any:
    import comfy.sample
    import torch

    from comfy_nibble import safety

    text = [[torch.randn(1, 8, 128, generator=torch.Generator().manual_seed(0)), {"pooled_output": None}]]
    empty = torch.zeros(1, 16, 8, 8)
    with torch.inference_mode(), safety.paused(safety.Feature.KERNELS):  # each copy would compile them again
        noise = comfy.sample.prepare_noise(empty, 0)
        latent = comfy.sample.sample(
            make_model(), noise, 2, 1.0, "euler", "simple", text, text, empty, disable_pbar=True
        )
    return latent.numpy()


def outcome_of(make_model: Callable[[], Any], expected: Any) -> tuple[str, str]:
    import numpy as np

    from comfy_nibble.errors import NibbleError

    try:
        found = picture(make_model)
    except NibbleError as refusal:
        return REFUSED, str(refusal)
    except Exception as error:
        return STOPPED, repr(error)
    distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return RIGHT if distance < TOLERANCE else WRONG, f"off by {distance:.1e}"


def trial(change: Any, expected: Any) -> tuple[bool, dict[str, tuple[str, str]]]:
    """Whether the change is noticed, and how each workflow ends."""
    from comfy_nibble.ops.host import consequences
    from comfy_nibble.tests.support import host_changes

    if change is not None:
        host_changes.apply(change)
    sys.unraisablehook = lambda _: None  # a changed patcher may fail as it is deleted
    is_noticed = bool(consequences.losses())
    return is_noticed, {name: outcome_of(make_model, expected) for name, make_model in WORKFLOWS.items()}


def experiment(models: Path, args: argparse.Namespace) -> bool:
    start_comfyui(models)
    from comfy_nibble.tests.support import host_changes

    changes = [change for change in host_changes.all_changes() if args.only in str(change)]
    if args.sample:
        changes = random.Random(0).sample(changes, args.sample)
    host_changes.index_words()
    gc.freeze()
    in_a_copy(write_files, models)
    expected = in_a_copy(picture, dense_model)
    is_noticed, outcomes = in_a_copy(trial, None, expected)
    if is_noticed or any(outcome != RIGHT for outcome, _ in outcomes.values()):
        sys.exit(f"The unchanged ComfyUI does not pass: {outcomes}")

    counts: collections.Counter[str] = collections.Counter()
    for change in changes:
        is_noticed, outcomes = in_a_copy(trial, change, expected)
        counts["noticed" if is_noticed else "MISSED"] += 1
        counts.update(f"{name}: {outcome}" for name, (outcome, _) in outcomes.items())
        endings = [
            f"{outcome} ({why})" if outcome in (STOPPED, WRONG) else outcome for outcome, why in outcomes.values()
        ]
        print(f"{change}: {'noticed' if is_noticed else 'MISSED'}, {', '.join(endings)}", flush=True)
    print(f"\n{len(changes)} changes")
    for name, count in sorted(counts.items()):
        print(f"{count:5} {name}")
    return not any(name.endswith(("MISSED", WRONG)) for name in counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, metavar="N", help="only so many changes, chosen by a fixed seed")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the changes whose line has this text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-") as scratch:
        os.environ["NIBBLE_STATE"] = scratch
        return 0 if experiment(Path(scratch), args) else 1


if __name__ == "__main__":
    sys.exit(main())
