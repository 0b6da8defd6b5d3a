"""The memory modes on a real GPU, in a process of their own: the test suite's ComfyUI is set to the CPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

import comfy.memory_management
import comfy.model_management as host
import comfy.model_patcher
import comfy_aimdo.control
import torch

from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests.support import fake_gpu, host_models, tiny_models

# aimdo must start before torch is imported.
START = "import comfy_aimdo.control as c, runpy, sys; c.init(); runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def run_with_aimdo(module, *arguments):
    runner = Path(__file__).parents[2] / "scripts" / "run_module.py"
    return subprocess.call([sys.executable, "-c", START, str(runner), module, *arguments], cwd=tempfile.gettempdir())


def turn_on_dynamic_vram():
    if not comfy_aimdo.control.init_devices([host.get_torch_device().index]):
        raise SystemExit("comfy-aimdo does not support this device.")
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True


def results(path):
    model = load_model(path, "exact", {"dtype": torch.float32})
    for files in ([], *host_models.PATCHES.values()):
        yield host_models.sample(clone := host_models.patched(model, *files), steps=2)
        clone.partially_unload(clone.offload_device, 500_000)
        fake_gpu.after_node()
    host.unload_all_models()


def main(path):
    dense = tiny_models.load_dense(host_models.write_gguf(path), dtype=torch.float32)
    resident = list(results(path))
    for found, files in zip(resident, ([], *host_models.PATCHES.values()), strict=True):
        expected = host_models.sample(host_models.patched(dense, *files), steps=2)
        host_models.assert_same(found, expected, 2e-3)  # ComfyUI merges in float16 on most GPUs
    host.vram_state, usual = host.VRAMState.NO_VRAM, host.vram_state
    torch.testing.assert_close(list(results(path)), resident, rtol=1e-4, atol=1e-4)
    host.vram_state = usual
    turn_on_dynamic_vram()
    torch.testing.assert_close(list(results(path)), resident, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    with torch.inference_mode():
        main(Path(sys.argv[1]))
