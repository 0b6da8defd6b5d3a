"""`python scripts/run_module.py comfy_nibble.x.y ...` is `python -m` for a clone, with ComfyUI importable."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))
    from comfy_nibble.commands import comfyui

    comfyui.make_importable()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
