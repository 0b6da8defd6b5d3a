"""ComfyUI imports a pack under its folder's path, so the root loads itself once more as `comfy_nibble`."""

import importlib.util
import sys

WEB_DIRECTORY = "web"

if "comfy_nibble" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("comfy_nibble", __file__)
    assert _spec and _spec.loader
    sys.modules["comfy_nibble"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["comfy_nibble"])
elif __name__ == "comfy_nibble":
    from comfy_nibble import libraries

    libraries.prefer_installed()


def comfy_entrypoint() -> object:
    try:
        from comfy_nibble.nodes import Extension
    except (ImportError, AttributeError):
        from comfy_nibble.ops.host import consequences

        consequences.require(consequences.Use.LOADING)  # which explains it, if the cause is a ComfyUI too old or new
        raise
    return Extension()
