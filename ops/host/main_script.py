"""ComfyUI's main.py, run in this process up to where it would open its port.

ComfyUI is imported only inside the functions: it reads its flags, and sets up CUDA's allocator, as it is imported.
"""

import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType


def run_main(folder: Path, scratch: Path, flags: Sequence[str], lacks_gpu: Callable[[], bool]) -> ModuleType:
    """Returns main.py as a module, with its server made and its custom nodes loaded. Once in a process."""
    script = folder / "main.py"
    sys.path.insert(0, str(folder))
    sys.argv = [
        str(script),
        "--quick-test-for-ci",  # exit when the start-up is done
        "--verbose=WARNING",
        f"--front-end-root={scratch}",  # no page is served
        # A start empties the temp folder and locks the database, and a running ComfyUI may be using its own.
        f"--temp-directory={scratch}",
        "--database-url=sqlite:///:memory:",
        *flags,
    ]
    import comfy.options

    comfy.options.enable_args_parsing()
    from comfy.cli_args import args

    if not args.cpu and args.directml is None:
        args.cpu = lacks_gpu()
    _leave_out_services(vars(args))
    logging.root.addFilter(_is_worth_showing)

    # Under any other name main.py leaves out --cuda-device and its choice of allocator.
    spec = importlib.util.spec_from_file_location("__main__", script)
    assert spec and spec.loader
    main = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(main)
    except SystemExit as stop:
        if stop.code:
            raise
    return main


def _leave_out_services(flags: dict[str, object]) -> None:
    """The paid nodes need a signed-in browser, and the asset catalogue would scan every model for one run."""
    renamed = "disable_partner_nodes"
    flags[renamed if renamed in flags else "disable_api_nodes"] = True
    if "disable_assets" in flags:  # before that flag, the catalogue is off unless asked for
        flags["disable_assets"] = True


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Without --verbose: nothing about the web page, and no traceback of a fault that we report ourselves."""
    is_reported = record.module == "execution" and record.levelno == logging.ERROR
    is_about_page = record.module in ("frontend_management", "user_manager")
    return logging.root.isEnabledFor(logging.INFO) or not (is_reported or is_about_page)
