import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, os.environ.get("COMFYUI_PATH", str(ROOT / ".comfyui")))
runpy.run_path(str(ROOT / "__init__.py"))

from comfy.cli_args import args  # noqa: E402

args.cpu = True  # read once, when comfy.model_management is first imported
