"""`python path/to/ComfyUI-Nibble ...`, with nothing installed, and `python -m comfy_nibble ...`."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    # On the path, our folders would hide other packages: ComfyUI's `nodes`, Hugging Face's `kernels`.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    runpy.run_path(str(root / "__init__.py"))
    from comfy_nibble.cli import main

    sys.exit(main())
